"""Checking the sizes in a DM file's tags. RosettaSciIO trusts them, and one can keep it busy for years."""

import struct
from pathlib import Path
from typing import Any

from qem_dask.sources.binary.layout import check_size, rosetta
from qem_dask.storage.files import SourceFile

# By version: the file's version, the length of its tags, and its byte order.
_HEADERS = {3: struct.Struct(">III"), 4: struct.Struct(">IQI")}


def check_tags(file: SourceFile) -> None:
    """Walk the tags without reading their arrays. Raise ValueError if they claim more than the file has."""
    with file.path.open("rb") as stream:
        start = stream.read(_HEADERS[4].size)
        check_size(file, _HEADERS[4].size)
        if not (header := _HEADERS.get(int.from_bytes(start[:4], "big"))):
            return  # the library says so
        try:
            _bounded_reader(file.path, file.size)(stream).parse_file()
        except (ValueError, struct.error):
            check_size(file, header.size + header.unpack_from(start)[1])
            raise


def _bounded_reader(path: Path, size: int) -> Any:
    library = rosetta("digitalmicrograph._api", path)

    class BoundedReader(library.DigitalMicrographReader):  # type: ignore[name-defined, misc]
        room = size  # for elements: each takes a byte at least

        def spend(self, elements: int) -> None:
            self.room -= elements
            if elements < 0 or self.room < 0:
                raise ValueError("its tags claim more values than it has bytes")

        def read_array(self, size: int, enc_eltype: int, extra: Any = None, skip: bool = False) -> Any:
            self.spend(size)
            return super().read_array(size, enc_eltype, extra, skip or enc_eltype in self.simple_type)

        def read_string(self, length: int, skip: bool = False) -> Any:
            self.spend(length)
            return super().read_string(length, skip)

    return BoundedReader

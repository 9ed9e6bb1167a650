"""Gatan's DigitalMicrograph files, .dm3 and .dm4."""

import math
import struct
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from qem_dask.format.calibration import iso_date
from qem_dask.metadata.axes import Axis, Labels
from qem_dask.metadata.conventions import settings_in
from qem_dask.sources.binary.fields import (
    declared_scan,
    flattened,
    number_in,
)
from qem_dask.sources.binary.layout import (
    HEADER_ONLY,
    FileLayout,
    check_size,
    rosetta_plugin,
)
from qem_dask.sources.stored import dense_strides
from qem_dask.storage.files import SourceFile
from qem_dask.util.fields import Json

_FILETIME_OF_1970 = 116_444_736e9  # Windows counts tenths of a microsecond from 1601
# By version: the file's version, the length of its tags, and its byte order.
_HEADERS = {3: struct.Struct(">III"), 4: struct.Struct(">IQI")}


def read_gatan(path: Path) -> FileLayout:
    """Read the layout of the largest image in a DigitalMicrograph file."""
    file = SourceFile.at(path)
    _check_tags(file)
    signals = rosetta_plugin("digitalmicrograph", path).file_reader(str(path), **HEADER_ONLY)
    signal = max(signals, key=lambda each: each["data"].size)
    image = signal["original_metadata"]["ImageList"]["TagGroup0"]
    fields, stored, shape = dict(flattened(image)), image["ImageData"]["Data"], signal["data"].shape
    dtype = signal["data"].dtype.newbyteorder("<" if stored["endian"] == "little" else ">")
    if dtype.kind != "c" and math.prod(shape) * dtype.itemsize != stored["size_bytes"]:
        raise ValueError("its values do not fill its shape")
    # Gatan's own scans have the detector's axes first, unless a tag says that they were swapped.
    is_scan = len(shape) == 4 and fields.get("ImageTags/Meta Data/Format") == "Diffraction image"
    is_swapped = bool(fields.get("ImageTags/Meta Data/Data Order Swapped"))
    axes = [
        Axis(
            "",
            axis["units"],
            float(f"{axis['scale']:.7g}"),
            (index < 2) == is_swapped if is_scan else None,
        )
        for index, axis in enumerate(signal["axes"])
    ]
    sizes = (
        declared_scan([fields.get(f"ImageTags/{tag} {axis}") for axis in "YX"], "header", "its tags")
        for tag in ("SI Dimensions/Size", "4D STEM Tags/Scan shape")
    )
    mapped = _mapped_metadata(signal)
    labels = Labels(
        axes,
        scan=next(filter(None, sizes), None),
        recorded=settings_in(mapped),
        acquired=_gatan_date(fields, mapped),
    )
    offset, strides = stored["offset"], dense_strides(shape, dtype.itemsize)
    return FileLayout("gatan-dm", file, offset, shape, strides, dtype, labels, fields)


def _mapped_metadata(signal: Json) -> Json:
    """Apply a RosettaSciIO reader's `mapping` to its metadata, as HyperSpy would."""
    original = {key.replace("/", "."): value for key, value in flattened(signal["original_metadata"])}
    mapped = {}
    for key, (target, convert) in signal["mapping"].items():
        with suppress(KeyError, TypeError, ValueError):
            mapped[target.replace(".", "/")] = convert(original[key]) if convert else original[key]
    return mapped


def _gatan_date(fields: Json, mapped: Json) -> str | None:
    if ticks := number_in(fields, "ImageTags/DataBar/Acquisition Time (OS)"):
        return iso_date((ticks - _FILETIME_OF_1970) / 1e7)
    with suppress(KeyError, TypeError, ValueError):
        day = date.fromisoformat(mapped["General/date"])
        if day.day > 12 or day.day == day.month:  # it is written as the PC's locale likes, day or month first
            return iso_date(f"{day}T{mapped.get('General/time') or ''}".removesuffix("T"))
    return None


def _check_tags(file: SourceFile) -> None:
    """Raise ValueError if a file's tags claim more bytes than the file has.

    RosettaSciIO trusts the sizes in the tags, and a wrong one can keep it busy for years. The tags are walked
    without reading their arrays.
    """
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
    library = rosetta_plugin("digitalmicrograph._api", path)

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

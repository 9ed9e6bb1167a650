"""MRC stacks. Velox and Direct Electron each describe the scan in a way of their own."""

from pathlib import Path

import numpy as np

from qem_dask.errors import SourceError
from qem_dask.metadata.axes import Labels
from qem_dask.sources.binary.direct_electron import with_info_file
from qem_dask.sources.binary.fields import declared_scan, flattened
from qem_dask.sources.binary.layout import (
    FRAME_ORDER,
    HEADER_ONLY,
    FileLayout,
    check_size,
    rosetta_plugin,
)
from qem_dask.sources.binary.velox import EXTENDED_KINDS, with_velox_header
from qem_dask.sources.stored import dense_strides
from qem_dask.storage.files import SourceFile

_HEADER_BYTES = 1024
_EXTENDED_KIND, _VERSION, _MARK, _STAMP = slice(104, 108), slice(108, 112), slice(208, 211), slice(212, 214)
_LONGEST_AXIS = 2**26
_VOLUME_STACKS = range(401, 631)
_READ_MODES = (0, 1, 2, 4, 6, 12)
_OTHER_MODES = {3: "complex integers", 16: "RGB colours", 101: "4-bit values"}


def read_mrc(path: Path) -> FileLayout:
    """Read the layout of an MRC file. A stack of volumes is a 4D scan."""
    file = SourceFile.at(path)
    with path.open("rb") as stream:
        start = stream.read(_HEADER_BYTES)
    order = _byte_order(path, start)
    check_size(file, _HEADER_BYTES)
    (signal,) = rosetta_plugin("mrc", path).file_reader(
        str(path), endianness=order, metadata_file=None, **HEADER_ONLY
    )
    fields = dict(flattened(signal["original_metadata"]["std_header"]))
    shape, dtype = (fields["NZ"], fields["NY"], fields["NX"]), signal["data"].dtype.newbyteorder(order)
    # Bytes have had a sign since the standard of 2014.
    if dtype == np.uint8 and 20140 <= np.frombuffer(start[_VERSION], f"{order}u4")[0] < 30000:
        dtype = np.dtype(np.int8)
    is_4d = (
        fields["ISPG"] + fields["NSYMBT"] in _VOLUME_STACKS and fields["MZ"] and not shape[0] % fields["MZ"]
    )
    scan = declared_scan([shape[0] // fields["MZ"], fields["MZ"]], "header", "its header") if is_4d else None
    offset, strides = _HEADER_BYTES + fields["NEXT"], dense_strides(shape, dtype.itemsize)
    layout = FileLayout(
        "mrc", file, offset, shape, strides, dtype, Labels(order=FRAME_ORDER, scan=scan), fields
    )
    if start[_EXTENDED_KIND] in EXTENDED_KINDS:
        return with_velox_header(layout, start[_EXTENDED_KIND], _HEADER_BYTES)
    return with_info_file(layout)


def _byte_order(path: Path, start: bytes) -> str:
    """Find the byte order in which a header begins with three sizes and a mode that is read.

    Older files have neither the stamp that gives the order, nor any other mark of the format.
    """
    for order in "><" if start[_STAMP] == b"\x11\x11" else "<>":
        *sizes, mode = np.frombuffer(start[:16].ljust(16, b"\0"), f"{order}u4").tolist()
        if max(sizes) > _LONGEST_AXIS:
            continue
        if mode in _READ_MODES:
            return order
        if mode in _OTHER_MODES or start[_MARK] == b"MAP":
            raise SourceError(
                f"{path} holds {_OTHER_MODES.get(mode, 'compressed or unusual values')} (MRC mode {mode}), "
                "which qem_dask does not read. Save it as plain integers or floats, and convert that."
            )
    raise ValueError("it does not begin as an MRC file does")

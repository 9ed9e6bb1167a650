"""MRC stacks, with the _info.txt that Direct Electron's cameras write beside them."""

from pathlib import Path

import numpy as np

from qem_dask.format import calibration
from qem_dask.format.calibration import iso_date
from qem_dask.metadata.axes import Labels
from qem_dask.metadata.selection import Declared
from qem_dask.sources.binary.fields import (
    declared_scan,
    file_beside,
    flattened,
    number_in,
    quantities_in,
    read_settings,
)
from qem_dask.sources.binary.layout import FRAME_ORDER, HEADER_ONLY, FileLayout, check_size, rosetta_plugin
from qem_dask.sources.stored import dense_strides
from qem_dask.storage.files import SourceFile
from qem_dask.util.fields import Json

_MRC_HEADER_BYTES, _MRC_STAMP, _MRC_VERSION = 1024, 212, slice(108, 112)
_VOLUME_STACKS = range(401, 631)


def read_mrc(path: Path) -> FileLayout:
    """Read the layout of an MRC file. A stack of volumes is a 4D scan."""
    file = SourceFile.at(path)
    with path.open("rb") as stream:
        start = stream.read(_MRC_HEADER_BYTES)
    check_size(file, _MRC_HEADER_BYTES)
    order = ">" if start[_MRC_STAMP : _MRC_STAMP + 2] == b"\x11\x11" else "<"
    (signal,) = rosetta_plugin("mrc", path).file_reader(
        str(path), endianness=order, metadata_file=None, **HEADER_ONLY
    )
    fields = dict(flattened(signal["original_metadata"]["std_header"]))
    shape, dtype = (fields["NZ"], fields["NY"], fields["NX"]), signal["data"].dtype.newbyteorder(order)
    # Bytes have had a sign since the standard of 2014.
    if dtype == np.uint8 and 20140 <= np.frombuffer(start[_MRC_VERSION], f"{order}u4")[0] < 30000:
        dtype = np.dtype(np.int8)
    is_4d = (
        fields["ISPG"] + fields["NSYMBT"] in _VOLUME_STACKS and fields["MZ"] and not shape[0] % fields["MZ"]
    )
    scan = declared_scan([shape[0] // fields["MZ"], fields["MZ"]], "header", "its header") if is_4d else None
    labels, sidecars = Labels(order=FRAME_ORDER, scan=scan), []
    if path.stem.endswith("_movie"):
        sidecars = file_beside(path.with_name(path.stem.removesuffix("movie") + "info.txt"), ".txt")
    if sidecars:
        fields |= read_settings(sidecars[0], "=")
        labels = _direct_electron_labels(fields, sidecars[0].name, scan)
    offset, strides = _MRC_HEADER_BYTES + fields["NEXT"], dense_strides(shape, dtype.itemsize)
    return FileLayout("mrc", file, offset, shape, strides, dtype, labels, fields, sidecars)


def _direct_electron_labels(fields: Json, name: str, scan: Declared | None) -> Labels:
    """Read the scan shape, calibration and date from the settings of an _info.txt."""
    size = "Scan - ROI Size" if fields.get("Scan - ROI Enable") == "Enable" else "Scan - Size"
    is_scan, pattern = fields.get("Scan - Enable") == "Enable", fields.get("Scan - Type", "Raster")
    steps = (f"Specimen Pixel Size {axis} (nanometers)" for axis in "YX")
    if is_scan:
        scan = declared_scan([number_in(fields, f"{size} {axis}") for axis in "YX"], "companion", name)
    return Labels(
        order=FRAME_ORDER,
        scan=scan,
        unusual_scan=f"{name} says that the scan is {pattern!r}" if is_scan and pattern != "Raster" else None,
        recorded=quantities_in(
            fields,
            (calibration.CAMERA_LENGTH, "Instrument Project Camera Length (centimeters)", "cm"),
            *((path, key, "nm") for path, key in zip(calibration.SCAN_STEP, steps, strict=True) if is_scan),
        ),
        acquired=iso_date(number_in(fields, "Timestamp (seconds since Epoch)")),
    )

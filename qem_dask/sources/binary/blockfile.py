"""NanoMegas' blockfile, .blo."""

from pathlib import Path

import numpy as np

from qem_dask.format import calibration
from qem_dask.format.calibration import iso_date
from qem_dask.metadata.axes import Labels
from qem_dask.sources.binary.fields import declared_scan, flattened, quantities_in
from qem_dask.sources.binary.layout import FRAME_ORDER, HEADER_ONLY, FileLayout, check_size, rosetta_plugin
from qem_dask.storage.files import SourceFile

_BLOCK_MARK, _BLOCK_HEADER_BYTES, _BLOCK_LEAD_BYTES = b"IMGBLO", 240, 6
_BLOCK_NOTE_END = slice(8, 12)  # the field that says where the header's note ends


def read_blockfile(path: Path) -> FileLayout:
    """Read the layout of a blockfile, in which a few bytes lead each frame."""
    file, library = SourceFile.at(path), rosetta_plugin("blockfile", path)
    with path.open("rb") as stream:
        header = stream.read(_BLOCK_HEADER_BYTES)
    if not _BLOCK_MARK.startswith(header[: len(_BLOCK_MARK)]):
        raise ValueError("it does not begin with IMGBLO")
    check_size(file, max(_BLOCK_HEADER_BYTES, int.from_bytes(header[_BLOCK_NOTE_END], "little")))
    (signal,) = library.file_reader(str(path), **HEADER_ONLY)
    fields = dict(flattened(signal["original_metadata"]["blockfile_header"]))
    general = signal["metadata"]["General"]
    side, start = fields["DP_SZ"], fields["Data_offset_2"]
    recorded = quantities_in(
        fields | {"Camera_length": fields["Camera_length"] / 10},
        (calibration.VOLTAGE, "Beam_energy", "V"),
        (calibration.CAMERA_LENGTH, "Camera_length", "mm"),
        *((path, key, "nm") for path, key in zip(calibration.SCAN_STEP, ("SY", "SX"), strict=True)),
    )
    labels = Labels(
        order=FRAME_ORDER,
        scan=declared_scan([fields["NY"], fields["NX"]], "header", "its header"),
        recorded=recorded,
        acquired=iso_date(f"{general['date']}T{general['time']}") if fields["Acquisition_time"] else None,
    )
    shape, strides = (fields["NY"] * fields["NX"], side, side), (_BLOCK_LEAD_BYTES + side * side, side, 1)
    return FileLayout(
        "blockfile", file, start + _BLOCK_LEAD_BYTES, shape, strides, np.dtype(np.uint8), labels, fields
    )

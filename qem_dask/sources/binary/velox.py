"""The extended header of Thermo Fisher's MRC files, as from Velox, which has a record for each frame."""

import math
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np

from qem_dask.errors import SourceError
from qem_dask.format import calibration
from qem_dask.format.calibration import iso_date
from qem_dask.metadata.axes import Axis
from qem_dask.sources.binary.fields import declared_scan, flattened, number_in, quantities_in
from qem_dask.sources.binary.layout import FileLayout, check_size
from qem_dask.util.extras import extra_line
from qem_dask.util.fields import Json

EXTENDED_KINDS = (b"FEI1", b"FEI2")
_FIRST_DAY, _MOST_DAYS = datetime(1899, 12, 30), 100_000  # of a time stamp, which counts days


def with_velox_header(layout: FileLayout, kind: bytes, start: int) -> FileLayout:
    """Add the scan shape, calibration and date from the first frame's record, which lies at `start`."""
    record = _first_record(layout, kind, start)
    if record is None:
        return layout
    top, bottom, left, right = (record[f"Scan size {side}"] for side in ("top", "bottom", "left", "right"))
    scan = declared_scan([bottom - top, right - left], "header", "its extended header")
    # No unit is given: a pixel is a fraction of a metre in an image, and many 1/m in a pattern.
    steps = [number_in(record, f"Pixel size {axis}") or 0 for axis in "YX"]
    is_image = 0 < steps[0] < 1
    are_scanned_images = is_image or (scan and scan.raster == layout.shape[1:] and not steps[0])
    if scan and are_scanned_images and scan.frames != layout.shape[0]:  # the scan made each frame
        scan = None
    recorded = quantities_in(
        record, (calibration.VOLTAGE, "HT", "V"), (calibration.CAMERA_LENGTH, "Camera length", "m")
    )
    if scan:
        recorded |= quantities_in(record, (calibration.DWELL_TIME, "Dwell time", "s"))
        recorded |= _scan_steps(record, *scan.raster) if top == left == 0 else {}
    days = number_in(record, "Timestamp") or 0
    labels = replace(
        layout.labels,
        axes=()
        if is_image and scan
        else [Axis(), *(Axis("", "m" if is_image else "1/m", step) for step in steps)],
        scan=scan or layout.labels.scan,
        recorded=recorded,
        acquired=iso_date((_FIRST_DAY + timedelta(days)).isoformat()) if 0 < days < _MOST_DAYS else None,
    )
    return layout._replace(labels=labels, fields=layout.fields | record)


def _first_record(layout: FileLayout, kind: bytes, start: int) -> Json | None:
    try:
        from mrcfile.dtypes import get_ext_header_dtype
    except ImportError:
        raise SourceError(
            f"Reading {layout.file.path} needs mrcfile. Install it with: {extra_line('formats')}"
        ) from None
    dtype = get_ext_header_dtype(kind, "<")
    if layout.offset - start < dtype.itemsize:  # a program has kept the mark, and dropped the records
        return None
    check_size(layout.file, layout.offset)
    record = np.fromfile(layout.file.path, dtype, 1, offset=start)[0]
    return dict(flattened(dict(zip(dtype.names, record.item(), strict=True))))


def _scan_steps(record: Json, rows: int, columns: int) -> calibration.Quantities:
    """Divide the field of view among the positions, unless unequal steps show a partial scan."""
    height, width = (number_in(record, f"Full scan FOV {axis}") or 0 for axis in "YX")
    if not math.isclose(height / rows, width / columns, rel_tol=1e-3):
        return {}
    step = {"its field of view": width / columns}
    return quantities_in(step, *((path, "its field of view", "m") for path in calibration.SCAN_STEP))

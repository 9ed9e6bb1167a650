"""Quantum Detectors' Merlin: a .mib of frames, each after its own header, and a .hdr of settings."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from qem_dask.errors import SourceError
from qem_dask.format import calibration
from qem_dask.format.calibration import iso_date
from qem_dask.metadata.axes import Labels
from qem_dask.metadata.selection import Declared
from qem_dask.sources.binary.fields import declared_scan, file_beside, number_in, quantities_in, read_settings
from qem_dask.sources.binary.layout import FRAME_ORDER, FileLayout, NoScanError, check_size, rosetta_plugin
from qem_dask.sources.stored import StridedArray
from qem_dask.storage.files import SourceFile
from qem_dask.util.fields import Json
from qem_dask.util.text import shape_text

_MARK, _NUMBER_DIGITS = b"MQ1,", 6
_SHORTEST_HEADER = 384
_JITTER_NS = 1000  # a pause between frames that is no longer than this is no flyback


def read_merlin(path: Path) -> FileLayout:
    """Read the layout of a .mib, given that file or its .hdr."""
    if path.suffix.lower() == ".hdr":
        if not (frames := file_beside(path, ".mib", ".MIB")):
            raise NoScanError(f"{path} has no .mib beside it. Pass the file that holds the frames.")
        return read_merlin(frames[0])
    file, library = SourceFile.at(path), rosetta_plugin("quantumdetector", path)
    _check_first_frame(file)
    try:
        values, headers = library.load_mib_data(str(path), mmap_mode="r", return_headers=True)
    except NotImplementedError:
        raise SourceError(
            f"{path} is in Merlin's raw mode, which RosettaSciIO cannot read. "
            "Keep it, or read it with LiberTEM and convert the array from Python."
        ) from None
    if values.dtype.kind != "u" or not headers[0].startswith(_MARK):
        raise ValueError("its first frame's header gives no type that is known")
    sidecars = file_beside(path, ".hdr", ".HDR")
    fields = read_settings(sidecars[0], "\t") if sidecars else {}
    fields["first frame header"] = headers[0].decode(errors="backslashreplace").strip("\0 ")
    fields["exposure"] = library.parse_exposures(headers[:1], max_index=1)[0]
    planned = int(number_in(fields, "Frames in Acquisition (Number)") or 0)
    scan = _scan_in_settings(fields, planned, path) or _scan_by_pauses(
        library, headers, planned or len(values)
    )
    unusual = None
    # The frames of an aborted scan do not show how long its rows are.
    if scan and max(scan.frames, len(values)) < planned:
        positions = shape_text(scan.raster)
        unusual = f"{scan.where} plans {planned:,} frames for {positions} positions, so rows may be longer"
    labels = Labels(
        order=FRAME_ORDER,
        scan=scan,
        unusual_scan=unusual,
        recorded=quantities_in(fields, (calibration.DWELL_TIME, "exposure", "ms")),
        acquired=iso_date(library.parse_timestamps(headers[:1], max_index=1)[0]),
    )
    record, row, value = values.strides
    last_row = headers.itemsize + (values.shape[1] - 1) * row  # Merlin stores the bottom row first
    return FileLayout(
        "merlin-mib",
        file,
        last_row,
        values.shape,
        (record, -row, value),
        values.dtype,
        labels,
        fields,
        sidecars,
        planned=planned or None,
        records_from=0,
        check_records=_check_frame_numbers,
    )


def _check_first_frame(file: SourceFile) -> None:
    """Refuse a file that ends within its first frame, in which RosettaSciIO finds no header."""
    with file.path.open("rb") as stream:
        start = stream.read(_SHORTEST_HEADER)
    if _MARK.startswith(start[: len(_MARK)]):
        check_size(file, _SHORTEST_HEADER)
        if sizes := re.match(rb"MQ1,\d+,(\d+),\d+,(\d+),(\d+),U(\d+)", start):
            header, width, height, bits = map(int, sizes.groups())
            check_size(file, header + width * height * bits // 8)


def _check_frame_numbers(array: StridedArray, frames: range) -> None:
    """Refuse frames whose headers lack the mark or the next number.

    The numbers may start again, or be left blank throughout.
    """
    first, width = max(frames.start - 1, 0), len(_MARK) + _NUMBER_DIGITS
    starts = np.empty((frames.stop - first, width), np.uint8)
    headers = StridedArray(array.file, 0, (array.shape[0], width), (array.strides[0], 1), starts.dtype)
    headers.read((slice(first, frames.stop), slice(0, width)), starts)
    text, previous = starts.tobytes(), None
    for frame, at in enumerate(range(0, len(text), width), first):
        mark, digits = text[at : at + len(_MARK)], text[at + len(_MARK) : at + width]
        number = int(digits) if digits.isdigit() else None
        if mark != _MARK or number is None:
            problem = "has no header"
        elif previous is not None and number > 1 and number != previous + 1:
            problem = f"has the number {number}, after {previous}"
        else:
            previous = number
            continue
        raise SourceError(
            f"{array.file.path} is damaged: its frame {frame} {problem}. "
            "Copy it again from where it was recorded."
        )


def _scan_in_settings(fields: Json, planned: int, path: Path) -> Declared | None:
    """Read the scan shape from the .hdr: from ScanX and ScanY, or from the frames for each trigger."""
    rows, columns, line = (
        number_in(fields, key) for key in ("ScanY", "ScanX", "Frames per Trigger (Number)")
    )
    if scan := declared_scan([rows, columns], "companion", f"{path.stem}.hdr"):
        return scan if 1 not in (scan.frames, planned) else None
    is_line = line and 1 < line < planned and not planned % line
    return (
        declared_scan([planned // line, line], "companion", f"{path.stem}.hdr") if line and is_line else None
    )


def _scan_by_pauses(library: Any, headers: Any, frames: int) -> Declared | None:
    """Infer the scan shape from regular pauses between the frames' timestamps.

    With a trigger for each position, only the flyback shows where a row ends.
    """
    try:
        timestamps = library.parse_timestamps(headers)
    except (IndexError, ValueError):  # reading that frame will say what is wrong with it
        return None
    waits = np.diff(
        np.array([each.removesuffix("Z") for each in timestamps], "datetime64[ns]").astype(np.int64)
    )
    if waits.size < 3:
        return None
    usual = np.median(waits)
    longest = waits.max() - usual
    if longest < _JITTER_NS:
        return None
    ends = np.flatnonzero(waits > usual + longest / 2) + 1
    width = int(ends[1] - ends[0] if ends.size > 1 else ends[0])
    # The flyback's own frame may come first in each row.
    is_regular = ends[0] in (1, width) and np.array_equal(ends, np.arange(ends[0], len(timestamps), width))
    if not is_regular or width < 2 or frames % width:
        return None
    return declared_scan([frames // width, width], "timestamps", "the timing of its frames")

"""Deciding which frames of a Merlin recording are the scan, and its shape, from the .hdr and the timing."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.errors import SourceError
from qem_dask.metadata.selection import Declared, Raster, Selection
from qem_dask.sources.binary.fields import declared_scan, number_in
from qem_dask.sources.binary.remainder import NO_BLANKS, Blanks
from qem_dask.sources.merlin.recording import MerlinRecording
from qem_dask.sources.merlin.rows import Rows, ShortScans, find_rows, find_short_scans
from qem_dask.util.text import counted, shape_text

_TIMING = "the timing of its frames"


class ScanFrames(NamedTuple):
    """The frames of a recording that make the scan. Those before and after them are strays."""

    frames: range
    shape: Declared | None  # as the files give it
    flyback: Sequence[range]  # counted from the scan's first frame
    unusual: str | None = None  # why the frames may not be one raster
    blanks: Blanks = NO_BLANKS  # flyback frames that would end a scan's last row, and were never recorded
    planned: int = 0  # frames, with blanks and without strays; 0 if the .hdr does not say


def find_scan(path: Path, recording: MerlinRecording, selection: Selection) -> ScanFrames:
    """Find the scan in a recording. Raises SourceError where only the user can decide."""
    skipped = _frames_to_skip(path, recording, selection)
    frames, planned = recording.frames - skipped, recording.expected - skipped
    stated = _stated_shape(recording, skipped, f"{path.stem}.hdr")
    rows = find_rows(recording.timing.after(skipped), planned)
    if stated and rows and not _outweighs(rows, stated, planned):
        rows = None
    named = [raster for raster in (stated and stated.raster, selection.scan_shape) if raster]
    short = find_short_scans(recording.timing.after(skipped))
    if short and not short.is_sure(named):
        if not named and not frames % short.frames and short.rows.lacking_flyback(short.frames):
            raise _two_rows_in_doubt(path, short, rows, frames, skipped)
        short = None
    given = None if selection.only_if_unrecorded and (stated or rows or short) else selection.scan_shape
    # The beam need not fly back after a scan's last row. Blank frames then fill that row up.
    blanks = _blanks_for(short.rows, short.frames, recording, skipped, given) if short else NO_BLANKS
    if short and blanks.frames:
        rows = short.rows
        if planned > short.height * rows.length:
            stated = stated or declared_scan([short.height, rows.length], "timestamps", _TIMING)
    elif rows:
        blanks = _blanks_for(rows, frames, recording, skipped, given)
    if rows and blanks.frames:
        frames = blanks.added_to(frames)
        planned = frames if frames >= planned else blanks.added_to(planned)
        recording = recording.with_blanks(skipped, blanks)
        recording = recording._replace(planned=recording.planned and skipped + planned)
        rows = rows.continued(frames, blanks.frames)
    if rows and (not given or (rows.strays and math.prod(given) != frames)):
        _refuse_if_in_doubt(path, recording, skipped, rows, stated)
    shape = _own_shape(recording, skipped, rows, stated)
    spare = frames % stated.frames if stated and not rows and stated.frames < frames == planned else 0
    has_few_more = stated is not None and 0 < spare < min(stated.raster)
    if stated and has_few_more and not given:
        raise SourceError(
            f"{path} has {frames:,} frames, but {stated.where} says {shape_text(stated.raster)}. "
            f"If the first are strays, give --skip-frames {skipped + spare}. "
            f"If the last are, convert it alone with --scan-shape {shape_text(stated.raster)}."
        )

    # Merlin stops at a set number of frames, which strays or flyback frames bring to the middle of a row.
    raster = given or (shape and shape.raster)
    has_ended = recording.is_finished or (given and not recording.planned and not recording.gap)
    if raster and has_ended and (rows or skipped or has_few_more):
        length = rows.length if rows else stated.raster[1] if stated else raster[1]
        if (whole := frames - frames % length) and not whole % math.prod(raster):
            frames = planned = whole

    unusual = None
    each_trigger = number_in(recording.fields, "Frames per Trigger (Number)") or 0
    if (counters := np.unique(recording.timing.counters[skipped:]).size) > 1:
        unusual = f"each position has a frame from each of {counters} counters"
        if shape and shape.frames * counters == frames:
            shape = shape._replace(raster=(shape.raster[0], shape.raster[1] * counters))
    elif stated and each_trigger > 1 and each_trigger * stated.frames == planned and not rows:
        unusual = f"{stated.where} plans {each_trigger:g} frames for each of its {stated.frames:,} positions"
    elif stated and not rows and max(stated.frames, frames) < planned and planned % stated.frames:
        # The frames of an aborted scan do not show how long its rows are.
        positions = shape_text(stated.raster)
        unusual = f"{stated.where} plans {planned:,} frames for {positions} positions, so rows may be longer"
    recorded = range(skipped, skipped + blanks.taken_from(frames))
    return ScanFrames(
        recorded, shape, rows.flyback if rows else (), unusual, blanks, planned if recording.planned else 0
    )


def _blanks_for(
    rows: Rows, every: int, recording: MerlinRecording, skipped: int, given: Raster | None
) -> Blanks:
    """Return the blanks for scans of `every` frames, if that fits the .hdr's plan and the `given` shape."""
    blanks = Blanks(rows.lacking_flyback(every), every)
    frames, planned = recording.frames - skipped, recording.expected - skipped
    if every < frames and blanks.added_to(frames) < planned and not planned % every:  # an aborted series
        whole = blanks.added_to(planned)
    elif not (frames % every or recording.gap) and blanks.added_to(frames) >= planned:
        whole = blanks.added_to(frames)
    else:
        return NO_BLANKS
    return NO_BLANKS if given and whole % math.prod(given) else blanks


def _own_shape(
    recording: MerlinRecording, skipped: int, rows: Rows | None, stated: Declared | None
) -> Declared | None:
    """Return the shape that the files give the scan: the .hdr's, unless its rows lack the flyback frame."""
    frames = recording.expected - skipped
    if rows and rows.strays == 0 and not (stated and stated.raster[1] == rows.length):
        count = frames // rows.length if recording.is_finished else math.ceil(frames / rows.length)
        count = stated.raster[0] if stated and _is_repeated(stated, count, rows) else count
        return declared_scan([count, rows.length], "timestamps", _TIMING)
    if stated and recording.is_finished and stated.raster[1] <= frames < stated.frames <= recording.frames:
        columns = stated.raster[1]
        return stated._replace(raster=(frames // columns, columns))  # strays took the last rows' place
    return stated


def _is_repeated(stated: Declared, count: int, rows: Rows) -> bool:
    """Tell whether so many timed rows are the .hdr's scan, once or several times, with their flyback."""
    return rows.length == stated.raster[1] + rows.extra and count % stated.raster[0] == 0


def _frames_to_skip(path: Path, recording: MerlinRecording, selection: Selection) -> int:
    """Return --skip-frames. Among several sources, it applies only to those that show a need for it."""
    skipped = selection.skip_frames
    if skipped and selection.only_if_unrecorded:
        rows = find_rows(recording.timing, recording.expected)
        stated = _stated_shape(recording, skipped, "")
        raster = stated.raster if stated else selection.scan_shape or (0, 0)
        size = math.prod(raster)
        is_needed = (
            rows.strays if rows else size and skipped in (recording.frames - size, recording.frames % size)
        )
        return skipped if is_needed and skipped < recording.frames else 0
    if skipped >= recording.frames:
        raise SourceError(
            f"{path} has {counted(recording.frames, 'frame')}, so --skip-frames {skipped} leaves none."
        )
    return skipped


def _stated_shape(recording: MerlinRecording, skipped: int, where: str) -> Declared | None:
    """Read the scan shape from the .hdr: from ScanX and ScanY, or from the frames for each trigger."""
    rows, columns, line = (
        number_in(recording.fields, key) for key in ("ScanY", "ScanX", "Frames per Trigger (Number)")
    )
    planned = recording.planned
    if scan := declared_scan([rows, columns], "companion", where):
        return scan if 1 not in (scan.frames, planned) else None
    if line and 1 < line < planned and 0 in (planned % line, (planned - skipped) % line):
        return declared_scan([(planned - skipped) // line, line], "companion", where)
    return None


def _outweighs(rows: Rows, stated: Declared, planned: int) -> bool:
    """Tell whether the timing counts beside the .hdr's shape. Pauses alone never contradict that shape."""
    if rows.strays is None:
        return stated.frames != planned
    has_extra_column = rows.length == stated.raster[1] + rows.extra and stated.frames != planned
    return rows.length == stated.raster[1] or has_extra_column or any(len(each) > 2 for each in rows.flyback)


def _two_rows_in_doubt(
    path: Path, short: ShortScans, rows: Rows | None, frames: int, skipped: int
) -> SourceError:
    """Make the error for scans of two rows, whose timing is also that of longer rows after some strays."""
    raster, scans = shape_text(short.raster), counted(frames // short.frames, "scan")
    other = "Otherwise give its own --scan-shape."
    if rows and rows.strays:
        other = f"If its rows have {rows.length:,} frames, give --skip-frames {skipped + rows.strays}."
    return SourceError(
        f"{path} records no scan shape. Its timing fits {scans} of {raster}, with no flyback after the last "
        f"row. If that is what was recorded, give --scan-shape {raster}. {other}"
    )


def _refuse_if_in_doubt(
    path: Path, recording: MerlinRecording, skipped: int, rows: Rows, stated: Declared | None
) -> None:
    """Refuse rows that are uneven, that start late, or that the .hdr contradicts."""
    frames = recording.frames - skipped
    as_recorded = shape_text(stated.raster if stated and stated.frames == frames else (1, frames))
    shown = f"The timing of {path} shows rows of {rows.length:,} frames"
    otherwise = (
        f"To store the frames as they were recorded, convert it alone with --scan-shape {as_recorded}."
    )
    if rows.strays is None:
        raise SourceError(f"{shown}, but not throughout: triggers may have been missed. {otherwise}")
    if rows.strays:
        whole = find_rows(recording.timing, recording.expected)
        strays = skipped + rows.strays if not whole or whole.strays is None else whole.strays
        raise SourceError(
            f"{shown}, after {counted(strays, 'stray frame')}. "
            f"Give --skip-frames {strays}. A complete copy keeps strays for restore. {otherwise}"
        )
    timed = ((recording.expected - skipped) // rows.length, rows.length)
    if stated and stated.raster[1] != rows.length and not _is_repeated(stated, timed[0], rows):
        raise SourceError(
            f"{shown}, but {stated.where} says {shape_text(stated.raster)}. "
            f"Convert it alone with --scan-shape {shape_text(timed)}. {otherwise}"
        )

"""Quantum Detectors' Merlin: .mib files of frames, each after its own header, and a .hdr of settings."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from pathlib import Path

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.format import calibration
from qem_dask.format.envelope import processing_record
from qem_dask.metadata.axes import Labels
from qem_dask.metadata.provenance import Attachment, Omission
from qem_dask.metadata.selection import Selection
from qem_dask.sources import Family, Found
from qem_dask.sources.arrays import array_source
from qem_dask.sources.binary.fields import quantities_in
from qem_dask.sources.binary.layout import FRAME_ORDER
from qem_dask.sources.binary.remainder import Blanks, Remainder
from qem_dask.sources.merlin.files import Acquisition, acquisition_of, acquisitions_among
from qem_dask.sources.merlin.headers import first_header, read_format
from qem_dask.sources.merlin.recording import COPY_AGAIN, MerlinRecording, read_recording
from qem_dask.sources.merlin.reference import ReferenceArray
from qem_dask.sources.merlin.rows import usual
from qem_dask.sources.merlin.shape import ScanFrames, find_scan
from qem_dask.sources.raw import RawSource
from qem_dask.storage.files import HDF5_SIGNATURE, SourceFile, starts_with
from qem_dask.util.fields import Json
from qem_dask.util.text import counted, listed

_FORMAT = "merlin-mib"
_SUFFIXES = (".mib", ".hdr")


def claims(path: Path) -> bool:
    """Tell whether a file has one of Merlin's suffixes, and is not HDF5 under that name."""
    return path.suffix.lower() in _SUFFIXES and os.path.isfile(path) and not starts_with(path, HDF5_SIGNATURE)


def open_merlin(path: Path, selection: Selection) -> RawSource:
    """Open an acquisition, given any of its files. Every byte besides the scan's frames is an attachment."""
    if selection.dataset is not None:
        raise SourceError(f"{path} has no data sets to choose from. Leave out --dataset.")
    if not (acquisition := acquisition_of(path)):
        raise IncompleteSourceError(f"{path} has no .mib beside it. Pass the file that holds the frames.")
    path = acquisition.main_file if acquisition.is_numbered else path
    recording = read_recording(acquisition)
    if recording.gap and not selection.allow_incomplete:
        raise IncompleteSourceError(
            f"{recording.gap} {COPY_AGAIN}",
            advice="If the run was aborted, convert --allow-incomplete keeps its whole scan rows.",
        )
    scan = find_scan(path, recording, selection)
    before, after = scan.frames.start, recording.frames - scan.frames.stop
    first, *others = recording.files
    remainder = Remainder(
        "remainder", first, recording.values(scan.frames), others, recording.format.raw_mode, scan.blanks
    )
    fields = recording.fields | {"exposure": usual(recording.timing.exposures[before:]) / 1e6}
    source = array_source(
        path,
        remainder.frames,
        _labels(recording, scan, fields),
        replace(selection, skip_frames=0),
        ReferenceArray([file.path for file in recording.unbroken], before, after, *scan.blanks).opened,
        planned=scan.planned or None,
        gap=recording.gap,
    )
    sidecars = [SourceFile.at(acquisition.settings)] if acquisition.settings else []
    attachments = [Attachment("sidecar", file) for file in sidecars]
    if source.omissions:  # without all their frames, the files could not be put together again
        names = listed((file.path.name for file in recording.files), 3)
        source.omissions.append(Omission(f"the rest of {names}", [file.path for file in recording.files]))
    else:
        attachments.append(remainder)
    source = replace(
        source,
        format=_FORMAT,
        storage="uncompressed",
        files=sorted([*recording.files, *sidecars], key=lambda file: file.path != path),
        fields={"sourceFormat": _FORMAT} | fields,
        attachments=attachments,
    )
    if source.repeats:
        stops = list(accumulate(file.size // recording.format.record_bytes for file in recording.unbroken))
        always = [source.files[0], first, *sidecars]
        source = replace(
            source, files_for=partial(_files_for, always, recording.unbroken, stops, before, scan.blanks)
        )
    if source.repeats and recording.timing.starts.all():
        firsts = range(0, source.frames, source.repeats.rows * source.shape[1])
        starts = recording.timing.starts[[before + scan.blanks.taken_from(first) for first in firsts]]
        times = tuple(((starts - starts[0]) / 1e9).tolist())
        source = replace(source, repeats=source.repeats._replace(times=times))
    return _with_flyback(_with_strays(source, before, after), scan.flyback, scan.blanks.frames)


def _files_for(
    always: list[SourceFile],
    files: list[SourceFile],
    stops: list[int],
    before: int,
    blanks: Blanks,
    frames: range,
) -> list[SourceFile]:
    """List the files on which some frames depend. `stops` count the frames up to the end of each file."""
    first, last = (
        bisect_right(stops, before + blanks.taken_from(frame)) for frame in (frames[0], frames[-1])
    )
    return list(dict.fromkeys([*always, *files[first : last + 1]]))


def _labels(recording: MerlinRecording, scan: ScanFrames, fields: Json) -> Labels:
    header = first_header(recording.files[0].path)
    assert header
    moment = header["utc"] + b"Z" if header["utc"] else header["local"]
    return Labels(
        order=FRAME_ORDER,
        scan=scan.shape,
        unusual_scan=scan.unusual,
        recorded=quantities_in(fields, (calibration.DWELL_TIME, "exposure", "ms")),
        acquired=calibration.iso_date(moment.decode(errors="replace")),
    )


def _with_strays(source: RawSource, before: int, after: int) -> RawSource:
    """Record the frames before and after the scan. The user knows of the former, having skipped them."""
    if not before and not after:
        return source
    warnings = list(source.warnings)
    if after:
        warnings.append(
            f"{source.name} ends with {counted(after, 'frame')} of an unfinished row. "
            "That row is no part of the scan. A complete copy keeps it for restore."
        )
    return replace(
        source,
        processing=[*source.processing, processing_record("stray_frames", before=before, after=after)],
        selection=source.selection | ({"skip_frames": before} if before else {}),
        warnings=warnings,
    )


def _with_flyback(source: RawSource, flyback: Sequence[range], blank: int) -> RawSource:
    """Record which frames were exposed while the beam flew back, and name them for the report."""
    within = (range(each.start, min(each.stop, source.frames), each.step) for each in flyback)
    if not (columns := list(filter(None, within))):
        return source
    frames = sorted(chain(*columns))
    if columns[0].step == source.shape[1]:
        numbers = listed(sorted(each.start % each.step for each in columns))
        where = f"{'columns' if columns[1:] else 'column'} {numbers} of the scan"
    else:
        where = f"frames {listed(frames, 3)}"
    warning = (
        f"{source.name} has {counted(len(frames), 'flyback frame')}: {where}. "
        "They are stored, and left out of images."
    )
    if blank:
        warning += f" A scan ends without its last {counted(blank, 'frame')}, so zeros stand there."
    records = [processing_record("flyback", frames=[each[0], each[-1] + 1, each.step]) for each in columns]
    return replace(source, processing=[*source.processing, *records], warnings=[*source.warnings, warning])


def find_scans(paths: list[Path]) -> Iterator[Found]:
    """Yield one file for each acquisition that is a scan, or may be. Single frames are skipped silently."""
    found = filter(None, map(_classify, acquisitions_among(filter(claims, paths))))
    return iter(sorted(found))


def _classify(acquisition: Acquisition) -> Found | None:
    path = acquisition.main_file
    try:
        read_format(acquisition.first)
    except SourceError as error:
        is_incomplete = isinstance(error, IncompleteSourceError)
        return Found(path, str(error), is_incomplete and acquisition.is_numbered, is_incomplete=is_incomplete)
    try:
        recording = read_recording(acquisition)
        scan = find_scan(path, recording, Selection())
    except SourceError:  # converting it says what is wrong, or which option it needs
        return Found(path, gives_way=True)
    if recording.gap or (scan.shape and min(scan.shape.raster) > 1):
        return Found(path, gives_way=True)
    if recording.frames == 1 and not scan.shape:
        return None
    problem = (
        f"It has {recording.frames:,} frames, and does not say that they are one scan. Convert it by name."
    )
    return Found(path, problem, is_scan=False)


def main_file(path: Path) -> Path:
    """Return the one file that stands for all the numbered files of an acquisition, or else `path`."""
    acquisition = acquisition_of(path)
    return acquisition.main_file if acquisition and acquisition.is_numbered else path


def stem(path: Path) -> str:
    """Return an acquisition's name, given any of its files."""
    acquisition = None if path.suffix.lower() == ".hdr" else acquisition_of(path)
    return acquisition.stem if acquisition else path.stem


FAMILY = Family(9, claims, open_merlin, find_scans, stem, main_file=main_file, suffixes=_SUFFIXES)

"""Open an HDF5 acquisition: from the file that a user names to a `RawSource`."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.errors import IncompleteSourceError, QemError, SourceError
from qem_dask.execution.isolation import LibraryCrashError, isolated
from qem_dask.format.calibration import ORIENTATION
from qem_dask.format.envelope import processing_record
from qem_dask.metadata.axes import arrange
from qem_dask.metadata.conventions import own_calibration
from qem_dask.metadata.provenance import Attachment, Omission
from qem_dask.metadata.selection import (
    Declared,
    Raster,
    Repeats,
    Selection,
    SettledShape,
    as_raster,
    refuse_unusual,
    settle_scan_shape,
)
from qem_dask.sources.arrays import ArrayReader, array_reference
from qem_dask.sources.hdf5.assembly import Assembly
from qem_dask.sources.hdf5.boxes import StoredDataset
from qem_dask.sources.hdf5.dectris import (
    MASTER_ENDING,
    NXEM_ENDING,
    Companion,
    companion_paths,
    files_named_in,
    frame_seconds,
    has_several_frames_a_position,
    is_arina,
    master_beside,
    master_calibration,
    planned_frames,
    read_companion,
    read_mask,
    shard_stem,
    shards_named_like,
    stem_of,
)
from qem_dask.sources.hdf5.discovery import FrameDatasets, Recording, choose_datasets, discover
from qem_dask.sources.hdf5.inventory import Inventory, read_inventory
from qem_dask.sources.hdf5.layout import FrameArray
from qem_dask.sources.hdf5.opening import bytes_past_end, missing_file
from qem_dask.sources.hdf5.reader import ALLOW_INCOMPLETE_HINT, Gap, Shard, ShardReader, never_written
from qem_dask.sources.hdf5.reference import opened_by_hdf5, reference_of
from qem_dask.sources.hdf5.skeleton import own_metadata
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import Reader
from qem_dask.sources.staging import is_scattered
from qem_dask.sources.stored import Arranged
from qem_dask.storage.files import SourceFile, names_in
from qem_dask.util.fields import Json
from qem_dask.util.memory import Mask
from qem_dask.util.text import counted, escaped, listed, shape_text

_FILES_PER_TIME_LIMIT = 200
_HEAP = b"GCOL\x01\0\0\0"  # the signature and version of a global heap
_END_BYTES, _SHARD_END_BYTES = 2**21, 2**15  # how much of each end of a file is searched for one
_survived: set[SourceFile] = set()  # files that the helper process has opened
# Planning indexes this many of the last frames, where an aborted run lacks some. Tasks do the rest.
_FRAMES_INDEXED_EARLY = 20_000
_MOST_PROBLEMS_SHOWN = 40
_FLYBACK_COLUMNS = 2  # or an eighth of a row
EXPORT_MARK = "exported_by_qem_dask"  # an attribute of the root


def claims(path: Path) -> bool:
    """Claim every file that no other format has: HDF5's errors explain a missing or unknown file too."""
    return True


class _UntriedHeapError(Exception):
    """A shard that HDF5 is about to open has a heap, and the helper process has not opened it yet."""


def open_guarded(path: Path, selection: Selection) -> RawSource:
    """Open an acquisition, after trying it in a helper process if it could crash HDF5.

    HDF5 trusts the heaps that hold text and virtual mappings, and damage there can crash or hang it. Starting
    the helper takes time, so files without a heap, such as a detector's, are opened at once.
    """
    named = {path, *(path.with_name(stem_of(path) + end) for end in (NXEM_ENDING, ".h5"))}
    suspects = {SourceFile.at(file) for file in named if _has_heap(file, _END_BYTES)}
    if suspects <= _survived:
        with suppress(_UntriedHeapError):
            return open_acquisition(path, selection, _check_shard)
    try:
        _survived.update(suspects, isolated(path, partial(_try_opening, path, selection), time_factor(path)))
    except LibraryCrashError:
        raise
    except QemError:  # opening the file below raises the same error
        pass
    return open_acquisition(path, selection)


def _check_shard(path: Path) -> None:
    if _has_heap(path, _SHARD_END_BYTES) and SourceFile.at(path) not in _survived:
        raise _UntriedHeapError


def _has_heap(path: Path, length: int) -> bool:
    """Tell whether a file has a global heap within `length` bytes of its start or its end.

    A heap lies where the file ended when the heap was made: as a rule, before the frames or after them.
    """
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                start = file.read(length)
                file.seek(max(size - length, file.tell()))
                return _HEAP in start or _HEAP in file.read()
    return False


def time_factor(path: Path) -> float:
    """Estimate how many times the usual limit opening a file may take, from the number of files beside it."""
    with suppress(OSError):
        return 1 + len(names_in(path.parent)) / _FILES_PER_TIME_LIMIT
    return 1


def _try_opening(path: Path, selection: Selection) -> list[SourceFile]:
    """Open an acquisition, and return only its files, so that the helper process has little to send back."""
    return open_with_attachments(path, selection).files


def open_with_attachments(path: Path, selection: Selection) -> RawSource:
    """Open an acquisition and read its attachments: all that a conversion asks of HDF5 but the frames."""
    source = open_acquisition(path, selection)
    for attachment in source.attachments:
        attachment.content()
    return source


def open_acquisition(
    path: Path, selection: Selection, before_opening: Callable[[Path], None] | None = None
) -> RawSource:
    """Open an acquisition in this process: find its frames, scan shape, calibration and other contents.

    `before_opening` is called with each shard that HDF5 has to open.
    """
    master = _check_entry_point(path, selection)
    inventory = read_inventory(path)
    is_export = f"@{EXPORT_MARK}" in inventory.fields
    if is_export and selection.is_recorded:
        selection = Selection(mask=selection.mask)  # the choices were made before it was written
    # Messages escape unprintable characters in a name, and a user types the name as shown.
    spelled = {f"/{escaped(name)}": name for name in inventory.arrays if escaped(name) != name}
    selection = replace(
        selection, dataset=spelled.get(f"/{str(selection.dataset).strip('/')}", selection.dataset)
    )
    layout = choose_datasets(path, inventory, selection.dataset)
    recording = discover(master, inventory, layout, selection, before_opening)
    indexer = ShardReader(recording.shards)
    frames = _frames_present(path, recording, indexer, selection.allow_incomplete)
    arrangement = recording.arrangement

    beside = companion_paths(path, inventory, recording.arrays[0].file.path) if layout.is_dectris else []
    companion_files = [SourceFile.at(other) for other in beside if other not in recording.files]
    companions = [read_companion(file.path) for file in companion_files]
    companion = next(iter(companions), None)
    recorded = _recorded_shape(inventory, recording, companions)
    settled = _scan_shape(path, inventory, recording, companion, recorded, frames, selection)
    declared, raster, is_cut = settled

    kept = _first_frames(recording.shards, raster[0] * raster[1])
    serpentine = raster[1] if companion and companion.reverses_rows_of(declared.raster) else None
    reader: Reader = ShardReader(kept, serpentine, indexer.token)
    arrays = [shard.array for shard in kept]
    # The reference reader finds the frames for itself, unless they were chosen among several arrays.
    chosen = replace(selection, channel=(selection.channel or 0) if arrangement.other_channels else None)
    if not layout.is_dectris and len(inventory.arrays) > 1:
        chosen = replace(chosen, dataset=layout.datasets[0])
    reference = partial(reference_of, path, chosen, declared.raster)
    if recording.assembly:
        arrays = [array._replace(kernels_decode=False) for array in recording.arrays]
        opened = partial(opened_by_hdf5, path, layout.datasets[0])
        reader = ArrayReader(recording.assembly.array, opened, serpentine)
        reference = partial(array_reference, opened, arrangement, "h5py", serpentine)
    elif whole := _scattered_array(recording, kept, indexer):
        opened = partial(opened_by_hdf5, arrays[0].file.path, arrays[0].name)
        reader = ArrayReader(whole, opened, serpentine)
    attachments, shard_fields = own_metadata(master, recording)
    valid, mask_warnings = _usable_pixels(path, layout, recording)
    source_format = _format_of(layout, inventory.fields)
    settings = master_calibration(inventory.fields)
    if is_export:
        settings |= own_calibration({name: inventory.fields.get(f"@{name}") for name in ORIENTATION})
    unlabelled = RawSource(
        path,
        reader,
        (*raster, *arrangement.detector),
        valid,
        scan_shape_from=declared.origin,
        own_raster=recorded.raster if recorded else None,
        format=source_format,
        storage="; ".join(sorted({array.storage_text for array in arrays})),
        files=[*recording.files.values(), *companion_files],
        # A header short of room keeps the first fields; the master's survive in the master.
        fields={"sourceFormat": source_format} | shard_fields | inventory.fields,
        is_export=is_export,
        open_reference=reference,
        shares_decoder=any(array.format and array.chunks and not array.kernels_decode for array in arrays),
        recorded=settings,
        processing=[processing_record("serpentine_to_raster", reversed_rows="odd")] if serpentine else [],
        selection={"dataset": selection.dataset, "channel": None},
        attachments=[*attachments, *(Attachment("companion", file) for file in companion_files)],
        omissions=list(find_omissions(path, recording, kept, companions)),
        warnings=mask_warnings,
        repeats=_with_times(settled, inventory.fields),
    )
    source = unlabelled.with_labels(arrangement, recording.labels, selection)
    if source.other_scans:
        holders = sorted({path, *_files_with_other_frames(recording, kept)})
        source = replace(source, other_scans=source.other_scans._replace(files=holders))
        if recording.assembly and not (layout.is_dectris or recording.gaps or is_cut):
            scans = _OtherScans(unlabelled, recording, layout.datasets[0], holders)
            source = replace(source, open_channel=scans.open, files_for=scans.files_of(recording.assembly))
    if layout.is_dectris and not (recording.raster or recording.assembly):
        source = replace(source, axes="", axes_from="")  # nothing was open to doubt
    if recording.gaps or is_cut:
        problems = [gap.problem for gap in recording.gaps[:_MOST_PROBLEMS_SHOWN]]
        linked = (files_named_in(*each) for each in recording.inventories.items())
        source = source.as_aborted(declared.raster, problems, set(recording.files).union(*linked))
    elif (planned := planned_frames(inventory.fields)) and planned > frames:
        source.warnings.append(
            f"{path} planned {planned:,} frames, and holds the {frames:,} that its scan needs."
        )
    for each in reversed(companions):  # the first has the last word
        source = _with_companion(source, each, declared)
    return source.with_added_flags(selection.mask)


class _OtherScans(NamedTuple):
    """Opens the other scans of a series in one data set, without going through all its files again."""

    first: RawSource  # before it was given its labels
    recording: Recording
    dataset: str
    holders: list[Path]  # the files that a copy of one scan cannot replace

    def open(self, selection: Selection) -> RawSource:
        """Open one scan. The selection may differ from the first in nothing else."""
        path, labels, first = self.first.path, self.recording.labels, self.recording.arrangement
        assert path
        assert self.recording.assembly
        arrangement = arrange(first.name, first.stored_shape, labels, selection)
        assembly = self.recording.assembly.of_scan(arrangement)
        if assembly.unwritten:
            return open_acquisition(path, selection)  # which refuses it
        opened = partial(opened_by_hdf5, path, self.dataset)
        source = replace(
            self.first,
            reader=ArrayReader(assembly.array, opened),
            valid=assembly.covered,
            open_reference=partial(array_reference, opened, arrangement, "h5py"),
            files_for=self.files_of(assembly),
        ).with_labels(arrangement, labels, selection)
        assert source.other_scans
        source = replace(source, other_scans=source.other_scans._replace(files=self.holders))
        return source.with_added_flags(selection.mask)

    def files_of(self, assembly: Assembly) -> Callable[[range], list[SourceFile]]:
        """Return `RawSource.files_for`: all of a scan's frames depend on the same files."""
        files = list(dict.fromkeys([self.first.files[0], *(array.file for array in assembly.in_scan)]))
        return partial(_same_files, files)


def _same_files(files: list[SourceFile], frames: range) -> list[SourceFile]:
    return files


def _check_entry_point(path: Path, selection: Selection) -> SourceFile:
    """Refuse a path that is a folder, or a shard or companion whose master should be named instead."""
    if path.name.endswith(MASTER_ENDING) and not os.path.exists(path) and shards_named_like([path]):
        raise IncompleteSourceError(f"{missing_file(path)} Put it beside its shards.")
    master = SourceFile.at(path)
    if path.is_dir():
        raise SourceError(
            f"{path} is a folder. Pass one scan's file. For a whole folder, catalog lists its .qem files, "
            "and verify compares them with their sources."
        )
    if not path.is_file():
        raise SourceError(f"{path} is not a file. Pass a scan's {MASTER_ENDING} file.")
    # A file may merely be named like a companion, and --dataset then says what to take from it.
    if (selection.dataset is None or shard_stem(path)) and (other := master_beside(path)):
        raise SourceError(f"{path} is one part of an acquisition. Pass its master instead: {other}")
    return master


def _frames_present(path: Path, recording: Recording, reader: ShardReader, allow_incomplete: bool) -> int:
    """Count the frames before the first gap. If they cannot be converted, raise every problem at once."""
    indexed = 0
    for shard in reversed(recording.shards):
        indexed += shard.array.slots
        is_suspect = allow_incomplete or recording.gaps or recording.faults or shard.array.has_few_bytes
        if indexed > _FRAMES_INDEXED_EARLY and not is_suspect:
            break
        try:
            if unwritten := reader.unwritten_frames(shard):
                recording.gaps.append(Gap(unwritten[0].start, never_written(shard, unwritten)))
        except SourceError as error:
            recording.gaps.append(Gap.from_error(shard.first, error))
    recording.gaps.sort(key=lambda gap: gap.frame)
    frames = recording.gaps[0].frame if recording.gaps else recording.frames
    if frames and not recording.faults and (allow_incomplete or not recording.gaps):
        return frames

    problems = list(dict.fromkeys([*recording.faults, *(gap.problem for gap in recording.gaps)]))
    if not problems:
        raise IncompleteSourceError(f"{path} holds no frames. Check that the acquisition ran.")
    lines = [f"{path} cannot be converted:", *(f"  {problem}" for problem in problems[:_MOST_PROBLEMS_SHOWN])]
    if len(problems) > _MOST_PROBLEMS_SHOWN:
        lines.append(f"  ... and {counted(len(problems) - _MOST_PROBLEMS_SHOWN, 'more problem')}.")
    lines.append("Put the acquisition's own files, whole, beside the master.")
    advice = ALLOW_INCOMPLETE_HINT if frames and not recording.faults else ""
    if recording.faults or all(gap.is_damage for gap in recording.gaps):
        raise SourceError(*lines[:-1], f"{lines[-1]} {advice}".rstrip())
    raise IncompleteSourceError(*lines, advice=advice)


def _recorded_shape(
    inventory: Inventory, recording: Recording, companions: list[Companion]
) -> Declared | None:
    """Find the scan shape that the files record, from the most reliable place that has one."""
    attributes = (
        inventory.fields.get("@scan_shape"),
        inventory.fields.get("entry/data@scan_shape"),
        recording.first_attributes.get("scan_shape"),
    )
    choices = (
        (recording.raster, "array", "the array's shape"),
        *((as_raster(value), "attribute", "its scan_shape attribute") for value in attributes),
        *((companion.raster, "companion", companion.path.name) for companion in companions),
    )
    return next((Declared(raster, *origin) for raster, *origin in choices if raster), recording.labels.scan)


def _scan_shape(
    path: Path,
    inventory: Inventory,
    recording: Recording,
    companion: Companion | None,
    recorded: Declared | None,
    frames: int,
    selection: Selection,
) -> SettledShape:
    """Decide the scan shape, and how often the frames fill it."""
    declared = selection.declared_shape(recorded)
    if companion and companion.unusual_scan and declared is recorded:
        refuse_unusual(
            path, f"{companion.path.name} says that {companion.unusual_scan}", frames, companion.raster
        )
    if recording.labels.unusual_scan and declared is recorded:
        refuse_unusual(path, recording.labels.unusual_scan, frames, recorded and recorded.raster)
    planned, may_repeat = planned_frames(inventory.fields), selection.may_repeat(recorded, frames)
    is_export = f"@{EXPORT_MARK}" in inventory.fields  # of one scan, with the companion of them all
    plans_repeats = False
    if companion and companion.repeats > 1 and companion.raster and not is_export:
        planned = math.prod(companion.raster) * companion.repeats
        plans_repeats = declared is recorded or selection.allow_incomplete
    elif declared and has_several_frames_a_position(inventory.fields, declared.frames):
        may_repeat = False
    return settle_scan_shape(
        str(path),
        frames,
        declared,
        planned,
        aborted=bool(recording.gaps),
        allow_incomplete=selection.allow_incomplete,
        may_repeat=may_repeat,
        plans_repeats=plans_repeats,
    )


def _with_times(settled: SettledShape, fields: Json) -> Repeats | None:
    """Give repeats the times at which they began if there was no pause. A master records no other."""
    if not (settled.repeats and (seconds := frame_seconds(fields))):
        return settled.repeats
    firsts = range(0, math.prod(settled.raster), settled.declared.frames)
    times = tuple(float(f"{first * seconds:.7g}") for first in firsts)
    return settled.repeats._replace(times=times, clock="nominal time")


def _usable_pixels(path: Path, layout: FrameDatasets, recording: Recording) -> tuple[Mask, list[str]]:
    """Find the pixels that a module covers and the master does not flag. Also returns warnings."""
    arrangement = recording.arrangement
    warning = None
    valid = recording.assembly.covered if recording.assembly else np.ones(arrangement.detector, bool)
    if layout.is_dectris:
        channel = arrangement.channels[arrangement.channel] if arrangement.channels else None
        as_stored = np.transpose if arrangement.axes[-1] < arrangement.axes[-2] else np.asarray
        unflagged, warning = read_mask(path, channel, as_stored(valid).shape)
        valid = valid & as_stored(unflagged)
    return valid, [warning] if warning else []


def _first_frames(shards: list[Shard], frames: int) -> list[Shard]:
    """Cut a list of shards down to the first `frames` frames."""
    return [
        shard._replace(frames=min(shard.frames, frames - shard.first))
        for shard in shards
        if shard.first < frames
    ]


def _scattered_array(recording: Recording, kept: list[Shard], indexer: ShardReader) -> Arranged | None:
    """Return the scan as one array, if it is that, and its chunks are so deep that it must be rearranged."""
    shard = kept[0]
    if indexer.frames_per_chunk == 1 or recording.resolved or len(recording.shards) > 1:
        return None
    array = Arranged(StoredDataset(shard.array, indexer.token), recording.arrangement)
    is_whole = shard.frames == recording.arrangement.frames
    return array if is_whole and is_scattered(array) and not indexer.unwritten_frames(shard) else None


def _format_of(layout: FrameDatasets, fields: Json) -> str:
    if not layout.is_dectris:
        return "hdf5"
    return "dectris-arina-hdf5" if is_arina(fields) else "nexus-nxmx-hdf5"


def _describes(raster: Raster, repeats: int, declared: Declared, frames: int) -> bool:
    """Tell whether a companion's scan shape is that of this scan.

    A user may give the same `frames` another shape, cut them into a series or join one, or add the columns
    of a flyback.
    """
    rows, columns = declared.raster
    is_chosen = declared.origin == "user"
    has_same_frames = math.prod(raster) == declared.frames or math.prod(raster) * repeats == frames
    has_flyback = rows == raster[0] and 0 < columns - raster[1] <= max(_FLYBACK_COLUMNS, raster[1] // 8)
    return raster == declared.raster or has_flyback or (is_chosen and has_same_frames)


def _with_companion(source: RawSource, companion: Companion, declared: Declared) -> RawSource:
    """Add a companion's fields and calibration if the companion describes this scan, and else a warning."""
    raster, problem = companion.raster, companion.unreadable
    if raster and companion.serpentine and not companion.reverses_rows_of(declared.raster):
        source.warnings.append(
            f"{companion.path} describes a serpentine {shape_text(raster)} scan, but the shape is "
            f"{shape_text(declared.raster)}. The frames stay in the order recorded."
        )
    if companion.unusual_scan:
        problem = f"{companion.path} says that {companion.unusual_scan}."
    elif not problem and raster is None:
        problem = f"{companion.path} gives no scan size."
    elif raster and not _describes(raster, companion.repeats, declared, source.frames):
        problem = (
            f"{companion.path} describes a {shape_text(raster)} scan, not {shape_text(declared.raster)}."
        )
    if problem:
        return replace(source, warnings=[*source.warnings, f"{problem} Its calibration is not used."])
    return replace(
        source, fields=source.fields | companion.fields, recorded=source.recorded | companion.recorded
    )


# What a copy will lack, so that files must be kept


def find_omissions(
    master: Path, recording: Recording, kept: Sequence[Shard], companions: Sequence[Companion]
) -> Iterator[Omission]:
    """Yield all that an acquisition holds besides the `kept` frames and what the header carries."""
    kept_of_others = _first_frames(recording.other_shards, kept[-1].stop) if kept else []
    is_alone = not recording.other_shards
    if files := _files_with_other_frames(recording, [*kept, *kept_of_others], of_this_channel=is_alone):
        yield Omission("frames outside the converted scan", sorted(files))
    yield from _omitted_arrays(master, recording)
    yield from _omitted_bytes(master, recording)
    yield from _omitted_files(master, recording, companions)


def _files_with_other_frames(
    recording: Recording, kept: Sequence[Shard], *, of_this_channel: bool = False
) -> set[Path]:
    """Find the files that hold frames besides the `kept` ones, of any channel or only `of_this_channel`."""
    arrangement = recording.arrangement
    taken: dict[FrameArray, list[Shard]] = {
        shard.array: [] for shard in (*recording.shards, *recording.other_shards)
    }
    for shard in kept:
        taken[shard.array].append(shard)
    files = set()
    for array, shards in taken.items():
        has_channels = of_this_channel and array.shape[1:-2] == (len(arrangement.channels),)
        slots = (
            range(array.slots)[arrangement.channel :: array.shape[1]] if has_channels else range(array.slots)
        )
        if not _take_every_frame(shards, array, slots):
            files.add(array.file.path)
    files |= set(recording.files) - set(recording.inventories)
    if recording.assembly:
        files |= recording.assembly.partly_taken
    return files


def _take_every_frame(shards: list[Shard], array: FrameArray, slots: range) -> bool:
    """Tell whether the shards take every frame at some slots of an array.

    Counting is not enough: a virtual data set may take one frame twice, and another not at all.
    """
    if any(shard.frames == array.slots for shard in shards):
        return True
    taken = np.zeros(array.slots, bool)
    for shard in shards:
        taken[shard.slot :: shard.stride][: shard.frames] = True
    return bool(taken[slots.start :: slots.step].all())


def _omitted_arrays(master: Path, recording: Recording) -> Iterator[Omission]:
    read = {array.location for array in recording.arrays}
    used = read | recording.resolved | {(master, name) for name in recording.tables}
    for path, inventory in recording.inventories.items():
        # A master without frames is embedded whole. A skeleton has all but the arrays.
        if path == master and not recording.has_frames_in(master):
            continue
        if unused := [f"/{name}" for name in inventory.arrays if (path, name) not in used]:
            yield Omission(f"{listed(unused)} in {path.name}", [path])


def _omitted_bytes(master: Path, recording: Recording) -> Iterator[Omission]:
    """Find bytes that a skeleton cannot hold. A master without frames is embedded whole, with any such."""
    for path, inventory in recording.inventories.items():
        is_whole = path == master and not recording.has_frames_in(master)
        # A shard is like its template only if it ends where its superblock says.
        if not (is_whole or inventory.template) and (surplus := bytes_past_end(path)):
            yield Omission(
                f"{counted(surplus, 'byte')} after the end of the HDF5 data in {path.name}", [path]
            )


def _omitted_files(master: Path, recording: Recording, companions: Sequence[Companion]) -> Iterator[Omission]:
    known = {*recording.files, *(companion.path for companion in companions)}
    links = {path: files_named_in(path, held) for path, held in recording.inventories.items()}
    for path, linked in (links | {each.path: set(each.linked_files) for each in companions}).items():
        if unread := sorted(file for file in linked - known if os.path.exists(file)):
            yield Omission(f"{counted(len(unread), 'other file')} that {path.name} links to", unread)
            known.update(unread)
    # Whoever deletes an acquisition goes by the names, not by the links.
    if unlinked := sorted(shards_named_like(recording.files) - known):
        yield Omission(
            f"{counted(len(unlinked), 'more shard')} that {master.name} does not link to", unlinked
        )

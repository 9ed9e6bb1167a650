"""Taking the scans out of a source that holds several.

A format's module opens one channel, and takes frames that fill the scan shape several times as one tall scan.
This module cuts that into its repeats. Each scan is then a source: alone, or as a part of the series.
"""

import hashlib
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from qem_dask.backends.frames import Frames
from qem_dask.errors import SourceError
from qem_dask.format.envelope import Part
from qem_dask.format.header import Header
from qem_dask.format.source_files import PARTS
from qem_dask.metadata.axes import choose_channel
from qem_dask.metadata.provenance import Omission
from qem_dask.metadata.selection import Selection
from qem_dask.sources.raw import FileSummary, RawSource
from qem_dask.sources.source import Reader, ReferenceReader, Source, TileCheck
from qem_dask.util.fields import Json, serialise
from qem_dask.util.memory import Allocator, HostArray, Indices, split_range
from qem_dask.util.text import counted

OpenWhole = Callable[[Selection], Source]
_IN_FIRST_PART = (*PARTS, "store")  # these attachments grow with the series, and only restore needs them


def chosen_scan(open_whole: OpenWhole, whole: RawSource, selection: Selection) -> RawSource:
    """Return the scan that a selection asks for, of the `whole` that `open_whole` has opened with it."""
    repeat = _chosen_repeat(whole, selection)
    if not (whole.part or whole.repeats):
        return whole
    if selection.as_series:
        series = SourceSeries(open_whole, selection, whole, _identity(whole))
        return replace(series.scan(whole, repeat), series=series)
    return _reopening(_alone(_repeat_of(whole, repeat)), open_whole, selection)


@dataclass(frozen=True, eq=False)
class SourceSeries:
    """All the scans of a source, as the parts of one series. Repeats share the work of opening it."""

    open_whole: OpenWhole
    selection: Selection
    whole: RawSource  # of the channel that was opened first
    identity: str

    def scans(self) -> list[RawSource]:
        """Open every scan, in the order of the series."""
        return [self.scan(whole, repeat) for whole, repeat, _ in self._cuts()]

    def parts(self) -> list[RawSource]:
        """Open every scan, for a run that goes through them all and then checks the files of `whole`.

        Only the first answers for all the files. If each did, the time would grow as their number squared.
        """
        all_files = FileSummary(self.whole.fingerprint, self.whole.size, self.whole.listed_paths)
        return [
            self.scan(whole.narrowed(frames, all_files) if index else whole, repeat)
            for index, (whole, repeat, frames) in enumerate(self._cuts())
        ]

    def _cuts(self) -> Iterator[tuple[RawSource, int, range]]:
        """Yield the channel, the repeat and the frames of each scan."""
        wholes = [self.whole]
        if self.whole.part:
            wholes = [
                self.whole
                if index == self.whole.part.index
                else self._open_channel(replace(self.selection, channel=name))
                for index, name in enumerate(self.whole.channels)
            ]
        for whole in wholes:
            if whole.repeats and whole.open_reference:
                whole = replace(whole, open_reference=_SharedReference(whole.open_reference))
            for repeat, rows in enumerate(_rows_of(whole)):
                yield whole, repeat, range(rows.start * whole.shape[1], rows.stop * whole.shape[1])

    def scan(self, whole: RawSource, repeat: int) -> RawSource:
        """Make one repeat of a channel a part of the series."""
        source = _repeat_of(whole, repeat)
        assert source.part
        assert source.other_scans
        what = f"the other {counted(source.part.count - 1, 'scan')} of its series"
        is_first = source.part.index == 0
        source = replace(
            source,
            part=replace(source.part, series_id=self.identity),
            open_channel=None,
            other_scans=source.other_scans._replace(what=what),
            attachments=[each for each in source.attachments if is_first or each.role not in _IN_FIRST_PART],
        )
        channel, repeated = map(source.selection.get, ("channel", "repeat"))
        return _reopening(source, self.open_whole, replace(self.selection, channel=channel, repeat=repeated))

    def as_recorded(self, source: RawSource, header: Header, recorded: Selection) -> Source:
        """Return one of `scans` or, if its copy records other choices, that scan opened with those."""
        assert header.origin
        ours, theirs = [source.shape, source.selection], [header.encoding.shape, header.origin.selection]
        return source if serialise(ours) == serialise(theirs) else _open_again(self.open_whole, recorded)

    def _open_channel(self, selection: Selection) -> RawSource:
        whole = (self.whole.open_channel or self.open_whole)(selection)
        assert isinstance(whole, RawSource)
        if len(_rows_of(whole)) != len(_rows_of(self.whole)):
            raise SourceError(
                f"The channels of {whole.name} have unequal numbers of scans. Choose one with --channel."
            )
        return whole


def _chosen_repeat(whole: RawSource, selection: Selection) -> int:
    """Find the repeat that is wanted. If there are no channels to choose from, --channel names a repeat."""
    wanted = selection.repeat
    if whole.repeats:
        prefix = f"{whole.part.name}/" if whole.part else ""
        names = [f"{prefix}{repeat}" for repeat in range(len(_rows_of(whole)))]
        channel = None if whole.part else selection.channel
        return choose_channel(
            whole.name, names, channel if wanted is None else f"{prefix}{wanted}", selection
        )
    if selection.is_recorded:  # the source may be an export of that one scan
        return 0
    if wanted is not None:
        raise SourceError(f"{whole.name} has no repeated scans. Leave /{wanted} out of --channel.")
    if selection.channel is not None and not whole.part:
        if not whole.channels:
            raise SourceError(f"{whole.name} has no channels. Leave out --channel.")
        choose_channel(whole.name, whole.channels, selection.channel, selection)
    return 0


def _rows_of(whole: RawSource) -> list[range]:
    """List the scan rows of each repeat. The last one of an aborted run may be short."""
    return split_range(range(whole.shape[0]), whole.repeats.rows if whole.repeats else whole.shape[0])


def _repeat_of(whole: RawSource, repeat: int) -> RawSource:
    if not whole.repeats:
        return whole
    every, columns = _rows_of(whole), whole.shape[1]
    frames = range(every[repeat].start * columns, every[repeat].stop * columns)
    part = Part(repeat, len(every), str(repeat))
    if channel := whole.part:
        part = Part(
            channel.index * len(every) + repeat, channel.count * len(every), f"{channel.name}/{repeat}"
        )
    if times := whole.repeats.times:
        part = replace(part, axis=whole.repeats.clock, value=times[repeat], unit="s")
    other_scans = f"the other {counted(part.count - 1, 'scan')}"
    return replace(
        whole,
        reader=_Window(whole.reader, frames),
        shape=(len(every[repeat]), *whole.shape[1:]),
        open_reference=whole.open_reference
        and partial(_reference_window, whole.open_reference, frames, whole.frames),
        processing=[_record_within(record, frames) for record in whole.processing],
        selection=whole.selection | {"repeat": repeat},
        part=part,
        repeats=None,
        other_scans=Omission(other_scans, whole.listed_paths),
    )


def _record_within(record: Json, frames: range) -> Json:
    """Count the flyback frames of a record from the start of one repeat. Other records stay as they are."""
    if record["operation"] != "flyback":
        return record
    start, stop, step = record["frames"]
    first = start - frames.start if start >= frames.start else (start - frames.start) % step
    return record | {"frames": [first, max(min(stop, frames.stop) - frames.start, first), step]}


def _alone(source: RawSource) -> RawSource:
    """Make a source of one scan that is converted without the others, so that its copy is never complete."""
    omissions = [*filter(None, [source.other_scans if source.path else None]), *source.omissions]
    attachments = []
    for each in source.attachments:
        if each.role == "remainder":  # without all its frames, the file could not be put together again
            omissions.append(Omission(f"the rest of {each.file.path.name}", [each.file.path]))
        else:
            attachments.append(each)
    return replace(source, other_scans=None, omissions=omissions, attachments=attachments)


def _reopening(source: RawSource, open_whole: OpenWhole, selection: Selection) -> RawSource:
    return replace(source, opener=partial(_open_again, open_whole, selection) if source.path else None)


def _open_again(open_whole: OpenWhole, selection: Selection) -> Source:
    whole = open_whole(selection)
    return chosen_scan(open_whole, whole, selection) if isinstance(whole, RawSource) else whole


def _identity(whole: RawSource) -> str:
    """Compute what the parts of one series share with no other file.

    It is the same in two runs only if they cut the very same files in the same way, so that a run can add the
    parts that another has not written. Sizes and modification times can be set again; change times cannot.
    """
    if not whole.path:
        return uuid.uuid4().hex
    scan_frames = len(_rows_of(whole)[0]) * whole.shape[1]
    cut = [scan_frames, whole.frames, whole.axes, whole.selection.get("skip_frames")]
    dataset = str(whole.selection.get("dataset") or "").strip("/")
    files = [whole.fingerprint, whole.location, [file.changed_ns for file in whole.files]]
    return hashlib.sha256(serialise([files, dataset, cut])).hexdigest()[:32]


class _Window(Reader):
    """Reads a run of whole scan rows of another reader, counting positions from the first of them."""

    def __init__(self, reader: Reader, frames: range) -> None:
        self._reader, self._frames = reader, frames
        self.dtype, self.pixels, self.frames_per_chunk = reader.dtype, reader.pixels, reader.frames_per_chunk
        self.is_local, self.is_scattered = reader.is_local, reader.is_scattered

    def read(self, positions: Indices | range, allocate: Allocator) -> Frames:
        first = self._frames.start
        shifted = self._shifted(positions) if isinstance(positions, range) else positions + first
        return self._reader.read(shifted, allocate)._replace(positions=positions)

    def boundaries(self) -> list[int]:
        later = (first - self._frames.start for first in self._reader.boundaries() if first in self._frames)
        return sorted({0, *later})

    def middle_frames(self) -> dict[Path, int]:
        middles = self._reader.middle_frames().items()
        return {path: middle - self._frames.start for path, middle in middles if middle in self._frames}

    def recorded_order(self, positions: Indices) -> Indices:
        return self._reader.recorded_order(positions + self._frames.start) - self._frames.start

    def part(self, frames: range) -> "_Window":
        return _Window(self._reader.part(self._shifted(frames)), self._frames)

    def stored_bytes(self, frames: int) -> int:
        return self._reader.stored_bytes(frames)

    def staged(
        self, folder: Path | None, advance: Callable[[int], None], warn: Callable[[str], None]
    ) -> AbstractContextManager[None]:
        return self._reader.staged(folder, advance, warn)

    def tile_checks(self) -> list[TileCheck]:
        return self._reader.tile_checks()

    def check_unchanged(self) -> None:
        self._reader.check_unchanged()

    def _shifted(self, frames: range) -> range:
        return range(frames.start + self._frames.start, frames.stop + self._frames.start, frames.step)


@dataclass(eq=False)
class _SharedReference:
    """Opens the reference reader once for all the repeats, since that may look into every file."""

    open_reference: Callable[[], ReferenceReader]

    def __call__(self) -> ReferenceReader:
        return self._reference

    @cached_property
    def _reference(self) -> ReferenceReader:
        return self.open_reference()


def _reference_window(
    open_reference: Callable[[], ReferenceReader], frames: range, all_frames: int
) -> ReferenceReader:
    """Open the reference reader of one repeat. Frames that it finds beyond `all_frames` still show."""
    reference = open_reference()
    return reference._replace(
        frames=reference.frames - all_frames + len(frames),
        read=partial(_read_from, reference.read, frames.start),
    )


def _read_from(read: Callable[[Indices], HostArray], first: int, positions: Indices) -> HostArray:
    return read(positions + first)

"""What a Merlin acquisition holds: its whole frames, their timing, and its settings."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.sources.binary.fields import number_in, read_settings
from qem_dask.sources.binary.layout import truncation
from qem_dask.sources.binary.remainder import Blanks, SplitArray
from qem_dask.sources.merlin.files import Acquisition
from qem_dask.sources.merlin.headers import (
    NUMBER_PERIOD,
    FrameFormat,
    Timing,
    first_header,
    read_format,
    read_timing,
)
from qem_dask.sources.stored import StridedArray
from qem_dask.storage.files import SourceFile, reading
from qem_dask.util.fields import Json
from qem_dask.util.text import listed

COPY_AGAIN = "Copy it again from where it was recorded."
_MOST_NAMED = 1000  # missing files
_LONGEST_STEP_BACK_NS = 10**9  # of the clock, within one acquisition


class MerlinRecording(NamedTuple):
    """The frames of an acquisition, up to the first that is missing."""

    files: list[SourceFile]  # every .mib, in order
    unbroken: list[SourceFile]  # the first of them, which hold those frames
    format: FrameFormat
    timing: Timing
    fields: Json  # of the .hdr, and the first frame's header
    planned: int  # frames; 0 if the .hdr does not say
    gap: str | None  # why later frames are missing

    @property
    def frames(self) -> int:
        return self.timing.numbers.size

    @property
    def expected(self) -> int:
        """The frames that it has when it is finished, as far as that is known."""
        return max(self.planned, self.frames)

    @property
    def is_finished(self) -> bool:
        """Whether it has every frame that its .hdr plans."""
        return 0 < self.planned <= self.frames and not self.gap

    def with_blanks(self, skipped: int, blanks: Blanks) -> "MerlinRecording":
        """Return the recording as if each blank after the `skipped` frames were like the frame before it."""
        places = np.arange(skipped + blanks.every, self.frames + 1, blanks.every).repeat(blanks.frames)
        timing = Timing(*(np.insert(values, places, values[places - 1]) for values in self.timing))
        return self._replace(timing=timing)

    def values(self, frames: range) -> StridedArray:
        """Return where some frames lie, if the files' bytes are counted as those of one file."""
        (rows, columns), item = self.format.shape, self.format.dtype.itemsize
        record, row = self.format.record_bytes, columns * item
        last_row = self.format.header_bytes + (rows - 1) * row  # Merlin stores the bottom row first
        shape, strides = (len(frames), rows, columns), (record, -row, item)
        return StridedArray(
            self.files[0], frames.start * record + last_row, shape, strides, self.format.dtype
        )


def read_recording(acquisition: Acquisition) -> MerlinRecording:
    """Read an acquisition's .hdr and the header of every frame, and check that none is out of place."""
    files = list(map(SourceFile.at, acquisition.parts.values()))
    fields: Json = {}
    if acquisition.settings:
        with reading(acquisition.settings):
            fields = read_settings(acquisition.settings, "\t")
    planned = max(int(number_in(fields, "Frames in Acquisition (Number)") or 0), 0)
    frame_format, first = read_format(files[0].path), first_header(files[0].path)
    assert first
    record = frame_format.record_bytes
    lowest, is_short = min(acquisition.parts), sum(file.size for file in files) < planned * record
    # Files are numbered from 1, unless their frames show that they are numbered from 0.
    is_from_zero = acquisition.is_numbered and int(first["number"]) == 1 + lowest * (files[0].size // record)
    if earlier := range(0 if is_from_zero and is_short else 1, lowest):
        raise IncompleteSourceError(f"{_lacking(acquisition, earlier)} {COPY_AGAIN}")
    unbroken, gap = _until_gap(acquisition, files, frame_format, planned)
    shape = sum(file.size // record for file in unbroken), frame_format.header_bytes
    headers = StridedArray(files[0], 0, shape, (record, 1), np.dtype(np.uint8))
    timing = read_timing(SplitArray.of(headers, unbroken), first)
    _check_order(timing, unbroken, record)
    fields["first frame header"] = first.string[: shape[1]].decode(errors="backslashreplace").strip("\0 ")
    return MerlinRecording(files, unbroken, frame_format, timing, fields, planned, gap)


def _until_gap(
    acquisition: Acquisition, files: list[SourceFile], frame_format: FrameFormat, planned: int
) -> tuple[list[SourceFile], str | None]:
    """Return the files up to the first missing frame, and say what is missing, if anything is."""
    record, numbers = frame_format.record_bytes, list(acquisition.parts)
    # Merlin may open one more file than it fills, and leave it empty or with a header alone.
    filled = max(index for index, file in enumerate(files) if file.size >= record) + 1
    frames = 0
    for index, file in enumerate(files[:filled]):
        if numbers[index] != numbers[0] + index:
            runs = (range(low + 1, high)[:_MOST_NAMED] for low, high in pairwise(numbers[:filled]))
            return files[:index], _lacking(acquisition, [number for run in runs for number in run])
        frames += file.size // record
        if index < filled - 1 and (file.size % record or not file.size):
            return files[: index + 1], _cut_short(file, record)
    if frames != planned:
        for file in files[filled - 1 :]:
            if file.size % record not in (0, frame_format.header_bytes):
                return files[:filled], _cut_short(file, record)
    if frames < planned and acquisition.is_numbered and files[filled - 1].size == files[0].size:
        more = -(-(planned - frames) * record // files[0].size)
        following = numbers[filled - 1] + 1
        awaited = range(following, following + min(more, _MOST_NAMED))
        if absent := [number for number in awaited if number not in acquisition.parts]:
            return files[:filled], _lacking(acquisition, absent)
    return files[:filled], None


def _cut_short(file: SourceFile, record: int) -> str:
    return truncation(file, (file.size // record + 1) * record)


def _lacking(acquisition: Acquisition, numbers: Sequence[int]) -> str:
    """Name the missing files. One may be there all the same, with another recording's frames."""
    names = [acquisition.file_name(number) for number in numbers[:_MOST_NAMED]]
    problem = f"{acquisition.main_file} lacks {listed(names)}."
    if acquisition.main_file.with_name(names[0]).exists():
        return f"{problem} The {names[0]} that is there has other frames, by their numbers or their format."
    return problem


def _check_order(timing: Timing, files: list[SourceFile], record: int) -> None:
    """Refuse a frame without a header, a break in the frames' numbers, and a file of another recording.

    Within a file the numbers may start again, or be left blank throughout.
    """
    numbers = timing.numbers
    firsts = np.cumsum([0, *(file.size // record for file in files[:-1])])
    is_out_of_place = (numbers > 1) & ((numbers - np.roll(numbers, 1) - 1) % NUMBER_PERIOD != 0)
    is_out_of_place[0] = False
    for frame in np.flatnonzero((numbers < 0) | is_out_of_place)[:1].tolist():
        index = np.searchsorted(firsts, frame, "right") - 1
        path, own = files[index].path, frame - firsts[index]
        if numbers[frame] < 0:
            raise SourceError(f"{path} is damaged: its frame {own} has no header. {COPY_AGAIN}")
        raise SourceError(
            f"{path} is not one unbroken recording: its frame {own} has the number {numbers[frame]}, after "
            f"{numbers[frame - 1]}. {COPY_AGAIN} If it was recorded so, keep it."
        )
    for (earlier, later), first in zip(pairwise(files), firsts[1:].tolist(), strict=True):
        if (
            0 < first < numbers.size
            and timing.starts[first] < timing.starts[first - 1] - _LONGEST_STEP_BACK_NS
        ):
            raise SourceError(
                f"{later.path} was recorded before {earlier.path.name}, so an earlier acquisition of that "
                "name has left it. Move that acquisition's files to another folder."
            )

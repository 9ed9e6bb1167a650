"""Every byte of a file that is not a value of its frames. docs/reference/format.md has the layout.

Between frames lie headers or footers that differ in a few places, such as a number and a time. Only those
columns are kept for each frame, one after another, which deflates well. A recording in several files is taken
as the one file that they would make if they were joined.
"""

import io
import json
import math
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from qem_dask.format.source_files import LARGEST_FILE
from qem_dask.metadata.provenance import Attachment, Omission
from qem_dask.sources.binary.merlin_raw import RawMode, RawModeFrames
from qem_dask.sources.stored import Box, File, Stored, StridedArray
from qem_dask.storage.files import SourceFile
from qem_dask.util.fields import FormatError, Json, integer, serialise
from qem_dask.util.memory import MIB, Bytes, HostArray, split_range
from qem_dask.util.threads import in_parallel, usable_cores

_SLAB_ROWS = 4096
_WIDEST_GAP = 2**14  # no format has more between its frames
_BYTE = np.dtype(np.uint8)


class SplitArray(NamedTuple):
    """An array in several files, whose offsets count their bytes as one file's.

    No index of its first axis has values in two files.
    """

    joined: StridedArray
    files: Sequence[File]
    starts: Sequence[int]  # of each file, and then the end of the last

    @classmethod
    def of(cls, joined: StridedArray, files: Sequence[SourceFile]) -> "SplitArray":
        return cls(joined, files, list(accumulate((file.size for file in files), initial=0)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.joined.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.joined.dtype

    @property
    def chunks(self) -> None:
        return None

    def read(self, box: Box, into: HostArray) -> None:
        for array, inner, share in self._shares(box):
            array.read(inner, into[share])

    def write(self, box: Box, values: HostArray) -> None:
        for array, inner, share in self._shares(box):
            array.write(inner, values[share])

    def _shares(self, box: Box) -> Iterator[tuple[StridedArray, Box, slice]]:
        """Yield the array as each file sees it, with that file's part of a box and of the box's values."""
        offset, stride, first = self.joined.offset, self.joined.strides[0], box[0].start
        while first < box[0].stop:
            index = bisect_right(self.starts, offset + first * stride) - 1
            stop = min(box[0].stop, -((offset - self.starts[index + 1]) // stride))
            array = self.joined._replace(file=self.files[index], offset=offset - self.starts[index])
            yield array, (slice(first, stop), *box[1:]), slice(first - box[0].start, stop - box[0].start)
            first = stop


class Blanks(NamedTuple):
    """Frames of zeros that are in no file: so many `frames` follow each run of `every` recorded frames."""

    frames: int = 0
    every: int = 1

    def added_to(self, recorded: int) -> int:
        """Count the frames that so many recorded ones make with their blanks."""
        return recorded + recorded // self.every * self.frames

    def taken_from(self, frames: int) -> int:
        """Count the recorded frames among the first so many."""
        runs, rest = divmod(frames, self.every + self.frames)
        return runs * self.every + min(rest, self.every)


NO_BLANKS = Blanks()


class _Padded(NamedTuple):
    """An array of frames, with blank frames put in."""

    recorded: Stored
    blanks: Blanks

    @property
    def shape(self) -> tuple[int, ...]:
        return self.blanks.added_to(self.recorded.shape[0]), *self.recorded.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.recorded.dtype

    @property
    def chunks(self) -> None:
        return None

    def read(self, box: Box, into: HostArray) -> None:
        for inner, kept, blank in self._runs(box):
            if kept.start < kept.stop:
                self.recorded.read(inner, into[kept])
            into[blank] = 0

    def write(self, box: Box, values: HostArray) -> None:
        for inner, kept, _ in self._runs(box):
            if kept.start < kept.stop:
                self.recorded.write(inner, values[kept])

    def _runs(self, box: Box) -> Iterator[tuple[Box, slice, slice]]:
        """Yield each run's box of recorded frames, their place in `box`, and the place of its blanks."""
        start, stop, length = box[0].start, box[0].stop, self.blanks.added_to(self.blanks.every)
        for first in range(start - start % length, stop, length):
            low, high = max(first, start), min(first + length, stop)
            recorded = slice(self.blanks.taken_from(low), self.blanks.taken_from(high))
            end = low - start + recorded.stop - recorded.start
            yield (recorded, *box[1:]), slice(low - start, end), slice(end, high - start)


@dataclass(frozen=True, eq=False)
class Remainder(Attachment):
    """The attachment that holds a binary file's bytes besides the values of `array`."""

    array: StridedArray
    later_files: Sequence[SourceFile] = ()  # in which the bytes of `file` go on
    raw_mode: RawMode | None = None  # if `array` holds the words of Merlin's raw mode
    blanks: Blanks = NO_BLANKS

    @cached_property
    def _split(self) -> SplitArray:
        return SplitArray.of(self.array, [self.file, *self.later_files])

    @property
    def frames(self) -> Stored:
        """The values of the frames."""
        return _frames_in(self._split, self.raw_mode, self.blanks)

    def content(self) -> bytes | None:
        return self._content

    def omissions_in(self, content: bytes | None, fields: Json) -> list[Omission] | None:
        if content is None:
            what = f"the bytes of {self.file.path.name} besides its frames, which the header does not hold"
            return [Omission(what, [file.path for file in self._split.files])]
        return super().omissions_in(content, fields)

    @cached_property
    def _content(self) -> bytes | None:
        array = self.array
        before, gaps, after = _byte_ranges(self._split)
        room = LARGEST_FILE - MIB - before.shape[0] - after.shape[0]
        if room < 0:
            return None
        about: Json = {
            "bytes": self._split.starts[-1],
            "offset": array.offset,
            "shape": array.shape,
            "strides": array.strides,
            "dtype": array.dtype.str,
        }
        if self.later_files:
            about["files"] = [file.size for file in (self.file, *self.later_files)]
        if self.raw_mode:
            about["raw_mode"] = self.raw_mode._asdict()
        if self.blanks.frames:
            about["blank_frames"] = self.blanks.frames
            if self.blanks.every != array.shape[0]:
                about["blanks_after"] = self.blanks.every
        parts = [
            serialise(about) + b"\n",
            *(_rows(each, range(each.shape[0])).tobytes() for each in (before, after)),
        ]
        for some in split_range(range(gaps.shape[0]), _SLAB_ROWS * usable_cores()):
            slabs = in_parallel([partial(_packed, gaps, slab) for slab in split_range(some, _SLAB_ROWS)])
            parts += slabs
            room -= sum(map(len, slabs))
            if room < 0:
                return None
        return b"".join(parts)


def write_remainder(content: bytes, file: File, values: int, later_files: Sequence[File]) -> Stored:
    """Write a remainder into an empty file, and return the array of frames that is still to be written.

    The array must have so many `values`. A recording in several files goes on in `later_files`.
    """
    stream = io.BytesIO(content)

    def taken(size: int) -> Bytes:
        return np.frombuffer(stream.read(size), np.uint8).reshape(size)

    try:
        about = json.loads(stream.readline())
        shape, strides = (
            tuple(integer(each, key, -(2**62)) for each in about[key]) for key in ("shape", "strides")
        )
        array = StridedArray(
            file, integer(about["offset"], "offset"), shape, strides, np.dtype(about["dtype"])
        )
        size = integer(about["bytes"], "bytes", array.extent.stop)
        sizes = [integer(each, "files") for each in about.get("files", [size])]
        split = SplitArray(array, [file, *later_files], list(accumulate(sizes, initial=0)))
        raw_mode = RawMode(**about["raw_mode"]) if "raw_mode" in about else None
        blanks = Blanks(
            integer(about.get("blank_frames", 0), "blank_frames"),
            integer(about.get("blanks_after", shape[0]), "blanks_after", 1),
        )
        frames = _frames_in(split, raw_mode, blanks)
        before, gaps, after = _byte_ranges(split)
        fits = before.shape[0] + after.shape[0] <= len(content) and gaps.shape[1] <= _WIDEST_GAP
        if not fits or sum(sizes) != size or math.prod(frames.shape) != values or min(shape) < 1:
            raise ValueError
        for each, own_size in zip(split.files, sizes, strict=True):
            with each.opened() as descriptor:
                os.ftruncate(descriptor, own_size)
        for byte_range in (before, after):
            length = byte_range.shape[0]
            byte_range.write((slice(0, length), slice(0, 1)), taken(length)[:, None])
        width = gaps.shape[1]
        for slab in split_range(range(gaps.shape[0]), _SLAB_ROWS):
            rows = np.tile(taken(width), (len(slab), 1))
            varies = taken(width).astype(bool)
            rows[:, varies] = taken(len(slab) * int(varies.sum())).reshape(-1, len(slab)).T
            gaps.write((slice(slab.start, slab.stop), slice(0, width)), rows)
    except (ValueError, TypeError, LookupError, RecursionError):
        raise FormatError("its record of the source's other bytes is malformed") from None
    return frames


def _frames_in(split: SplitArray, raw_mode: RawMode | None, blanks: Blanks) -> Stored:
    array = split if len(split.files) > 1 else split.joined
    frames: Stored = RawModeFrames(array, raw_mode, split.files[0].path) if raw_mode else array
    return _Padded(frames, blanks) if blanks.frames else frames


def _byte_ranges(split: SplitArray) -> list[SplitArray]:
    """Return what lies before the values, between their frames, and after them.

    Each gap between frames is a row of bytes. The rest has a row for each byte, since it may span files.
    """
    array, size = split.joined, split.starts[-1]
    start, stop = array.extent.start, array.extent.stop
    frame = math.prod(array.shape[1:]) * array.dtype.itemsize
    gap = array.strides[0] - frame if stop - start > array.shape[0] * frame else 0
    between = (array.shape[0] - 1 if gap else 0, gap)
    byte_ranges = (
        StridedArray(array.file, 0, (start, 1), (1, 1), _BYTE),
        StridedArray(array.file, start + frame, between, (array.strides[0], 1), _BYTE),
        StridedArray(array.file, stop, (size - stop, 1), (1, 1), _BYTE),
    )
    return [split._replace(joined=each) for each in byte_ranges]


def _rows(byte_range: SplitArray, rows: range) -> Bytes:
    values = np.empty((len(rows), byte_range.shape[1]), np.uint8)
    if values.size:
        byte_range.read((slice(rows.start, rows.stop), slice(0, byte_range.shape[1])), values)
    return values


def _packed(gaps: SplitArray, slab: range) -> bytes:
    """Pack the gaps of one slab: the first gap, a flag for each byte that varies, and those bytes."""
    rows = _rows(gaps, slab)
    varies = (rows != rows[0]).any(axis=0)
    return b"".join(part.tobytes() for part in (rows[0], varies, rows[:, varies].T))

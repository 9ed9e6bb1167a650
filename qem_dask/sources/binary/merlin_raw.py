"""Merlin's raw mode, in which frames are saved as the chips send them.

A frame is rows of big-endian 64-bit words, and the first pixel of each word is in its lowest bits. A pixel
takes 1 bit, 8 bits at a depth of 6, and 16 bits at a depth of 12. A 24-bit frame is two 12-bit frames, the
high half first. Each row of a quad has a row of all four chips, two of which are mounted upside down.

The words are read like any other frames: into little-endian order, and with the last row first.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.errors import SourceError
from qem_dask.sources.stored import Box, Stored, shape_of
from qem_dask.util.memory import MIB, HostArray, split_range

_STORED_BITS = {1: 1, 6: 8, 12: 16, 24: 16}  # of a value, by the counter's depth
_WORD_BITS, _HALF_BITS = 64, 12
_BATCH_BYTES = 2 * MIB  # it stays in the processor's cache between the steps


class RawMode(NamedTuple):
    """A counter depth, and a number of chips."""

    depth: int
    chips: int

    def words_of(self, rows: int, columns: int) -> tuple[int, int] | None:
        """Turn the size in a frame's header into rows and words. Returns None for an unknown layout."""
        is_quad = self.chips == 4 and self.depth != 24 and columns == 4 * rows
        if self.depth not in _STORED_BITS or not (is_quad or self.chips == 1):
            return None
        halves = 2 if self.depth == 24 else 1  # the header counts both in its columns
        bits = columns * _STORED_BITS[self.depth]
        if bits % (halves * self.chips * _WORD_BITS):
            return None
        return rows * halves, bits // halves // _WORD_BITS


class RawModeFrames(NamedTuple):
    """The frames that an array of frames x rows x words holds."""

    words: Stored
    mode: RawMode
    path: Path  # for messages

    @property
    def shape(self) -> tuple[int, ...]:
        frames, rows, words = self.words.shape
        columns = words * _WORD_BITS // _STORED_BITS[self.mode.depth]
        if self.mode.chips == 4:
            return frames, 2 * rows, columns // 2
        return frames, rows // 2 if self.mode.depth == 24 else rows, columns

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(2**self.mode.depth - 1)

    @property
    def chunks(self) -> None:
        return None

    def read(self, box: Box, into: HostArray) -> None:
        if shape_of(box)[1:] != self.shape[1:] or not into.flags.c_contiguous:
            into[...] = self._whole_frames(box[0])[:, box[1], box[2]]
        elif self.mode in ((6, 1), (12, 1)):  # the words are the pixels already
            self.words.read(self._words_box(box[0]), into.view(np.uint64))
        else:
            length = min(max(_BATCH_BYTES // into[0].nbytes, 1), len(into))
            buffer = np.empty((length, *self.words.shape[1:]), np.uint64)
            for part in split_range(range(len(into)), length):
                words, first = buffer[: len(part)], box[0].start + part.start
                self.words.read(self._words_box(slice(first, first + len(part))), words)
                self._unpack(words, into[part.start : part.stop])

    def write(self, box: Box, values: HostArray) -> None:
        frames = values
        if shape_of(box)[1:] != self.shape[1:]:
            frames = self._whole_frames(box[0])
            frames[:, box[1], box[2]] = values
        self.words.write(self._words_box(box[0]), self._packed(frames))

    def _words_box(self, frames: slice) -> Box:
        return frames, *(slice(0, size) for size in self.words.shape[1:])

    def _whole_frames(self, frames: slice) -> HostArray:
        box = (frames, *(slice(0, size) for size in self.shape[1:]))
        values = np.empty(shape_of(box), self.dtype)
        self.read(box, values)
        return values

    def _unpack(self, words: HostArray, frames: HostArray) -> None:
        if self.mode.depth == 24:
            halves = words.view(np.uint16)
            if halves.max() >> _HALF_BITS:  # the frame could not be restored from the sum
                raise SourceError(
                    f"{self.path} has values of over 12 bits in the halves of its 24-bit raw mode frames, "
                    "so qem_dask does not know their layout. Keep the file."
                )
            low, high = np.split(halves, 2, axis=1)
            np.left_shift(high, _HALF_BITS, out=frames, dtype=np.uint32)
            frames |= low
            return
        is_bits = self.mode.depth == 1
        pixels = np.unpackbits(words.view(np.uint8), 2, bitorder="little") if is_bits else words
        for stored, place in self._regions(pixels.view(self.dtype), frames):
            place[...] = stored

    def _packed(self, frames: HostArray) -> HostArray:
        if self.mode.depth == 24:
            low, high = frames & (2**_HALF_BITS - 1), frames >> _HALF_BITS
            return np.concatenate([low, high], axis=1).astype(np.uint16, order="C").view(np.uint64)
        pixels = np.empty(frames.shape, self.dtype).reshape(len(frames), self.words.shape[1], -1)
        for stored, place in self._regions(pixels, frames):
            stored[...] = place
        return (np.packbits(pixels, 2, bitorder="little") if self.mode.depth == 1 else pixels).view(np.uint64)

    def _regions(self, pixels: HostArray, frames: HostArray) -> list[tuple[HostArray, HostArray]]:
        """Pair each region of the stored pixels with its place in the frames."""
        if self.mode.chips == 1:
            return [(pixels, frames)]
        side = pixels.shape[1]
        return [
            (pixels[:, ::-1, 2 * side - 1 :: -1], frames[:, :side]),
            (pixels[:, :, 3 * side :], frames[:, side:, :side]),
            (pixels[:, :, 2 * side : 3 * side], frames[:, side:, side:]),
        ]

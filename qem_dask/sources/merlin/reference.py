"""A second reader of Merlin's files, for verifying. It shares only the list of files with the first.

RosettaSciIO reads ordinary frames. For raw mode, this module works out where each pixel's bits lie.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from qem_dask.errors import SourceError
from qem_dask.sources.binary.layout import rosetta_plugin
from qem_dask.storage.files import reading
from qem_dask.util.memory import HostArray
from qem_dask.util.text import reason


@dataclass(eq=False)
class ReferenceArray:
    """Some files as one array of frames, without so many strays `before` and `after` the scan."""

    paths: Sequence[Path]
    before: int
    after: int
    blank: int  # so many frames of zeros follow each run of `every` frames
    every: int

    @contextmanager
    def opened(self) -> Iterator["_Frames"]:
        """Open the array. The files are measured only the first time."""
        with reading(self.paths[0].parent):
            yield self._frames

    @cached_property
    def _frames(self) -> "_Frames":
        return _Frames(self.paths, self.before, self.after, self.blank, self.every)


class _Frames:
    """The frames of some .mib files, with the top row first. Only slices are indices."""

    def __init__(self, paths: Sequence[Path], before: int, after: int, blank: int, every: int) -> None:
        first = _open(paths[0])
        self._files = [(path, path.stat().st_size // first.strides[0]) for path in paths]
        self._before, self._blank, self._every = before, blank, every
        recorded = sum(frames for _, frames in self._files) - before - after
        self.shape = (recorded + recorded // every * blank, *first.shape[1:])
        self.dtype = first.dtype

    def __getitem__(self, box: tuple[slice, ...]) -> HostArray:
        wanted = range(self.shape[0])[box[0]]
        runs, places = np.divmod(np.arange(wanted.start, wanted.stop), self._every + self._blank)
        is_recorded = places < self._every
        numbers = (self._before + runs * self._every + places)[is_recorded]
        values = np.zeros((len(wanted), *self.shape[1:]), self.dtype)
        if numbers.size:
            values[is_recorded] = self._recorded(int(numbers[0]), int(numbers[-1]) + 1)
        return values[:, ::-1][:, box[1], box[2]]

    def _recorded(self, start: int, stop: int) -> HostArray:
        parts, first = [], 0
        for path, frames in self._files:
            if start < first + frames and first < stop and frames:
                parts.append(_open(path)[max(start - first, 0) : stop - first])
            first += frames
        return np.concatenate(parts)


def _open(path: Path) -> "HostArray | _RawFile":
    """Open one file's frames, with the bottom row first."""
    with path.open("rb") as file:
        if file.read(64).split(b",")[6] == b"R64":
            return _RawFile(path)
    library = rosetta_plugin("quantumdetector", path)
    try:
        return np.asarray(library.load_mib_data(str(path), mmap_mode="r"))
    except Exception as error:  # another library's parser may raise anything
        raise SourceError(
            f"RosettaSciIO cannot read {path} ({reason(error)}), so no copy can be verified. Keep the file."
        ) from None


class _RawFile:
    """One file in raw mode, which looks enough like an array for `_Frames`."""

    def __init__(self, path: Path) -> None:
        content = np.memmap(path, np.uint8, "r")
        header = int(content[:32].tobytes().split(b",")[2])
        fields = content[:header].tobytes().partition(b"\0")[0].strip(b" ,").split(b",")
        self._chips, width, height, self._depth = map(int, [*fields[3:6], fields[-1]])
        self._bits = {1: 1, 6: 8, 12: 16, 24: 16}[self._depth]  # that one stored value takes
        record = header + width * height * self._bits // 8
        self._bodies = content[: content.size // record * record].reshape(-1, record)[:, header:]
        if self._chips == 4:
            height, width = 2 * height, width // 2
        elif self._depth == 24:
            width //= 2
        self.shape, self.strides = (len(self._bodies), height, width), (record,)
        self.dtype = np.dtype({12: np.uint16, 24: np.uint32}.get(self._depth, np.uint8))

    def __getitem__(self, frames: slice) -> HostArray:
        _, height, width = self.shape
        row, column = np.indices((height, width))
        if self._chips == 4:
            # A stored row has a row of each chip, the fourth first. The third and fourth are upside down.
            side = width // 2
            is_turned = row >= side
            chip = 2 * is_turned + column // side
            row = np.where(is_turned, height - 1 - row, row)
            column = np.where(is_turned, side - 1 - column % side, column % side)
            return self._values(frames, (4 * row + 3 - chip) * side + column)
        values = self._values(frames, row * width + column)
        if self._depth == 24:
            values = 4096 * values + self._values(frames, (height + row) * width + column)
        return values

    def _values(self, frames: slice, places: HostArray) -> HostArray:
        """Read the stored values with these numbers from each frame."""
        first_bits = places * self._bits
        first_bits += 64 - self._bits - 2 * (first_bits % 64)  # the values of each 64 bits are reversed
        bodies = np.asarray(self._bodies[frames])
        values = bodies[:, first_bits // 8].astype(self.dtype)
        if self._bits == 1:
            return np.asarray(values >> (7 - first_bits % 8) & 1, self.dtype)
        return 256 * values + bodies[:, first_bits // 8 + 1] if self._bits == 16 else values

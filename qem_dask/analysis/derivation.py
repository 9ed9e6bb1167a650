"""Deriving frames: filling flagged pixels, taking out descan, cropping and flipping, then binning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from qem_dask.analysis.filling import Filler, check_fill
from qem_dask.codecs.base import Shape
from qem_dask.codecs.kernels import sum_squares
from qem_dask.errors import UsageError
from qem_dask.format.calibration import AXES
from qem_dask.sources.source import Source
from qem_dask.util.memory import HostArray, Indices, Mask, as_indices, as_slice
from qem_dask.util.text import shape_text

CropLike = str | slice | tuple[Any, ...] | list[Any]
_Binning = Callable[[Any, int, np.dtype[Any]], Any]
_CROP_ADVICE = "Give up to four ranges, as 0:64,:,32:160,32:160 or np.s_[:64, :, 32:160, 32:160]."


class Descan(NamedTuple):
    """Where the beam is at each scan position. Each field is (row, column), in detector pixels."""

    start: Sequence[float]  # at position (0, 0)
    per_row: Sequence[float]
    per_column: Sequence[float]

    def at(self, rows: HostArray, columns: HostArray) -> HostArray:
        """Return the detector rows and the detector columns, stacked."""
        return np.stack(
            [start + down * rows + across * columns for start, down, across in zip(*self, strict=True)]
        )

    def over(self, shape: tuple[int, ...]) -> HostArray:
        """Return `at` for every position of a scan."""
        return self.at(np.arange(shape[0])[:, None], np.arange(shape[1]))

    def shifts_at(self, rows: HostArray, columns: HostArray) -> Indices:
        return np.rint(self.at(rows, columns)).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Derivation:
    """The steps of one call of `derive`, with the facts about the original that they need."""

    name: str  # this and the next three are the original's
    original_shape: Shape
    original_dtype: np.dtype[Any]
    original_valid: Mask
    crop: tuple[range, ...]
    bin: int
    fill: str | None  # None if no flagged pixel is inside the crop
    descan: Descan | None  # what is taken out. It needs whole frames, so it comes with no crop

    @classmethod
    def of(
        cls, source: Source, crop: CropLike | None, bin: int, fill: str | None, descan: Descan | None = None
    ) -> "Derivation":
        """Check a user's arguments against the source."""
        ranges = _parse_crop(crop, source)
        _check_bin(bin, ranges, source.name)
        check_fill(fill, source.valid, source.name)
        fill = None if source.valid[np.ix_(*ranges[2:])].all() else fill
        return cls(source.name, source.shape, source.dtype, source.valid, ranges, int(bin), fill, descan)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the filler out of a pickle. It can take megabytes, and every task is sent a derivation."""
        return {name: value for name, value in vars(self).items() if name != "filler"}

    @property
    def is_cropped(self) -> bool:
        return tuple(map(len, self.crop)) != self.original_shape

    @property
    def flips(self) -> list[bool]:
        """Whether each axis is reversed."""
        return [each.step < 0 for each in self.crop]

    @property
    def changes_anything(self) -> bool:
        return self.is_cropped or any(self.flips) or self.bin > 1 or bool(self.fill or self.descan)

    @property
    def crop_text(self) -> str:
        return _crop_text(self.crop)

    @property
    def shape(self) -> Shape:
        rows, columns, height, width = map(len, self.crop)
        return rows, columns, height // self.bin, width // self.bin

    @property
    def strides(self) -> list[int]:
        """How many steps of the original make one step, along each axis."""
        return [abs(each.step) * (self.bin if axis > 1 else 1) for axis, each in enumerate(self.crop)]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The derived scan's type: the smallest that holds any sum, if there is one."""
        own = self.original_dtype
        if self.bin == 1:
            return own
        if own.kind not in "ui":
            return np.dtype(np.float64)
        bits = 8 * own.itemsize + (self.bin**2 - 1).bit_length()
        return np.dtype(f"{own.kind}{next((size for size in (2, 4) if 8 * size >= bits), 8)}")

    @property
    def valid(self) -> Mask:
        return self.mask_after(self.original_valid | (self.fill is not None))

    def mask_after(self, good: Mask) -> Mask:
        """Crop and bin a mask of the original's pixels. A bin is good if all of its pixels are."""
        kept = good[np.ix_(*self.crop[2:])]
        return np.asarray(kept.reshape(self.shape[2], self.bin, -1, self.bin).all(axis=(1, 3)))

    @cached_property
    def filler(self) -> Filler:
        """The filler of the cropped detector. Its `needed` pixels are those to decode of the original."""
        if self.crop[2:] == tuple(map(range, self.original_shape[2:])):
            return Filler(self.original_valid, self.fill, None)
        rows, columns = (np.arange(each.start, each.stop, each.step) for each in self.crop[2:])
        return Filler(
            self.original_valid, self.fill, np.add.outer(rows * self.original_shape[3], columns).ravel()
        )

    def original_positions(self, positions: Any) -> Any:
        """Return the original's numbers for one frame number, or for an array of them."""
        rows, columns = self.crop[:2]
        row, column = divmod(positions, len(columns))
        return (rows.start + row * rows.step) * self.original_shape[1] + columns.start + column * columns.step

    @property
    def suits_a_gpu(self) -> bool:
        """Whether CuPy has the original's type, and no sum can overflow."""
        own = self.original_dtype
        if own.kind in "ui":
            return own.itemsize < 8 or self.bin == 1
        return own in (np.float16, np.float32, np.float64)

    @property
    def computes_floats(self) -> bool:
        """Whether floats are added, so that devices could differ in the bits of a NaN or a tiny value."""
        return self.original_dtype.kind not in "ui" and (self.bin > 1 or self.fill == "median")

    def applied_to(self, frames: Any, positions: Indices | range, binned: _Binning = sum_squares) -> Any:
        """Derive the frames of some original positions. They hold the needed pixels, and are overwritten.

        The frames are NumPy's, or CuPy's with their backend's `binned`.
        """
        kept = self.filler(frames).reshape(len(frames), *map(len, self.crop[2:]))
        if self.descan:
            kept = _shifted(
                kept, self.descan.shifts_at(*np.divmod(as_indices(positions), self.original_shape[1]))
            )
        if self.bin == 1:
            return kept.reshape(len(kept), -1)
        if kept.dtype.kind in "ui" and kept.itemsize == 8:
            return self._binned_with_care(kept)
        return binned(kept, self.bin, self.dtype)

    def _binned_with_care(self, frames: HostArray) -> HostArray:
        """Bin counts of 64 bits, or raise `UsageError` if a sum exceeds those."""
        limits, growth = np.iinfo(self.dtype), self.bin**2
        if limits.min <= int(frames.min()) * growth and int(frames.max()) * growth <= limits.max:
            return sum_squares(frames, self.bin, self.dtype)
        sums = sum_squares(frames.astype(object), self.bin, np.dtype(object))
        if sums.min() < limits.min or sums.max() > limits.max:
            raise UsageError(f"Binned by {self.bin}, counts of {self.name} exceed {self.dtype}. Bin by less.")
        return sums.astype(self.dtype)


def _shifted(frames: Any, shifts: Indices) -> Any:
    """Move each frame back by its (row, column) shift. Zeros come in from beyond the detector."""

    def overlap(shift: int, size: int) -> slice:
        return slice(max(shift, 0), max(size + shift, 0))

    moved = np.zeros_like(frames)
    height, width = frames.shape[1:]
    for down, across in set(zip(*shifts.tolist(), strict=True)):
        rows = as_slice(np.flatnonzero((shifts[0] == down) & (shifts[1] == across)))
        kept = frames[rows, overlap(down, height), overlap(across, width)]
        moved[rows, overlap(-down, height), overlap(-across, width)] = kept
    return moved


def _parse_crop(given: CropLike | None, source: Source) -> tuple[range, ...]:
    """Turn a user's crop into a range for each of the four axes."""
    try:
        slices = _slices(() if given is None else given)
        ranges = tuple(range(size)[each] for size, each in zip(source.shape, slices, strict=True))
    except (TypeError, ValueError):
        raise UsageError(f"{given!r} is not a crop. {_CROP_ADVICE}") from None
    for axis, size, kept in zip(AXES, source.shape, ranges, strict=True):
        if not kept:
            raise UsageError(
                f"The crop keeps none of the {size:,} {axis.replace('_', ' ')}s of {source.name}. "
                f"{_CROP_ADVICE}"
            )
    return tuple(map(_tight, ranges))


def _tight(kept: range) -> range:
    """Return the same numbers, in a range that stops right after the last. One number alone is no flip."""
    step = kept.step if len(kept) > 1 else abs(kept.step)
    return range(kept.start, kept[-1] + (1 if step > 0 else -1), step)


def _slices(given: CropLike) -> list[slice]:
    """Turn a crop into four slices, or raise `TypeError` or `ValueError`."""
    if isinstance(given, str):
        items = [_read_item(word.strip()) for word in given.strip(" []()").split(",")]
    else:
        items = list(given) if isinstance(given, tuple | list) else [given]
    at = next((index for index, item in enumerate(items) if item is Ellipsis), len(items))
    before, after = items[:at], items[at + 1 :]
    items = [*before, *[slice(None)] * (4 - len(before) - len(after)), *after]
    if not all(isinstance(item, slice) for item in items):
        raise TypeError
    return items


def _read_item(word: str) -> Any:
    """Parse one axis of a crop that is given as text."""
    if word == "...":
        return ...
    if ":" not in word:
        return word
    return slice(*(int(number) if number.strip() else None for number in word.split(":")))


def _crop_text(ranges: tuple[range, ...]) -> str:
    """Write ranges as the text that --crop takes."""

    def text(kept: range) -> str:
        ends = f"{kept.start}:{kept.stop if kept.stop >= 0 else ''}"  # -1 would count from the end
        return ends if kept.step == 1 else f"{ends}:{kept.step}"

    return ",".join(map(text, ranges))


def _check_bin(side: int, ranges: tuple[range, ...], name: str) -> None:
    """Raise `UsageError` unless `side` divides the cropped detector."""
    detector = [len(each) for each in ranges[2:]]
    if not isinstance(side, Integral) or not 1 <= side <= min(detector):
        raise UsageError(f"Cannot bin {name} by {side!r}. Give a whole number from 1 to {min(detector)}.")
    if any(size % side for size in detector):
        fitting = (*ranges[:2], *(each[: len(each) // side * side] for each in ranges[2:]))
        raise UsageError(
            f"Cannot bin {name} by {side}: it does not divide {shape_text(detector)} pixels. "
            f"Add the crop {_crop_text(fitting)}."
        )

"""What `derive` does to frames: it fills flagged pixels, then crops, then bins."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from qem_dask.codecs.base import Shape
from qem_dask.errors import UsageError
from qem_dask.format.calibration import AXES
from qem_dask.sources.source import Source
from qem_dask.support.memory import HostArray, Indices, Mask
from qem_dask.support.text import shape_text

CropLike = str | slice | tuple[Any, ...] | list[Any]
FILL_METHODS = ("median", "zero")
_FILLED_TYPES = ("uint8", "uint16", "uint32")
_CROP_ADVICE = "Give up to four rising ranges, as 0:64,:,32:160,32:160 or np.s_[:64, :, 32:160, 32:160]."


@dataclass(frozen=True, eq=False)
class Derivation:
    name: str  # this and the next three are the original's
    original_shape: Shape
    original_dtype: np.dtype[Any]
    original_valid: Mask
    crop: tuple[range, ...]
    bin: int
    fill: str | None  # None if no flagged pixel is inside the crop

    @classmethod
    def of(cls, source: Source, crop: CropLike | None, bin: int, fill: str | None) -> "Derivation":
        """From a user's words."""
        ranges = _parse_crop(crop, source)
        _check_bin(bin, ranges, source.name)
        if fill is not None:
            _check_fill(fill, source)
        fill = None if source.valid[np.ix_(*ranges[2:])].all() else fill
        return cls(source.name, source.shape, source.dtype, source.valid, ranges, int(bin), fill)

    def __getstate__(self) -> dict[str, Any]:
        """Every task is sent one, and these would be megabytes for a large detector."""
        return {name: value for name, value in vars(self).items() if name != "needed_pixels"}

    @property
    def is_cropped(self) -> bool:
        return tuple(map(len, self.crop)) != self.original_shape

    @property
    def changes_anything(self) -> bool:
        return self.is_cropped or self.bin > 1 or self.fill is not None

    @property
    def crop_text(self) -> str:
        return _crop_text(self.crop)

    @property
    def shape(self) -> Shape:
        rows, columns, height, width = map(len, self.crop)
        return rows, columns, height // self.bin, width // self.bin

    @property
    def strides(self) -> list[int]:
        """Along each axis, how many steps of the original make one."""
        return [each.step * (self.bin if axis > 1 else 1) for axis, each in enumerate(self.crop)]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The smallest that holds any sum, if there is one."""
        own = self.original_dtype
        if self.bin == 1 or own.kind not in "ui":
            return own if self.bin == 1 else np.dtype(np.float64)
        bits = 8 * own.itemsize + (self.bin**2 - 1).bit_length()
        return np.dtype(f"{own.kind}{next((size for size in (2, 4) if 8 * size >= bits), 8)}")

    @property
    def valid(self) -> Mask:
        """A bin is flagged if any of its pixels is."""
        kept = self.original_valid[np.ix_(*self.crop[2:])] | (self.fill is not None)
        return np.asarray(kept.reshape(self.shape[2], self.bin, -1, self.bin).all(axis=(1, 3)))

    @property
    def filled_pixels(self) -> Indices:
        kept = self._kept_pixels
        return kept[~self.original_valid.ravel()[kept]] if self.fill else kept[:0]

    @cached_property
    def donors(self) -> list[Indices]:
        pixels = self.filled_pixels.tolist() if self.fill == "median" else []
        return [donors_of(self.original_valid, pixel) for pixel in pixels]

    @cached_property
    def needed_pixels(self) -> Indices:
        """Of the original: those that are kept, then the donors beyond the crop."""
        kept = self._kept_pixels
        return np.concatenate([kept, np.setdiff1d(np.concatenate([kept[:0], *self.donors]), kept)])

    def original_positions(self, positions: Any) -> Any:
        """Of one frame number, or an array of them."""
        (rows, columns), (row, column) = self.crop[:2], divmod(positions, len(self.crop[1]))
        return (rows.start + row * rows.step) * self.original_shape[1] + columns.start + column * columns.step

    def applied_to(self, frames: HostArray) -> HostArray:
        """`frames` hold the `needed_pixels`, and are filled in place."""
        for places, donors in self._fills:
            frames[:, places] = 0 if donors is None else _median(frames[:, donors])
        height, width = map(len, self.crop[2:])
        kept = frames[:, : height * width]
        return kept if self.bin == 1 else self._binned(kept.reshape(-1, height, width))

    @property
    def _kept_pixels(self) -> Indices:
        rows, columns = (np.arange(each.start, each.stop, each.step) for each in self.crop[2:])
        return np.add.outer(rows * self.original_shape[3], columns).ravel()

    @cached_property
    def _fills(self) -> list[tuple[Indices, Indices | None]]:
        """Places among the needed pixels, and those of their donors. Equally many donors sort together."""
        place = np.empty(self.original_valid.size, np.int64)
        place[self.needed_pixels] = np.arange(self.needed_pixels.size)
        if self.fill != "median":
            return [(place[self.filled_pixels], None)] if self.fill else []
        groups = defaultdict(list)
        for pixel, donors in zip(self.filled_pixels, self.donors, strict=True):
            groups[donors.size].append(place[np.append(pixel, donors)])
        return [(table[:, 0], table[:, 1:]) for table in map(np.array, groups.values())]

    def _binned(self, frames: HostArray) -> HostArray:
        if frames.dtype.kind not in "ui" or frames.itemsize < 8:
            return _sums(frames, self.bin, self.dtype)
        limits, growth = np.iinfo(self.dtype), self.bin**2
        if limits.min <= int(frames.min()) * growth and int(frames.max()) * growth <= limits.max:
            return _sums(frames, self.bin, self.dtype)
        sums = _sums(frames.astype(object), self.bin, np.dtype(object))
        if sums.min() < limits.min or sums.max() > limits.max:
            raise UsageError(f"Binned by {self.bin}, counts of {self.name} exceed {self.dtype}. Bin by less.")
        return sums.astype(self.dtype)


def _sums(frames: HostArray, side: int, dtype: np.dtype[Any]) -> HostArray:
    """Adding whole rows, then columns, is many times faster than NumPy's sum over two short axes."""
    with np.errstate(invalid="ignore", over="ignore"):  # flagged floats may hold anything
        rows = frames[:, ::side].astype(dtype)
        for offset in range(1, side):
            rows += frames[:, offset::side]
        sums: HostArray = rows[:, :, ::side] + rows[:, :, 1::side]
        for offset in range(2, side):
            sums += rows[:, :, offset::side]
    return sums.reshape(len(frames), -1)


def _median(values: HostArray) -> HostArray:
    """Along the last axis. Halves go to the even number."""
    values, count = np.sort(values), values.shape[-1]
    twice = values[..., (count - 1) // 2].astype(np.int64) + values[..., count // 2]
    return np.asarray((twice + (twice >> 1 & 1)) >> 1)


def donors_of(valid: Mask, pixel: int) -> Indices:
    """The unflagged pixels of the smallest square around it that has any."""
    center = divmod(pixel, valid.shape[1])
    for reach in itertools.count(1):
        top, left = (max(at - reach, 0) for at in center)
        rows, columns = np.nonzero(valid[top : center[0] + reach + 1, left : center[1] + reach + 1])
        if rows.size:
            break
    return np.asarray((rows + top) * valid.shape[1] + columns + left)


def _parse_crop(given: CropLike | None, source: Source) -> tuple[range, ...]:
    try:
        slices = _slices(() if given is None else given)
        ranges = tuple(range(size)[each] for size, each in zip(source.shape, slices, strict=True))
        if any(each.step < 0 for each in ranges):
            raise ValueError
    except (TypeError, ValueError):
        raise UsageError(f"{given!r} is not a crop. {_CROP_ADVICE}") from None
    for axis, size, kept in zip(AXES, source.shape, ranges, strict=True):
        if not kept:
            raise UsageError(
                f"The crop keeps none of the {size:,} {axis.replace('_', ' ')}s of {source.name}. "
                f"{_CROP_ADVICE}"
            )
    return tuple(range(each.start, each[-1] + 1, each.step) for each in ranges)


def _slices(given: CropLike) -> list[slice]:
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
    if word == "..." or ":" not in word:
        return ... if word == "..." else word
    return slice(*(int(number) if number.strip() else None for number in word.split(":")))


def _crop_text(ranges: tuple[range, ...]) -> str:
    return ",".join(f"{each.start}:{each.stop}" + f":{each.step}" * (each.step > 1) for each in ranges)


def _check_bin(side: int, ranges: tuple[range, ...], name: str) -> None:
    detector = [len(each) for each in ranges[2:]]
    if not isinstance(side, Integral) or not 1 <= side <= min(detector):
        raise UsageError(f"Cannot bin {name} by {side!r}. Give a whole number from 1 to {min(detector)}.")
    if any(size % side for size in detector):
        fitting = (*ranges[:2], *(each[: len(each) // side * side] for each in ranges[2:]))
        raise UsageError(
            f"Cannot bin {name} by {side}: it does not divide {shape_text(detector)} pixels. "
            f"Add the crop {_crop_text(fitting)}."
        )


def _check_fill(method: str, source: Source) -> None:
    if method not in FILL_METHODS:
        raise UsageError(f"There is no fill {method!r}. Choose {' or '.join(FILL_METHODS)}.")
    if source.dtype.name not in _FILLED_TYPES:
        raise UsageError(
            f"Cannot fill pixels of {source.name}: it holds {source.dtype}, and the format defines that for "
            f"{', '.join(_FILLED_TYPES)} only. Leave out fill; products ignore flagged pixels anyway."
        )
    if method == "median" and not source.valid.any():
        raise UsageError(f"Every pixel of {source.name} is flagged, so there is no median. Check the mask.")

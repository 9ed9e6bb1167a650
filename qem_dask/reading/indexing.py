"""NumPy's indexing, as the frames and pixels to read and a way to arrange them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qem_dask.backends.base import Array
from qem_dask.format.encoding import Shape
from qem_dask.sources.stored import Indices

_WHOLE_AXIS = slice(None)


class Request(NamedTuple):
    positions: Indices
    pixels: Indices | None  # None for whole frames
    arrange: Callable[[Array], Array]  # from positions x pixels


def parse_key(key: object, shape: Shape) -> Request:
    items = [_normalised(item) for item in (key if isinstance(key, tuple) else (key,))]
    halves = _halves(items)
    if halves is None:
        return _entangled(tuple(items), shape)
    scan_key, detector_key = halves
    positions = _numbered(shape[:2], scan_key)
    if all(isinstance(item, slice) and item == _WHOLE_AXIS for item in detector_key):
        return Request(positions.ravel(), None, lambda frames: frames.reshape(positions.shape + shape[2:]))
    pixels = _numbered(shape[2:], detector_key)
    return Request(
        positions.ravel(), pixels.ravel(), lambda frames: frames.reshape(positions.shape + pixels.shape)[()]
    )


def parse_positions(given: Any, shape: Shape) -> Indices:
    """(row, column) pairs, along the last axis, as frame numbers."""
    pairs = _normalised(given)
    if isinstance(pairs, np.ndarray) and pairs.shape == (0,):
        return np.empty(0, np.int64)
    if not isinstance(pairs, np.ndarray) or pairs.shape[-1:] != (2,) or pairs.dtype.kind not in "ui":
        raise IndexError("Positions must be (row, column) pairs of integers.")
    return _numbered(shape[:2], (pairs[..., 0], pairs[..., 1]))


def _normalised(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice) or type(item) is int:
        return item
    array = np.asarray(item.get() if hasattr(item, "__cuda_array_interface__") else item)
    if array.dtype.kind in "ui" and not array.ndim:
        return int(array)
    return array.astype(np.int64) if not array.size and not isinstance(item, np.ndarray) else array


def _axes_taken(item: Any) -> int:
    if isinstance(item, np.ndarray) and item.dtype == bool:
        return item.ndim
    return 0 if item is None or item is Ellipsis else 1


def _halves(items: list[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
    """The key for the scan and that for the detector, or None if NumPy would let them interact."""
    spare = 4 - sum(map(_axes_taken, items))
    ellipses = [index for index, item in enumerate(items) if item is Ellipsis]
    if spare < 0 or len(ellipses) > 1:
        raise IndexError("A scan has four axes, and an index may have one ellipsis.")
    has_arrays = any(isinstance(item, np.ndarray) for item in items)
    at = ellipses[0] if ellipses else len(items)
    if has_arrays and not spare and 0 < at < len(items) - 1:  # it stands for no axis, yet parts arrays
        return None
    items = [*items[:at], *[_WHOLE_AXIS] * spare, *items[at + 1 :]]
    taken = np.cumsum([_axes_taken(item) for item in items]).tolist()
    if 2 not in taken:
        return None
    scan, detector = tuple(items[: taken.index(2) + 1]), tuple(items[taken.index(2) + 1 :])
    # Where a slice parts two arrays, their axes move to the very front.
    apart = not has_arrays or _only_slices(detector) or (_only_slices(scan) and len(detector) <= 2)
    return (scan, detector) if apart else None


def _only_slices(key: tuple[Any, ...]) -> bool:
    return all(item is None or isinstance(item, slice) for item in key)


def _numbered(shape: tuple[int, ...], key: tuple[Any, ...], axes: tuple[int, int] = (0, 1)) -> Indices:
    """What `key` picks of the row-by-row numbers along two axes, without making them all."""
    rows, columns = (
        np.broadcast_to(np.arange(shape[axis]).reshape([-1] + [1] * (len(shape) - 1 - axis)), shape)[key]
        for axis in axes
    )
    return np.asarray(rows * shape[axes[1]] + columns, np.int64)


def _entangled(key: tuple[Any, ...], shape: Shape) -> Request:
    frames, pixels = _numbered(shape, key), _numbered(shape, key, (2, 3))
    (positions, rows), (wanted, columns) = (
        np.unique(each.ravel(), return_inverse=True) for each in (frames, pixels)
    )
    return Request(positions, wanted, lambda found: found[rows, columns].reshape(frames.shape))

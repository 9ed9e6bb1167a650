"""Turning a NumPy index into the frames and pixels to read, and decoding those into one array."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qem_dask.backends.backend import Backend
from qem_dask.backends.frames import Frames
from qem_dask.codecs.base import Shape
from qem_dask.sources.encoded import cut_at
from qem_dask.sources.source import Reader
from qem_dask.util.memory import (
    MIB,
    HostArray,
    Indices,
    aligned_bytes,
    as_indices,
    as_range,
    as_slice,
    new_table,
    split_range,
)
from qem_dask.util.threads import in_parallel, serially

_WHOLE_AXIS = slice(None)
_STRIP_COUNTS = 2**21
_LONGEST_GPU_BATCH = 2**17  # a launch takes only so many frames
_LARGEST_GPU_BATCH, _GPU_BYTES_PER_BATCH_BYTE = 1280 * MIB, 64


class IndexRequest(NamedTuple):
    """What an index asks for: the frames and pixels to read, and how to arrange them."""

    positions: Indices
    pixels: Indices | None  # None for whole frames
    arrange: Callable[[Any], Any]  # from positions x pixels


def parse_key(key: object, shape: Shape) -> IndexRequest:
    """Turn a NumPy index of the four axes into a request."""
    if (
        type(key) is tuple
        and len(key) == 2
        and all(type(at) is int and 0 <= at < n for at, n in zip(key, shape, strict=False))
    ):
        return IndexRequest(
            np.array([key[0] * shape[1] + key[1]]), None, lambda frames: frames.reshape(shape[2:])
        )
    items = [_normalised(item) for item in (key if isinstance(key, tuple) else (key,))]
    halves = _halves(items)
    if halves is None:
        return _mixed_request(tuple(items), shape)
    scan_key, detector_key = halves
    positions = _numbered(shape[:2], scan_key)
    if all(isinstance(item, slice) and item == _WHOLE_AXIS for item in detector_key):
        return IndexRequest(
            positions.ravel(), None, lambda frames: frames.reshape(positions.shape + shape[2:])
        )
    pixels = _numbered(shape[2:], detector_key)
    return IndexRequest(
        positions.ravel(), pixels.ravel(), lambda frames: frames.reshape(positions.shape + pixels.shape)[()]
    )


def parse_positions(given: Any, shape: Shape) -> Indices:
    """Turn (row, column) pairs, along the last axis, into frame numbers."""
    pairs = _normalised(given)
    if isinstance(pairs, np.ndarray) and pairs.shape == (0,):
        return np.empty(0, np.int64)
    if not isinstance(pairs, np.ndarray) or pairs.shape[-1:] != (2,) or pairs.dtype.kind not in "ui":
        raise IndexError("Positions must be (row, column) pairs of integers.")
    return _numbered(shape[:2], (pairs[..., 0], pairs[..., 1]))


def _normalised(item: Any) -> Any:
    """Return one item of an index as None, an ellipsis, a slice, an int or a NumPy array."""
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
    """Split an index into the scan's part and the detector's, or return None if the two interact."""
    spare = 4 - sum(map(_axes_taken, items))
    ellipses = [index for index, item in enumerate(items) if item is Ellipsis]
    if spare < 0 or len(ellipses) > 1:
        raise IndexError("A scan has four axes, and an index may have one ellipsis.")
    has_arrays = any(isinstance(item, np.ndarray) for item in items)
    at = ellipses[0] if ellipses else len(items)
    if has_arrays and not spare and 0 < at < len(items) - 1:  # an ellipsis for no axis still separates arrays
        return None
    items = [*items[:at], *[_WHOLE_AXIS] * spare, *items[at + 1 :]]
    taken = np.cumsum([_axes_taken(item) for item in items]).tolist()
    if 2 not in taken:
        return None
    scan, detector = tuple(items[: taken.index(2) + 1]), tuple(items[taken.index(2) + 1 :])
    # Where a slice separates two arrays, their axes move to the very front.
    apart = not has_arrays or _only_slices(detector) or (_only_slices(scan) and len(detector) <= 2)
    return (scan, detector) if apart else None


def _only_slices(key: tuple[Any, ...]) -> bool:
    return all(item is None or isinstance(item, slice) for item in key)


def _numbered(shape: tuple[int, ...], key: tuple[Any, ...], axes: tuple[int, int] = (0, 1)) -> Indices:
    """Return the row-major numbers along two axes that `key` picks, without making all numbers."""
    rows, columns = (
        np.broadcast_to(np.arange(shape[axis]).reshape([-1] + [1] * (len(shape) - 1 - axis)), shape)[key]
        for axis in axes
    )
    return np.asarray(rows * shape[axes[1]] + columns, np.int64)


def _mixed_request(key: tuple[Any, ...], shape: Shape) -> IndexRequest:
    """Return the request for an index whose arrays span both the scan and the detector."""
    frames, pixels = _numbered(shape, key), _numbered(shape, key, (2, 3))
    (positions, rows), (wanted, columns) = (
        np.unique(each.ravel(), return_inverse=True) for each in (frames, pixels)
    )
    return IndexRequest(positions, wanted, lambda found: found[rows, columns].reshape(frames.shape))


def gpu_batch_frames(backend: Backend, frame_bytes: int) -> int:
    """Return how many frames make one of CuPy's arrays: many, to spare Python, with room for temporaries."""
    size = min(backend.free_memory // _GPU_BYTES_PER_BATCH_BYTE, _LARGEST_GPU_BATCH)
    return min(max(size // frame_bytes, 1), _LONGEST_GPU_BATCH)


def cut_between_blocks(reader: Reader, positions: Indices | range, most: int | None) -> list[slice]:
    """Cut rising positions as `reader` does, and again between blocks where a part has over `most` frames."""
    partitions = reader.cut(positions)
    if most is None or all(part.stop - part.start <= most for part in partitions):
        return partitions
    length = max(most // reader.block_frames, 1) * reader.block_frames
    edges: list[int] = []
    for partition in partitions:
        first, *others = map(int, positions[partition][::length])
        edges += [first, *(reader.block_of(start).start for start in others)]
    return cut_at(positions, sorted(edges))


def fetch(
    reader: Reader,
    backend: Backend,
    positions: Indices,
    pixels: Indices | None,
    *,
    device: bool = False,
    in_task: bool = False,
) -> Any:
    """Read and decode positions x pixels, into a CuPy array if `device`.

    With `in_task` the caller is a Dask task, which may use only its own thread.
    """
    shape = (positions.size, reader.pixels if pixels is None else pixels.size)
    result = (
        backend.user_array(shape, reader.dtype) if device else new_table(aligned_bytes, *shape, reader.dtype)
    )
    decode_into(result, reader, backend, positions, pixels, in_task=in_task)
    return result


def decode_into(
    result: Any,
    reader: Reader,
    backend: Backend,
    positions: Indices,
    pixels: Indices | None,
    *,
    in_task: bool = False,
) -> None:
    """Decode the frames at `positions`, or some pixels of each, into the rows of `result`."""

    def decode_partition(partition: slice) -> None:
        own = rising[partition]
        frames = reader.read(as_range(own), backend.host_buffer)
        reader.part(range(own[0], own[-1] + 1)).check_unchanged()
        if backend.is_gpu or reader.block_frames == 1 or is_dense(frames.positions):
            backend.decode(frames, pixels, result, order[partition])
        else:
            _decode_in_strips(
                backend,
                frames,
                pixels,
                result,
                as_indices(order[partition]),
                _STRIP_COUNTS // reader.block_frames,
            )

    def is_dense(wanted: Indices | range) -> bool:
        """Tell whether the frames fill their blocks, and the cores have other blocks to work on."""
        blocks = int(np.count_nonzero(np.diff(as_indices(wanted) // reader.block_frames))) + 1
        return 8 * len(wanted) > blocks * reader.block_frames and (
            in_task or blocks > 1 or len(partitions) > 1
        )

    if result.size:
        rising = as_range(positions)
        order: Indices | range = range(len(rising))
        if not isinstance(rising, range):
            order = np.argsort(positions, kind="stable")
            rising = positions[order]
        partitions = reader.cut(rising)
        run = serially if in_task else in_parallel
        run([partial(decode_partition, partition) for partition in partitions])


def _decode_in_strips(
    backend: Backend, frames: Frames, pixels: Indices | None, result: HostArray, rows: Indices, width: int
) -> None:
    """Decode a few frames in strips of pixels.

    A few frames still cost their whole blocks. In strips, all cores help and touch little memory.
    """
    wanted = np.arange(frames.pixels) if pixels is None else pixels

    def decode(columns: range) -> None:
        strip = np.empty((rows.size, len(columns)), result.dtype)
        backend.decode(frames, wanted[columns.start : columns.stop], strip, np.arange(rows.size))
        result[as_slice(rows), columns.start : columns.stop] = strip

    in_parallel(
        [partial(decode, columns) for columns in split_range(range(wanted.size), max(width // 256, 1) * 256)]
    )

"""Rearranging an array whose frames are scattered, such as one that is stored detector-first.

Taking a few frames from it costs reading most of it. So it is read once, in tiles that suit its storage, and
each tile is written to a scratch file in the scan's order. There a run of frames is contiguous in each tile.
"""

import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from qem_dask.codecs.constants import BLOCK_FRAMES
from qem_dask.errors import DiskFullError
from qem_dask.sources.chunk_layers import layer_bytes
from qem_dask.sources.stored import (
    Arranged,
    Box,
    Mosaic,
    Piece,
    Stored,
    StridedArray,
    dense_strides,
    nesting_of,
)
from qem_dask.util.memory import MIB, HostArray, split_range
from qem_dask.util.text import reason, size_text

TILE_BYTES = 64 * MIB
_MOST_REREADS = 4
_PADDING = 32  # values
_MOST_LAYER_TILES = 16


def is_scattered(array: Arranged) -> bool:
    """Tell whether an array is too large for one tile, and has deep chunks."""
    return _dense_bytes(array) > TILE_BYTES and has_deep_chunks(array)


def has_deep_chunks(array: Arranged) -> bool:
    """Tell whether reading an array a block of frames at a time would read its chunks many times over.

    It would not if its layers can wait in memory.
    """
    if array.stored.chunks and 0 < layer_bytes(array) <= min(
        _MOST_LAYER_TILES * TILE_BYTES, _dense_bytes(array) // 2
    ):
        return False
    *down, across = array.chunks[:-2]
    block_rows = -(-BLOCK_FRAMES // array.shape[-3])
    rereads = -(-math.prod(down) // block_rows) * -(-across // BLOCK_FRAMES)
    return rereads > _MOST_REREADS


def tile_places(array: Arranged) -> Iterator[tuple[range, ...]]:
    """Cut an array into tiles that suit its storage."""
    return itertools.product(*map(split_range, map(range, array.shape), _tile_shape(array)))


def scratch_tiles(array: Arranged, folder: Path | None, warn: Callable[[str], None]) -> Mosaic | None:
    """Make empty tiles for an array in a scratch file. Warns and returns None if there is no room.

    The file has no name, and lasts as long as the tiles do.
    """
    size, usual = _dense_bytes(array), Path(tempfile.gettempdir())
    for place in filter(None, (folder, usual)):
        if os.access(place, os.W_OK) and shutil.disk_usage(place).free > size + size // 8:
            file = _Scratch(place)
            offset = 0
            pieces = []
            for spot in tile_places(array):
                shape = tuple(map(len, spot))
                strides = dense_strides(shape, array.dtype.itemsize)
                tile = StridedArray(file, offset, shape, strides, array.dtype)
                pieces.append(Piece(tile, spot, tuple(map(range, shape))))
                offset += _dense_bytes(tile)
            return Mosaic(array.shape, array.dtype, None, pieces)
    warn(
        f"Rearranging the frames needs {size_text(size)} of scratch space, which {folder or usual} lacks. "
        "The source is read many times instead. Set TMPDIR to a folder with room."
    )
    return None


def copy_tile(source: Stored, target: Stored, tile: Piece) -> int:
    """Copy the values under one tile from one array to another, and return how many there are."""
    box = tuple(slice(spot.start, spot.stop) for spot in tile.place)
    values = np.empty(tile.array.shape, tile.array.dtype)
    if isinstance(source, Arranged) and _nesting(source)[-1] < values.ndim - 2:
        _read_transposing(source, box, values)
    else:
        source.read(box, values)
    target.write(box, values)
    return values.size


def _read_transposing(source: Arranged, box: Box, values: HostArray) -> None:
    """Read a box whose innermost axis in storage is one of the scan's.

    Each pixel's image is read as it lies. Then one line of the scan is transposed at a time, within the
    processor's cache. Padding keeps the images from competing for the same places in that cache.
    """
    *lengths, rows, columns = values.shape
    scan_axes = [axis for axis in _nesting(source) if axis < len(lengths)]
    frames = math.prod(lengths)
    images = np.empty((rows, columns, frames + _PADDING), values.dtype)[..., :frames]
    images = images.reshape(rows, columns, *(lengths[axis] for axis in scan_axes))
    in_scan_order = images.transpose(*(2 + np.argsort(scan_axes)), 0, 1)
    source.read(box, in_scan_order)
    for line in range(lengths[scan_axes[0]]) if len(scan_axes) > 1 else [slice(None)]:
        key = (*[slice(None)] * scan_axes[0], line)
        values[key] = in_scan_order[key]


def _nesting(array: Arranged) -> list[int]:
    """List a scan's axes, from the outermost in storage to the innermost."""
    axes = array.arrangement.axes
    return [axes.index(axis) for axis in nesting_of(array.stored) if axis in axes]


def _dense_bytes(array: Stored) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _tile_shape(array: Arranged) -> list[int]:
    """Choose a tile of whole chunks, with more of them along the axes that are stored innermost.

    Of images, it takes those of whole detector rows, so that frames come back in long runs.
    """
    tile = list(array.chunks) if array.stored.chunks else [1] * len(array.shape)
    order = _nesting(array)[::-1]
    if order[0] < len(tile) - 2:
        order = [*(axis for axis in order if axis < len(tile) - 2), len(tile) - 1, len(tile) - 2]
    for index in order:
        room = TILE_BYTES // (math.prod(tile) * array.dtype.itemsize)
        tile[index] = min(tile[index] * max(room, 1), array.shape[index])
    return tile


class _Scratch:
    """A temporary file whose I/O errors ask the user to make room."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        with self._failing():
            self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    @contextmanager
    def opened(self) -> Iterator[int]:
        with self._failing():
            yield self._file.fileno()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskFullError(
                f"Cannot use a scratch file in {self.path}: {reason(error)}. Make room there."
            ) from None

"""Decode each chunk once, although it holds frames of several batches, which different threads may read.

A *layer* is the scan rows, or the run of frames, that an array's chunks cover side by side. A read that wants
only some of a layer decodes it into memory. There it waits until all its frames have been taken.
"""

import math
import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.codecs.base import LONGEST_CHUNK
from qem_dask.sources.stored import Box, Stored, shape_of
from qem_dask.util.memory import GIB, MIB, HostArray, available_memory, split_range
from qem_dask.util.threads import in_parallel, usable_cores

LARGEST_LAYER = GIB
_PART_BYTES = 4 * MIB  # the least that is worth a thread
# A layer of which so small a share was taken is being browsed or sampled: nobody will come for the rest.
_SMALL_SHARE, _MOST_BROWSED = 1 / 64, 2


def layer_bytes(array: Stored) -> int:
    """Return the size of an array's layer, or 0 if its frames share no chunks or its layers are not kept."""
    if math.prod((array.chunks or ())[:-2]) == 1:
        return 0
    assert array.chunks
    size = min(array.chunks[0], array.shape[0]) * math.prod(array.shape[1:]) * array.dtype.itemsize
    return size if size <= LARGEST_LAYER else 0


def held_bytes(array: Stored) -> int:
    """Estimate the memory that layers take for each thread that is reading a chunk of a .qem."""
    return min(layer_bytes(array), LONGEST_CHUNK * math.prod(array.shape[-2:]) * array.dtype.itemsize)


class _Part:
    """A box of a layer, in whole chunks, which one thread decodes."""

    def __init__(self, box: Box) -> None:
        self.box, self.lock, self.is_decoded = box, threading.Lock(), False


class _Layer:
    """The values of one layer, which are decoded part by part as they are asked for."""

    def __init__(self, array: Stored, rows: range) -> None:
        assert array.chunks
        self._array, self._first = array, rows.start
        shape = (len(rows), *array.shape[1:])
        memory = get_backend("cpu").host_buffer(math.prod(shape) * array.dtype.itemsize)
        self.values = memory.view(array.dtype).reshape(shape)
        self.is_taken = np.zeros(shape[:-2], bool)
        boxes: list[Box] = [(slice(0, len(rows)),)]
        size = self.values.nbytes  # of one box
        for length, chunk in zip(shape[1:], array.chunks[1:], strict=True):
            step = min(chunk * -(-_PART_BYTES * length // (size * chunk)), length)
            cuts = [slice(cut.start, cut.stop) for cut in split_range(range(length), step)]
            boxes, size = [(*box, cut) for box in boxes for cut in cuts], size // length * step
        self._parts = list(map(_Part, boxes))

    def read(self, box: Box, into: HostArray) -> None:
        """Read a box, whose rows count from the layer's first."""
        wanted = [
            part
            for part in self._parts
            if not part.is_decoded
            and all(
                own.start < at.stop and at.start < own.stop for own, at in zip(part.box, box, strict=True)
            )
        ]
        # No thread of the pool waits for a part that another has begun: it can take the next instead.
        in_parallel([partial(self._decode, part, waits=False) for part in wanted])
        for part in wanted:
            self._decode(part, waits=True)
        into[...] = self.values[box]

    def _decode(self, part: _Part, *, waits: bool) -> None:
        if part.lock.acquire(waits):
            try:
                if not part.is_decoded:
                    rows = slice(self._first, self._first + len(self.values))
                    self._array.read((rows, *part.box[1:]), self.values[part.box])
                    part.is_decoded = True
            finally:
                part.lock.release()


class LayerCache:
    """The layers that are partly read. A pickled copy starts empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._layers: dict[tuple[Stored, range], _Layer] = {}  # the least recently used first

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LayerCache, ()

    def around(self, array: Stored) -> Stored:
        """Return an array that reads through this cache, if its frames share chunks."""
        return _FromLayers(array, self) if layer_bytes(array) else array

    def take(self, array: Stored, rows: range, box: Box) -> _Layer:
        """Return the layer of these rows, and note that the frames of a box within it are taken."""
        key = (array, rows)
        with self._lock:
            layer = self._layers.pop(key, None)
            if layer is None:
                self._make_room(layer_bytes(array))
                layer = _Layer(array, rows)
            layer.is_taken[box[:-2]] = True
            if not layer.is_taken.all():
                self._layers[key] = layer
            return layer

    def _make_room(self, size: int) -> None:
        """Forget the oldest layers. A thread needs two at most: one at each end of its frames."""
        browsed = [key for key, layer in self._layers.items() if layer.is_taken.mean() < _SMALL_SHARE]
        for key in browsed[:-_MOST_BROWSED]:
            del self._layers[key]
        affordable = (available_memory() + size * len(self._layers)) // 3 // size
        for key in list(self._layers)[: -max(min(2 * usable_cores(), affordable), 1)]:
            del self._layers[key]


@dataclass(frozen=True)
class _FromLayers:
    """An array whose boxes come from its layers, unless they need all of their chunks."""

    array: Stored
    cache: LayerCache

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def chunks(self) -> tuple[int, ...]:
        assert self.array.chunks
        return self.array.chunks

    def read(self, box: Box, into: HostArray) -> None:
        start, stop = box[0].start, box[0].stop
        height, last = self.chunks[0], self.shape[0]
        is_full_width = shape_of(box)[1:] == self.shape[1:]
        at = start
        while at < stop:
            rows = range(at - at % height, min(at - at % height + height, last))
            if is_full_width and at == rows.start and rows.stop <= stop:
                end = stop if stop == last else stop - stop % height
                self.array.read((slice(at, end), *box[1:]), into[at - start : end - start])
            else:
                end = min(rows.stop, stop)
                inner = (slice(at - rows.start, end - rows.start), *box[1:])
                self.cache.take(self.array, rows, inner).read(inner, into[at - start : end - start])
            at = end

    def write(self, box: Box, values: HostArray) -> None:
        self.array.write(box, values)

"""What the backends that work in host memory share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qem_dask.backends.base import Block, Encoded, Result, Runs
from qem_dask.format.encoding import Mask
from qem_dask.memory import MIB, BufferPool, Bytes, HostArray, aligned_bytes, available_memory, plain_bytes
from qem_dask.system import usable_cores

# Below this the C library reuses freed memory by itself.
_WORTH_POOLING = MIB


class HostBackend(ABC):
    xp: Any = np
    batch_counts = 512 * 192 * 192

    def __init__(self) -> None:
        self._pool = BufferPool(aligned_bytes, idle_limit=usable_cores() * 128 * MIB)

    def run_all(self, jobs: Sequence[Callable[[], Result]], host_bytes: int) -> list[Result]:
        return [job() for job in jobs]

    def host_buffer(self, size: int) -> Bytes:
        return self._pool.take(size) if size >= _WORTH_POOLING else plain_bytes(size)

    def lasting_buffer(self, size: int) -> Bytes:
        return plain_bytes(size)

    def free_memory(self) -> int:
        return available_memory()

    def release(self, *, host: bool) -> None:
        if host:
            self._pool.clear()

    def working(self, scratch_bytes: int) -> AbstractContextManager[None]:
        return nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
        return self.host_buffer(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

    def upload(self, array: HostArray) -> HostArray:
        return array

    def download(self, array: HostArray) -> HostArray:
        return array

    def copy(self, pairs: Sequence[tuple[Bytes, Bytes]]) -> None:
        for target, source in pairs:
            target[:] = source

    def total_lanes(self, values: HostArray) -> HostArray:
        # 65,536 rows of uint16 fit uint32, which NumPy adds twice as fast as int64.
        parts = [values[row : row + 65536].sum(0, np.uint32) for row in range(0, len(values), 65536)]
        return np.asarray(np.sum(parts, axis=0, dtype=np.int64))

    def same_bytes(self, pairs: Sequence[tuple[HostArray, HostArray]]) -> bool:
        return all(np.array_equal(_as_words(left), _as_words(right)) for left, right in pairs)

    def encode(self, values: HostArray, valid: Mask | None) -> Encoded:
        streams, peaks = self.encode_streams(values)
        return Encoded([streams] if valid is None else [streams, self.encode_sums(values, valid)], peaks)

    @abstractmethod
    def encode_streams(self, values: HostArray) -> tuple[Runs, HostArray]: ...

    @abstractmethod
    def encode_sums(self, values: HostArray, valid: Mask) -> Runs: ...


def _as_words(array: HostArray) -> HostArray:
    return array.ravel().view(np.uint8 if array.nbytes % 8 else np.uint64)


def block_runs(block: Block, boundary_bytes: int) -> Runs:
    """The chunk's data, with the boundaries and tags of this block alone."""
    first, stop = block.first_run, block.first_run + block.runs
    boundaries = block.held.boundaries[first * boundary_bytes : (stop + 1) * boundary_bytes]
    return Runs(block.held.data, boundaries, block.held.tags[first:stop])


def join_runs(parts: Sequence[Runs], boundary: type[np.integer[Any]]) -> Runs:
    if len(parts) == 1:
        return parts[0]
    lengths = np.concatenate([np.diff(part.boundaries.view(boundary)) for part in parts])
    return Runs(
        np.concatenate([part.data for part in parts]),
        boundaries_of(lengths, boundary),
        np.concatenate([part.tags for part in parts]),
    )


def boundaries_of(lengths: Sequence[int] | HostArray, boundary: type[np.integer[Any]]) -> Bytes:
    boundaries = np.zeros(len(lengths) + 1, boundary)
    np.cumsum(lengths, out=boundaries[1:])
    return boundaries.view(np.uint8)

"""A .qem as the source of another."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.memory import Allocator, HostArray
from qem_dask.reading.fetch import fetch
from qem_dask.reading.stores import LazyStore
from qem_dask.sources.stored import DenseFrames, Indices, StoredFrames, positions_of


@dataclass(frozen=True)
class StoreReader:
    store: LazyStore
    is_local = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.store.dtype

    @property
    def detector(self) -> tuple[int, int]:
        return self.store.shape[2:]

    def read(self, positions: Indices | range, allocate: Allocator) -> list[StoredFrames]:
        return [DenseFrames(self.read_independently(positions_of(positions)), np.arange(len(positions)))]

    def read_independently(self, positions: Indices) -> HostArray:
        frames: HostArray = fetch(self.store, get_backend("cpu"), positions, None, threads=1)
        return frames

    def boundaries(self) -> list[int]:
        return [0]

    def recorded_order(self, positions: Indices) -> Indices:
        return positions

    def part(self, frames: range) -> "StoreReader":
        return StoreReader(self.store.part(frames))

    def stored_bytes(self, frames: int) -> int:
        return 2 * frames * self.store.valid.size * self.dtype.itemsize

    def check_unchanged(self) -> None:
        """Every chunk is checked as it is read."""

"""Lasting memory, taken in slabs: each allocation on a GPU stalls all of its streams."""

import threading

from qem_dask.backends.base import Array, Backend
from qem_dask.memory import MIB

_ALIGNMENT = 256
_LARGEST_SLAB = 256 * MIB


class Arena:
    def __init__(self, backend: Backend, pieces: int) -> None:
        """It expects about so many pieces of similar size, so that the last slab is not mostly waste."""
        self._backend, self._pieces = backend, pieces
        self._rest: Array = None
        self._lock = threading.Lock()

    def take(self, size: int) -> Array:
        with self._lock:
            if self._rest is None or self._rest.size < size:
                wanted = min(self._pieces * (size + size // 16 + _ALIGNMENT), _LARGEST_SLAB)
                self._rest = self._backend.lasting_buffer(max(wanted, size))
            piece, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
            self._pieces -= 1
        return piece

    def close(self) -> None:
        self._rest = None

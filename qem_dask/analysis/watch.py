"""Following a pass over scans: reporting its progress, and telling its threads when it is given up."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import ExitStack

from qem_dask.util.callbacks import report_share
from qem_dask.util.progress import Progress

_SECONDS_BEFORE_A_BAR = 0.5


class Watch:
    """Counts the frames that are done, for the progress callback and, if a user is kept waiting, for a bar.

    Leaving its context gives the pass up. The copy that another process gets does nothing.
    """

    def __init__(self, name: str = "", frames: int = 0, frame_bytes: int = 0) -> None:
        self._name, self._frames, self._frame_bytes = name, frames, frame_bytes
        self._in_partitions = self._in_batches = self._shown = 0
        self._cause: BaseException | None = None
        self._lock, self._stack = threading.Lock(), ExitStack()
        self._advance_bar: Callable[[int], None] | None = None
        self._is_users = threading.current_thread() is threading.main_thread()
        self._started = time.monotonic()

    def __reduce__(self) -> tuple[object, ...]:
        return Watch, ()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *error: object) -> None:
        self.give_up()
        with self._lock:
            self._stack.close()

    def give_up(self, cause: BaseException | None = None) -> None:
        """Make every later `advance` raise the first cause, so that all threads end with the same error."""
        self._cause = self._cause or cause or CancelledError()

    def advance(self, *, partition: int = 0, batch: int = 0) -> None:
        """Add the frames of a finished partition, or of a batch within one. Raises if it is given up."""
        with self._lock:
            if self._cause:
                raise self._cause
            if not self._frames:
                return
            self._in_partitions += partition
            self._in_batches += batch
            done = min(max(self._in_partitions, self._in_batches), self._frames)
            self._draw(done)
        report_share(done / self._frames)

    def _draw(self, done: int) -> None:
        is_slow = done < self._frames and time.monotonic() > self._started + _SECONDS_BEFORE_A_BAR
        if not self._advance_bar and self._is_users and is_slow:
            bars = self._stack.enter_context(Progress())
            bar = bars.of_bytes("Reading", self._name, self._frames * self._frame_bytes)
            self._advance_bar = self._stack.enter_context(bar)
        if self._advance_bar:
            self._advance_bar((done - self._shown) * self._frame_bytes)
            self._shown = done

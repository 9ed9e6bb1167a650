"""A live object, such as an open file, that the tasks of a graph share on one worker."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from qem_dask.errors import UsageError, WorkerError
from qem_dask.execution import worker_address

_LINGER_SECONDS = 60


class Closable(Protocol):
    is_closed: bool

    def close(self, cause: type[BaseException] | None) -> str | None: ...


class Handle:
    """The result of the task that makes the object. Once Dask lets go of it, the object is closed.

    So nothing stays open, or locked, after a graph is cancelled or its caller is killed.
    """

    def __init__(self, token: str, address: str, target: Closable | None = None) -> None:
        self._token, self._address, self._target = token, address, target
        self._lingering: threading.Timer | None = None

    @classmethod
    def to(cls, token: str, make: Callable[[], Closable]) -> "Handle":
        """Find the open object with this token in this process, or else make it."""
        handle = _handles.get(token)
        if not (handle and handle._target and not handle._target.is_closed):
            target = make()
            handle = _handles[token] = cls(token, worker_address(), target)
            weakref.finalize(handle, target.close, KeyboardInterrupt)
        return handle

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of the object. If Dask has put this task elsewhere, the call is sent there."""
        if handle := _handles.get(self._token):
            if handle._lingering:
                handle._linger()
            return getattr(handle._target, method)(*arguments)
        if not self._address:
            raise UsageError(
                "This graph needs Dask's threaded scheduler or a cluster, and not a process pool."
            )
        if self._address == worker_address():
            raise WorkerError("Dask has dropped the open output. Run again.")
        from distributed import worker_client

        with worker_client() as client:
            (sent,) = client.scatter([arguments], workers=[self._address], hash=False)
            return client.submit(_call, self, method, sent, workers=[self._address], pure=False).result()

    def __reduce__(self) -> tuple[object, tuple[str, str]]:
        if self._target:
            self._linger()  # Dask may be about to keep only the copy: on another worker, or spilled to disk
        return Handle, (self._token, self._address)

    def _linger(self) -> None:
        earlier, self._lingering = self._lingering, threading.Timer(_LINGER_SECONDS, self._let_go)
        self._lingering.daemon = True
        self._lingering.start()
        if earlier:
            earlier.cancel()

    def _let_go(self) -> None:
        self._lingering = None


_handles: weakref.WeakValueDictionary[str, Handle] = weakref.WeakValueDictionary()


def _call(handle: Handle, method: str, arguments: tuple[object, ...]) -> Any:
    return handle.call(method, *arguments)


def close_here(token: str, cause: type[BaseException]) -> str | None:
    """Close the object with this token, if this process has it. Returns what it has to say."""
    handle = _handles.get(token)
    return handle._target.close(cause) if handle and handle._target else None

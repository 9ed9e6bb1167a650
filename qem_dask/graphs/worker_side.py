"""What the driver asks of a worker besides tasks, and the wrapper that every task runs in."""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from qem_dask._version import VERSION
from qem_dask.backends.base import DoesNotFitError
from qem_dask.backends.choice import choose_backend, get_backend, release_backends
from qem_dask.errors import QemError, WorkerError
from qem_dask.memory import available_memory
from qem_dask.text import reason
from qem_dask.timeline import Interval, Timeline

# A path, and the size and time that it must have. Plain values, which any version can unpickle.
Expectation = tuple[str, int | None, int | None]


class Outcome(NamedTuple):
    value: Any
    error: Exception | None
    intervals: list[Interval]


def run_task(function: Callable[..., Any], backend: str, arguments: tuple[object, ...]) -> Outcome:
    """Expected errors travel as values: Dask would log each with a traceback."""
    timeline = Timeline()
    try:
        return Outcome(
            function(get_backend(backend, any_gpu=True), timeline, *arguments), None, list(timeline)
        )
    except (QemError, DoesNotFitError) as error:
        error.__cause__ = error.__context__ = None  # their frames hold buffers
        return Outcome(None, error.with_traceback(None), [])
    except MemoryError:
        return Outcome(None, WorkerError("A worker ran out of memory. Free some, or use fewer threads."), [])


def describe_worker(backend: str, expected: Sequence[Expectation]) -> dict[str, Any]:
    description: dict[str, Any] = {"version": VERSION, "memory": available_memory(), "backend": None}
    try:
        description["backend"], description["gpus"], description["warning"] = choose_backend(backend)
    except QemError as error:
        description["warning"] = str(error)
    return description | {"file_problem": next(filter(None, map(_file_problem, expected)), None)}


async def probe(backend: str, expected: Sequence[Expectation], dask_worker: Any) -> dict[str, Any]:
    description = await asyncio.to_thread(describe_worker, backend, expected)
    memory = min(description["memory"], dask_worker.memory_manager.memory_limit or description["memory"])
    return description | {"memory": memory}


async def release(dask_worker: Any) -> None:
    # A cancelled task runs to its end, and would take its buffers again.
    running = {task for task in dask_worker.state.executing if task.prefix.startswith("qem-")}
    while running := running & dask_worker.state.executing:
        await asyncio.sleep(0.05)
    parked.clear()
    await asyncio.to_thread(release_backends, host=True)


def _file_problem(expectation: Expectation) -> str | None:
    path, size, modified_ns = expectation
    try:
        status = os.stat(path)
    except OSError as error:
        return f"cannot reach {path} ({reason(error)})"
    if not os.access(path, os.R_OK):
        return f"may not read {path}"
    if size not in (None, status.st_size) or modified_ns not in (None, status.st_mtime_ns):
        return f"sees another version of {path}"
    return None


class _Parked:
    """Encoded bytes that wait on their worker to be told their offset. Losing them costs only time."""

    _LIFETIME_SECONDS = 300  # for those whose driver died, or had them encoded elsewhere

    def __init__(self) -> None:
        self._items: dict[str, tuple[threading.Timer, Any]] = {}

    def put(self, key: str, value: object) -> None:
        expiry = threading.Timer(self._LIFETIME_SECONDS, self.take, [key])
        expiry.daemon = True
        self._items[key] = (expiry, value)
        expiry.start()

    def take(self, key: str) -> Any:
        expiry, value = self._items.pop(key, (None, None))
        if expiry:
            expiry.cancel()
        return value

    def clear(self) -> None:
        for key in list(self._items):
            self.take(key)


parked = _Parked()

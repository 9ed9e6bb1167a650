"""What a worker does besides the work itself: answering a probe, wrapping each task, and tidying up."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from qem_dask._version import VERSION
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import (
    choose_backend,
    get_backend,
    on_backend,
    release_backends,
    running_backends,
)
from qem_dask.codecs.kernels import DoesNotFitError
from qem_dask.errors import QemError, WorkerError
from qem_dask.sources.source import Expectation, SourceFile
from qem_dask.support.fields import Json
from qem_dask.support.memory import available_memory, limit_process
from qem_dask.support.text import reason
from qem_dask.support.threads import Result, in_turn, within_memory
from qem_dask.support.timeline import Interval, recording

# A file's number and the time of its last change. Hosts that share it see the same, and no copy has them.
Identity = tuple[int, int]
_running: set[object] = set()


class Outcome(NamedTuple):
    """Expected errors travel as values: Dask would log each with a traceback, and try it again."""

    value: Any = None
    error: Exception | None = None
    backend: str = ""
    intervals: Sequence[Interval] = ()
    warnings: Sequence[str] = ()


def run_task(function: Callable[..., Any], asked: str, arguments: tuple[object, ...]) -> Outcome:
    """`function(backend, *arguments)`."""
    warnings: list[str] = []
    _running.add(token := object())
    try:
        with recording() as timeline:
            first = get_backend(asked, any_gpu=True)
            value, name = on_backend(
                first, asked, lambda backend: (function(backend, *arguments), backend.name), warnings.append
            )
        return Outcome(value, None, name, timeline, warnings)
    except (QemError, DoesNotFitError) as error:
        error.__cause__ = error.__context__ = None  # their frames hold buffers
        return Outcome(error=error.with_traceback(None))
    except MemoryError:
        return Outcome(error=WorkerError("A worker ran out of memory. Free some, or use fewer threads."))
    finally:
        _running.discard(token)


def run_jobs(backend: Backend, jobs: Sequence[Callable[[], Result]], size: int) -> list[Result]:
    """The jobs of one task, which each read `size` bytes. A core is busy with one; a GPU needs many."""
    return within_memory(jobs, size) if backend.is_gpu else in_turn(jobs)


def describe_worker(asked: str, expected: Sequence[Expectation]) -> Json:
    """Plain values, which any version can unpickle."""
    description: Json = {"version": VERSION, "memory": available_memory(), "backend": None}
    try:
        for backend in running_backends():
            with suppress(WorkerError):
                backend.measure_memory()
        choice = choose_backend(asked)
        description |= {"backend": choice.backends[0].name, "gpus": choice.gpus, "warning": choice.warning}
    except QemError as error:
        description["warning"] = str(error)
    problem = next(filter(None, map(_file_problem, expected)), None)
    return description | {"file_problem": problem, "identities": identities(expected)}


def identities(expected: Sequence[Expectation]) -> dict[str, Identity]:
    """Identify the files whose bytes matter, as this host sees them."""
    found = {}
    for path in (path for path, size, _ in expected if size is not None):
        with suppress(QemError):  # the task that reads it says so
            file = SourceFile.at(Path(path))
            found[path] = file.inode, file.changed_ns
    return found


async def digest(path: str) -> str:
    def read() -> str:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return await asyncio.to_thread(read)


async def probe(asked: str, expected: Sequence[Expectation], dask_worker: Any) -> Json:
    limit_process(dask_worker.memory_manager.memory_limit)
    return await asyncio.to_thread(describe_worker, asked, expected)


async def release() -> None:
    # A cancelled task runs to its end, and would take its buffers again.
    running = set(_running)
    while running & _running:
        await asyncio.sleep(0.05)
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

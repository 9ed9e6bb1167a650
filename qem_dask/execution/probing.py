"""Checking a cluster's workers before they get any work: their version, their device, and their files."""

import asyncio
import hashlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from qem_dask._version import VERSION
from qem_dask.backends.choice import release_backends
from qem_dask.errors import OtherFilesError, QemError, WorkerError
from qem_dask.execution.graph import running
from qem_dask.execution.workers import Worker, describe_this_process
from qem_dask.storage.files import FileStamp, SourceFile
from qem_dask.util.fields import Json
from qem_dask.util.memory import limit_process
from qem_dask.util.text import reason
from qem_dask.util.threads import Result

# A file's number and the time of its last change. Hosts that share it see the same, and no copy has them.
Identity = tuple[int, int]


class Resources(NamedTuple):
    """What Dask allows one worker."""

    threads: int
    memory_limit: int | None


def in_background(job: Callable[[], Result]) -> Future[Result]:
    """Run a job that a frozen worker may hold up for good, on a thread that nothing waits for."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="qem-cluster", daemon=True).start()
    return future


def ask(client: Any, address: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function on one worker, outside the task system, so that it needs no free thread."""
    return client.run(function, *arguments, workers=[address])[address]


class Probe:
    """The checks that one job makes of every worker."""

    def __init__(self, client: Any, backend: str, expected: Sequence[FileStamp]) -> None:
        self._client, self._backend, self._expected = client, backend, expected
        self._identities = _identities(expected)
        self._digests: dict[str, str] = {}  # of files, as this host sees them
        self._hashing = threading.Lock()
        self.answered: set[str] = set()

    def check(
        self, address: str, resources: Resources, marker: Path | None
    ) -> tuple[Worker | None, str | None]:
        """Describe a worker, with any warning, or raise. The `Worker` is None if it lacks the backend.

        The worker sees the output if it sees `marker`, a file that this process has just made in the output's
        folder.
        """
        try:
            question = (self._backend, resources.memory_limit, self._expected, marker and str(marker))
            found = ask(self._client, address, _describe, *question)
            self.answered.add(address)
            if found["version"] != VERSION:
                raise WorkerError(
                    f"Worker {address} has qem_dask {found['version']}. Install {VERSION} there."
                )
            problem = found["file_problem"] or self._other_bytes(address, found["identities"])
        except QemError:
            raise
        except OSError:
            raise WorkerError(f"Worker {address} does not answer. Restart or remove it.") from None
        except Exception as error:
            raise WorkerError(
                f"Worker {address} cannot run qem_dask ({reason(error)}). Install {VERSION} there."
            ) from None
        if problem:
            raise OtherFilesError(f"Worker {address} {problem}. Mount the same files at the same path there.")
        if found["worker"] is None:
            return None, None
        worker = Worker(*found["worker"])._replace(address=address, threads=resources.threads)
        return worker._replace(sees_output=found["sees_output"]), found["warning"]

    def _other_bytes(self, address: str, theirs: dict[str, Identity]) -> str | None:
        """Say which file differs on a worker. Only those that it does not see as the same file are read."""
        for path in (path for path, own in self._identities.items() if tuple(theirs.get(path, ())) != own):
            there = ask(self._client, address, _digest_there, path)
            with self._hashing:
                if path not in self._digests:
                    self._digests[path] = _digest(path)
            if there != self._digests[path]:
                return f"sees other bytes in {path}"
        return None


def _identities(expected: Sequence[FileStamp]) -> dict[str, Identity]:
    found = {}
    for path, _, _ in expected:
        with suppress(QemError):  # the task that reads it says so
            file = SourceFile.at(Path(path))
            found[path] = file.inode, file.changed_ns
    return found


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# The rest runs on a worker's event loop. It returns plain values, which any version can unpickle.


async def _describe(
    asked: str, memory_limit: int | None, expected: Sequence[FileStamp], marker: str | None
) -> Json:
    def describe() -> Json:
        found: Json = {"version": VERSION, "worker": None}
        with suppress(QemError):
            worker, found["warning"] = describe_this_process(asked)
            found["worker"] = tuple(worker)
        return found | {
            "file_problem": next(filter(None, map(_file_problem, expected)), None),
            "identities": _identities(expected),
            "sees_output": marker is None or _may_write_beside(marker),
        }

    limit_process(memory_limit)
    return await asyncio.to_thread(describe)


def _file_problem(file_stamp: FileStamp) -> str | None:
    path, size, modified_ns = file_stamp
    try:
        status = os.stat(path)
    except OSError as error:
        return f"cannot reach {path} ({reason(error)})"
    if not os.access(path, os.R_OK):
        return f"may not read {path}"
    if size not in (None, status.st_size) or modified_ns not in (None, status.st_mtime_ns):
        return f"sees another version of {path}"
    return None


def _may_write_beside(marker: str) -> bool:
    return os.path.exists(marker) and os.access(os.path.dirname(marker), os.W_OK)


async def _digest_there(path: str) -> str:
    return await asyncio.to_thread(_digest, path)


async def in_a_thread(function: Callable[..., Result], *arguments: object) -> Result:
    return await asyncio.to_thread(function, *arguments)


def longest_running() -> float:
    """Return the seconds for which the oldest task on a device has been running."""
    now = time.monotonic()
    return now - min(list(running.values()), default=now)


async def release_buffers() -> None:
    # A cancelled task runs to its end, and would take its buffers again.
    tasks = set(running)
    while tasks & set(running):
        await asyncio.sleep(0.05)
    await asyncio.to_thread(release_backends, host=True)

"""The workers that may do one job: probed, not taken on trust, and followed as they come and go."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from distributed.comm.core import connect

from qem_dask._version import VERSION
from qem_dask.cluster import worker
from qem_dask.cluster.connecting import Cluster, lost_scheduler
from qem_dask.errors import WorkerError
from qem_dask.sources.source import Expectation
from qem_dask.support.fields import Json
from qem_dask.support.text import reason
from qem_dask.support.threads import usable_cores

POLL_SECONDS = 0.1
WAIT_FOR_WORKERS_SECONDS = 15
_ROLL_CALL_SECONDS = 0.5
_PROBE_SECONDS = 45  # the first probe of a GPU worker compiles the kernels
_LATECOMER_SECONDS = 10  # how long fit workers wait for the others to answer
_SCHEDULER_SECONDS = 30
_REACH_SECONDS = 2
# A GPU task spreads its chunks over threads of its own, so a few tasks fill a GPU.
_TASKS_PER_GPU = 5
# Results are taken in order, so slow workers hold a GPU up unless there are many of them.
_CPU_THREADS_WORTH_A_GPU = 16


class Member(NamedTuple):
    address: str
    backend: str
    gpus: int
    threads: int
    memory: int

    def slots(self, task_bytes: int) -> int:
        """How many tasks keep it busy: one queued behind its threads, unless memory is short."""
        wanted = min(self.threads + 1, _TASKS_PER_GPU * self.gpus) if self.gpus else self.threads + 1
        affordable = max(self.memory * 3 // 4 // max(task_bytes, 1), 1)
        return wanted if affordable >= min(wanted, self.threads) else affordable


class UnreachableError(WorkerError):
    """The workers are fit, but some do not see a file as the driver does."""


class Crew:
    """It follows the workers on the client's loop. The thread that made it hears of them in `check`."""

    def __init__(
        self, cluster: Cluster, backend: str, expected: Sequence[Expectation], warn: Callable[[str], None]
    ) -> None:
        self.cluster, self.backend, self._expected, self.warn = cluster, backend, expected, warn
        self._fit: dict[str, Member] = {}
        self._unprobed: set[str] = set()
        self._problems: dict[str, WorkerError] = {}
        self._digests: dict[str, asyncio.Future[str]] = {}  # of files, as this host sees them
        self._warnings: deque[str] = deque()
        self._present: int | None = None  # unknown before the first roll call
        self._news = threading.Event()
        self._staffed_at = time.monotonic()
        self._following: Future[None] | None = None

    def __enter__(self) -> "Crew":
        if self.cluster.embedded:
            description = worker.describe_worker(self.backend, ())
            if description["backend"] is None:
                raise WorkerError(description["warning"])
            self._admit("", usable_cores(), description)
        else:
            self._following = self.cluster.start(self._follow())
            try:
                self._assemble()
            except BaseException:
                self._following.cancel()
                raise
        self.check()
        return self

    def __exit__(self, *error: object) -> None:
        if self._following:
            self._following.cancel()

    @property
    def members(self) -> list[Member]:
        members = list(self._fit.values())
        gpus = sum(member.gpus for member in members)
        cpu_threads = sum(member.threads for member in members if not member.gpus)
        return members if cpu_threads >= _CPU_THREADS_WORTH_A_GPU * gpus else [m for m in members if m.gpus]

    @property
    def has_gpus(self) -> bool:
        return any(member.gpus for member in self.members)

    def check(self) -> None:
        """Warn of what has happened since, or raise. It never waits."""
        self._check_scheduler()
        while self._warnings:
            self.warn(self._warnings.popleft())
        for address in list(self._problems):
            if problem := self._problems.pop(address, None):
                self._go_on_without(address, problem.args[0])
        if self._fit:
            self._staffed_at = time.monotonic()
        elif time.monotonic() - self._staffed_at > 2 * WAIT_FOR_WORKERS_SECONDS:
            raise WorkerError(
                "Every worker has left the Dask cluster. Start some, then run the same command."
            )

    def _check_scheduler(self) -> None:
        self.cluster.check_running()
        if self._following and self._following.done():
            raise lost_scheduler(reason(self._following.exception() or ConnectionError()))

    def _assemble(self) -> None:
        started = unstaffed_at = time.monotonic()
        while True:
            self._news.wait(POLL_SECONDS)
            self._news.clear()
            self._check_scheduler()
            now, present, unprobed = time.monotonic(), self._present, set(self._unprobed)
            awaited = unprobed - self.cluster.doubted
            if not self._fit:
                unstaffed_at = now
            elif not awaited or now - unstaffed_at > _LATECOMER_SECONDS:
                break
            if present and not unprobed:
                break
            if present == 0 and now - started > WAIT_FOR_WORKERS_SECONDS:
                raise WorkerError(
                    f"The Dask cluster at {self.cluster.client.scheduler.address} has no workers. "
                    "Start some, or wait for them with client.wait_for_workers."
                )
        excused = self.cluster.doubted if self._fit else ()
        if problems := [
            problem for address, problem in list(self._problems.items()) if address not in excused
        ]:
            only_files = all(isinstance(problem, UnreachableError) for problem in problems)
            lines = sorted(problem.args[0] for problem in problems)
            raise (UnreachableError if only_files else WorkerError)(*lines)
        if not self._fit:
            raise WorkerError("No worker of the Dask cluster has a usable GPU. Use --backend auto or cpu.")
        for address in awaited:
            self._go_on_without(address, f"Worker {address} is slow to answer.")

    def _go_on_without(self, address: str, problem: str) -> None:
        self.cluster.doubted.add(address)
        self.warn(f"{problem} The run goes on without it.")

    async def _follow(self) -> None:
        probes: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                threads = await asyncio.wait_for(self.cluster.client.nthreads(), _SCHEDULER_SECONDS)
                for address in probes.keys() - threads:
                    probes.pop(address).cancel()
                    self._unprobed.discard(address)
                    self._fit.pop(address, None)
                    self._problems.pop(address, None)
                self._unprobed |= threads.keys() - probes
                for address in threads.keys() - probes:
                    probes[address] = asyncio.create_task(self._probe(address, threads[address]))
                self._present = len(threads)
                await asyncio.sleep(_ROLL_CALL_SECONDS)
        finally:
            for probe in probes.values():
                probe.cancel()

    async def _probe(self, address: str, threads: int) -> None:
        try:
            asked = self.cluster.run_on(address, worker.probe, self.backend, self._expected)
            description = await asyncio.wait_for(asked, _PROBE_SECONDS)
            if address not in self.cluster.reachable:
                self.cluster.reachable[address] = await self._can_reach(address)
            if description["version"] == VERSION and not description["file_problem"]:
                description["file_problem"] = await self._other_bytes(address, description["identities"])
            problem = self._admit(address, threads, description)
        except OSError:
            await asyncio.sleep(4 * _ROLL_CALL_SECONDS)  # if it has just left, a roll call cancels this
            problem = WorkerError(f"Worker {address} does not answer. Restart or remove it.")
        except Exception as error:
            problem = WorkerError(
                f"Worker {address} cannot run qem_dask ({reason(error)}). Install {VERSION} there."
            )
        if problem:
            self._problems[address] = problem
        self._unprobed.discard(address)
        self._news.set()

    async def _other_bytes(self, address: str, theirs: dict[str, worker.Identity]) -> str | None:
        """Say which file differs on a worker. Only those that it does not see as the same file are read."""
        own = await asyncio.to_thread(worker.identities, self._expected)
        for path in (path for path in own if tuple(theirs.get(path, ())) != own[path]):
            if path not in self._digests:
                self._digests[path] = asyncio.ensure_future(worker.digest(path))
            there = await self.cluster.run_on(address, worker.digest, path)
            if there != await asyncio.shield(self._digests[path]):
                return f"sees other bytes in {path}"
        return None

    async def _can_reach(self, address: str) -> bool:
        client = self.cluster.client
        if client.direct_to_workers is False:
            return False
        try:
            await (
                await connect(address, _REACH_SECONDS, **client.security.get_connection_args("client"))
            ).close()
        except OSError:
            return False
        return True

    def _admit(self, address: str, threads: int, description: Json) -> WorkerError | None:
        if description["version"] != VERSION:
            return WorkerError(
                f"Worker {address} has qem_dask {description['version']}. Install {VERSION} there."
            )
        if description["file_problem"]:
            return UnreachableError(
                f"Worker {address} {description['file_problem']}. "
                "Mount the same files at the same path there."
            )
        if description["backend"] is not None:
            if warning := description["warning"]:
                self._warnings.append(f"Worker {address}: {warning}" if address else warning)
            self._fit[address] = Member(
                address, description["backend"], description["gpus"], threads, description["memory"]
            )
            self.cluster.used.add(address)
        return None

"""The workers that may do one job: probed, not taken on trust, and followed as they come and go."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from qem_dask._version import VERSION
from qem_dask.errors import WorkerError
from qem_dask.graphs import worker_side
from qem_dask.graphs.cluster import POLL_SECONDS, Cluster
from qem_dask.graphs.worker_side import Expectation
from qem_dask.sources.files import SourceFile
from qem_dask.text import reason

_MOUNT_ADVICE = "Mount the same files at the same path there."
_ROLL_CALL_SECONDS = 0.5
_PROBE_SECONDS = 45  # the first probe of a GPU worker compiles the kernels
_LATECOMER_SECONDS = 10  # how long fit workers wait for the others to answer
_SCHEDULER_SECONDS = 30
WAIT_FOR_WORKERS_SECONDS = 15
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
        """How many tasks it may have: one queued behind its threads, unless memory is short."""
        wanted = min(self.threads + 1, _TASKS_PER_GPU * self.gpus) if self.gpus else self.threads + 1
        affordable = max(self.memory * 3 // 4 // max(task_bytes, 1), 1)
        return wanted if affordable >= min(wanted, self.threads) else affordable


class UnreachableError(WorkerError):
    """The workers are fit, but some do not see a file as the driver does."""


class Crew:
    def __init__(
        self,
        cluster: Cluster,
        backend: str,
        files: Sequence[SourceFile],
        warn: Callable[[str], None],
        *,
        also: Sequence[Expectation] = (),
    ) -> None:
        """Every worker must see `files` as the driver does, and what is in `also`."""
        self.cluster, self._backend, self._warn = cluster, backend, warn
        self._expected = [file.expectation for file in files] + list(also)
        self._fit: dict[str, Member] = {}
        self._probes: dict[str, Future[dict[str, Any]]] = {}
        self._problems: dict[str, str] = {}
        self._threads: dict[str, int] = {}
        self._roll_call: Future[dict[str, int]] | None = None
        self._called_at = time.monotonic()
        self.backends_used: set[str] = set()
        if cluster.embedded:
            (worker,) = cluster.client.cluster.workers.values()
            self._threads = {worker.address: worker.state.nthreads}
            self._admit(worker.address, worker_side.describe_worker(backend, ()))
        else:
            self._assemble()

    @property
    def members(self) -> list[Member]:
        members = list(self._fit.values())
        gpus = sum(member.gpus for member in members)
        cpu_threads = sum(member.threads for member in members if not member.gpus)
        return members if cpu_threads >= _CPU_THREADS_WORTH_A_GPU * gpus else [m for m in members if m.gpus]

    @property
    def has_gpus(self) -> bool:
        return any(member.gpus for member in self.members)

    def is_present(self, address: str) -> bool:
        return address in self._fit

    def refresh(self) -> None:
        """Notice workers that joined or left. It never waits."""
        self.cluster.check_running()
        if self.cluster.embedded:
            return
        self._follow()
        while self._problems:
            self._go_on_without(*self._problems.popitem())

    def _assemble(self) -> None:
        started = unstaffed_at = time.monotonic()
        self._roll_call = self.cluster.start(self._list_workers())
        while True:
            self.cluster.check_running()
            self._follow()
            now, awaited = time.monotonic(), self._probes.keys() - self.cluster.doubted
            if not self._fit:
                unstaffed_at = now
            elif not awaited or now - unstaffed_at > _LATECOMER_SECONDS:
                break
            if self._threads and not self._probes:
                break
            if not (self._threads or self._roll_call) and now - started > WAIT_FOR_WORKERS_SECONDS:
                raise WorkerError(
                    f"The Dask cluster at {self.cluster.client.scheduler.address} has no workers. "
                    "Start some, or wait for them with client.wait_for_workers."
                )
            self._await_answers()
        self._refuse_problems()
        for address in awaited:
            self._go_on_without(address, f"Worker {address} is slow to answer.")

    def _await_answers(self) -> None:
        pending: list[Future[Any]] = [*self._probes.values(), *filter(None, [self._roll_call])]
        if pending:
            wait(pending, POLL_SECONDS, FIRST_COMPLETED)
        else:
            time.sleep(POLL_SECONDS)

    def _refuse_problems(self) -> None:
        excused = self.cluster.doubted if self._fit else ()
        if problems := [problem for address, problem in self._problems.items() if address not in excused]:
            only_files = all(problem.endswith(_MOUNT_ADVICE) for problem in problems)
            raise (UnreachableError if only_files else WorkerError)("\n".join(sorted(problems)))
        if not self._fit:
            raise WorkerError("No worker of the Dask cluster has a usable GPU. Use --backend auto or cpu.")

    def _go_on_without(self, address: str, problem: str) -> None:
        self.cluster.doubted.add(address)
        self._warn(f"{problem} The run goes on without it.")

    def _follow(self) -> None:
        if self._roll_call and self._roll_call.done():
            self._take_roll(self._roll_call)
            self._roll_call, self._called_at = None, time.monotonic()
        elif not self._roll_call and time.monotonic() - self._called_at > _ROLL_CALL_SECONDS:
            self._roll_call = self.cluster.start(self._list_workers())
        for address in [address for address, probe in self._probes.items() if probe.done()]:
            if problem := self._judge(address, self._probes.pop(address)):
                self._problems[address] = problem

    async def _list_workers(self) -> dict[str, int]:
        threads: dict[str, int] = await asyncio.wait_for(self.cluster.client.nthreads(), _SCHEDULER_SECONDS)
        return threads

    def _take_roll(self, roll_call: Future[dict[str, int]]) -> None:
        try:
            threads = roll_call.result()
        except Exception as error:
            raise self.cluster.lost(error) from None
        for address in self._threads.keys() - threads:
            self._fit.pop(address, None)
            self._problems.pop(address, None)
            if probe := self._probes.pop(address, None):
                probe.cancel()
        for address in threads.keys() - self._threads:
            self._probes[address] = self.cluster.start(self._probe(address))
        self._threads = threads

    async def _probe(self, address: str) -> dict[str, Any]:
        asked = self.cluster.run_on(address, worker_side.probe, self._backend, self._expected)
        try:
            description: dict[str, Any] = await asyncio.wait_for(asked, _PROBE_SECONDS)
        except OSError:
            await asyncio.sleep(4 * _ROLL_CALL_SECONDS)  # if it has just left, a roll call cancels this
            raise
        return description

    def _judge(self, address: str, probe: Future[dict[str, Any]]) -> str | None:
        try:
            description = probe.result()
        except OSError:
            return f"Worker {address} does not answer. Restart or remove it."
        except Exception as error:
            return f"Worker {address} cannot run qem_dask ({reason(error)}). Install {VERSION} there."
        return self._admit(address, description)

    def _admit(self, address: str, description: dict[str, Any]) -> str | None:
        if description["version"] != VERSION:
            return f"Worker {address} has qem_dask {description['version']}. Install {VERSION} there."
        if description["file_problem"]:
            return f"Worker {address} {description['file_problem']}. {_MOUNT_ADVICE}"
        if description["backend"] is None and self.cluster.embedded:
            raise WorkerError(description["warning"])
        if description["backend"] is not None:
            if description["warning"]:
                self._warn(
                    description["warning"]
                    if self.cluster.embedded
                    else f"Worker {address}: {description['warning']}"
                )
            self._fit[address] = Member(
                address,
                description["backend"],
                description["gpus"],
                self._threads[address],
                description["memory"],
            )
            self.cluster.used.add(address)
        return None

"""The workers that may do one job: probed, not taken on trust, and followed as they come and go."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from qem_dask._version import VERSION
from qem_dask.errors import WorkerError
from qem_dask.graphs import worker_side
from qem_dask.graphs.cluster import Cluster
from qem_dask.graphs.worker_side import Expectation
from qem_dask.sources.files import SourceFile
from qem_dask.text import reason

_MOUNT_ADVICE = "Mount the same files at the same path there."
_ROLL_CALL_SECONDS = 0.5
_PROBE_SECONDS = 45  # the first probe of a GPU worker compiles the kernels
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
        self._expected = [(str(file.path), file.size, file.modified_ns) for file in files] + list(also)
        self._fit: dict[str, Member] = {}
        self._probes: dict[str, Future[dict[str, Any]]] = {}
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
        if self.cluster.embedded:
            return
        if self._roll_call and self._roll_call.done():
            self._take_roll(self._roll_call)
            self._roll_call, self._called_at = None, time.monotonic()
        elif not self._roll_call and time.monotonic() - self._called_at > _ROLL_CALL_SECONDS:
            self._roll_call = self.cluster.start(self._list_workers())
        for problem in self._collect_probes():
            self._warn(f"{problem} It takes no part.")

    def _assemble(self) -> None:
        deadline = time.monotonic() + WAIT_FOR_WORKERS_SECONDS
        while not self._threads:
            self._take_roll(self.cluster.start(self._list_workers()))
            if not self._threads and time.monotonic() > deadline:
                raise WorkerError(
                    f"The Dask cluster at {self.cluster.client.scheduler.address} has no workers. "
                    "Start some, or wait for them with client.wait_for_workers."
                )
            time.sleep(0 if self._threads else _ROLL_CALL_SECONDS)
        while wait(self._probes.values(), _ROLL_CALL_SECONDS).not_done:
            self._take_roll(self.cluster.start(self._list_workers()))
        if any(probe.exception() for probe in self._probes.values()):  # it may just have left
            self._take_roll(self.cluster.start(self._list_workers()))
        if problems := self._collect_probes():
            only_files = all(problem.endswith(_MOUNT_ADVICE) for problem in problems)
            raise (UnreachableError if only_files else WorkerError)("\n".join(problems))
        if not self._fit:
            raise WorkerError("No worker of the Dask cluster has a usable GPU. Use --backend auto or cpu.")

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
            if probe := self._probes.pop(address, None):
                probe.cancel()
        for address in threads.keys() - self._threads:
            asked = self.cluster.run_on(address, worker_side.probe, self._backend, self._expected)
            self._probes[address] = self.cluster.start(asyncio.wait_for(asked, _PROBE_SECONDS))
        self._threads = threads

    def _collect_probes(self) -> list[str]:
        problems = []
        for address in [address for address, probe in self._probes.items() if probe.done()]:
            try:
                description = self._probes.pop(address).result()
            except TimeoutError:
                problems.append(f"Worker {address} does not answer. Restart or remove it.")
            except Exception as error:
                problems.append(
                    f"Worker {address} cannot run qem_dask ({reason(error)}). Install {VERSION} there."
                )
            else:
                problems += filter(None, [self._admit(address, description)])
        return problems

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

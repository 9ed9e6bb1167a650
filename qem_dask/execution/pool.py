"""Keeping track of the workers that may do one job, as they come, go and fail."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

from qem_dask.errors import NoWorkersError, OtherFilesError, WorkerError
from qem_dask.execution.connecting import Cluster
from qem_dask.execution.probing import Probe, in_background
from qem_dask.execution.workers import Worker
from qem_dask.util.text import listed

REFRESH_SECONDS = 0.5
WAIT_FOR_WORKERS_SECONDS = 15
_PROBE_SECONDS = 45  # the first probe of a GPU worker compiles the kernels
_LATECOMER_SECONDS = 10  # how long healthy workers wait for the others to answer
_SUSPECTED_SECONDS = 60  # how long other jobs pass over a worker that one has left out
# Results are written in order, so slow workers hold a GPU up unless there are many of them.
_CPU_THREADS_WORTH_A_GPU = 16


class WorkerPool:
    """The workers of a cluster that have passed one job's probe and have not been excluded since."""

    def __init__(
        self, cluster: Cluster, probe: Probe, output_folder: Path | None, warn: Callable[[str], None]
    ) -> None:
        self._cluster, self._probe, self._warn = cluster, probe, warn
        # A worker that sees this file sees the output folder. The file exists only during probes.
        self._marker = output_folder and output_folder / f".qem_dask-{uuid.uuid4().hex}"
        self._probes: dict[str, Future[tuple[Worker | None, str | None]] | None] = {}  # None once it is read
        self._excluded: set[str] = set()
        self._lock = threading.Lock()
        self.healthy: dict[str, Worker] = {}

    @property
    def members(self) -> list[Worker]:
        """The workers to use now."""
        healthy = [worker for worker in list(self.healthy.values()) if worker.address not in self._excluded]
        since = time.monotonic() - _SUSPECTED_SECONDS
        healthy = [
            each for each in healthy if self._cluster.suspected.get(each.address, -math.inf) < since
        ] or healthy
        cpu_threads = sum(worker.threads for worker in healthy if not worker.gpus)
        if cpu_threads >= _CPU_THREADS_WORTH_A_GPU * sum(worker.gpus for worker in healthy):
            return healthy
        return [worker for worker in healthy if worker.gpus]

    @property
    def unanswered(self) -> dict[str, Future[tuple[Worker | None, str | None]]]:
        return {address: probe for address, probe in list(self._probes.items()) if probe}

    def exclude(self, addresses: Sequence[str]) -> None:
        self._excluded.update(addresses)
        self._cluster.suspected |= dict.fromkeys(addresses, time.monotonic())

    def wait_until_ready(self, check_running: Callable[[], None]) -> None:
        """Wait until every worker has answered its probe, or some have passed and the others have had their
        time.

        A worker that is there from the start and fails its probe is an error.
        """
        started = empty_until = time.monotonic()
        problems: list[WorkerError] = []
        self._start_probes()
        while True:
            self._collect(problems)
            now, unanswered = time.monotonic(), self.unanswered
            awaited = [address for address in unanswered if address not in self._cluster.suspected]
            empty_until = empty_until if self.healthy else now
            if self._probes and not unanswered:
                break
            if self.healthy and (not awaited or now - empty_until > _LATECOMER_SECONDS):
                break
            if not self._probes and now - started > WAIT_FOR_WORKERS_SECONDS:
                raise NoWorkersError(
                    f"The Dask cluster at {self._cluster.client.scheduler.address} has no workers. "
                    "Start some, or wait for them with client.wait_for_workers."
                )
            if unanswered and not self._probe.answered and now - started > _PROBE_SECONDS:
                raise WorkerError(f"Worker {listed(unanswered)} does not answer. Restart or remove it.")
            if not wait(list(unanswered.values()) or [Future()], REFRESH_SECONDS, FIRST_COMPLETED).done:
                self._start_probes()
            check_running()
        if problems:
            only_files = all(isinstance(problem, OtherFilesError) for problem in problems)
            raise (OtherFilesError if only_files else WorkerError)(*sorted(each.args[0] for each in problems))
        if not self.healthy:
            raise NoWorkersError("No worker of the Dask cluster has a usable GPU. Use --backend auto or cpu.")
        for address in awaited:
            self._go_on_without(address, f"Worker {address} is slow to answer.")

    def refresh(self) -> None:
        """Bring the pool up to date. A worker that has failed its probe is excluded with a warning."""
        self._start_probes()
        self._collect(None)

    def _start_probes(self) -> None:
        """Probe the workers that have come, and forget those that have gone."""
        with self._lock:
            present = self._cluster.workers()
            for address in self._probes.keys() - present:
                del self._probes[address]
                self.healthy.pop(address, None)
            for address in present.keys() - self._probes:
                if self._marker:
                    with suppress(OSError):  # then no worker sees it, and this process says what is wrong
                        self._marker.touch()
                check = partial(self._probe.check, address, present[address], self._marker)
                self._probes[address] = in_background(check)

    def _collect(self, problems: list[WorkerError] | None) -> None:
        """Take the answers that have arrived. A failed probe is added to `problems`, if that is a list."""
        with self._lock:
            for address, probe in self.unanswered.items():
                if probe.done():
                    self._probes[address] = None
                    self._admit(address, probe, problems)
            if not self.unanswered:
                self.remove_marker()

    def remove_marker(self) -> None:
        if self._marker:
            with suppress(OSError):
                self._marker.unlink()

    def _admit(
        self,
        address: str,
        probe: Future[tuple[Worker | None, str | None]],
        problems: list[WorkerError] | None,
    ) -> None:
        try:
            worker, warning = probe.result()
        except WorkerError as problem:
            if problems is None or address in self._cluster.suspected:
                self._go_on_without(address, problem.args[0])
            else:
                problems.append(problem)
            return
        if worker:
            self.healthy[address] = worker
            self._cluster.used.add(address)
        if warning:
            self._warn(f"Worker {address}: {warning}")

    def _go_on_without(self, address: str, problem: str) -> None:
        self._cluster.suspected[address] = time.monotonic()
        self._warn(f"{problem} The run goes on without it.")

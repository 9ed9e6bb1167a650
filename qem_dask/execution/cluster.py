"""Computing a graph on a Dask cluster.

Dask places the tasks and repeats them. It cannot know that an error was a worker's own fault, or that a
worker is frozen, and it cannot move a task that must run at home. So there is one loop around it: leave such
a worker out, and submit what is not done yet.
"""

import math
import queue
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from qem_dask.errors import NoWorkersError, OutputError, SourceUnreadableError, WorkerError
from qem_dask.execution import probing
from qem_dask.execution.connecting import Cluster
from qem_dask.execution.graph import Attempt, Graph, Key, Outcome, Place, Step
from qem_dask.execution.pool import REFRESH_SECONDS, WAIT_FOR_WORKERS_SECONDS, WorkerPool
from qem_dask.execution.probing import Probe, ask, in_background
from qem_dask.execution.workers import Take, Worker, Workers
from qem_dask.storage.files import FileStamp
from qem_dask.util.text import listed, reason
from qem_dask.util.threads import POLL_SECONDS

# A task is overdue after this long, and this many times the usual duration.
_STALL_SECONDS, _STALL_FACTOR = 5.0, 8
_HUNG_SECONDS = 900  # with no task finishing anywhere, the run ends instead of hanging
_CLEAN_UP_SECONDS = 10
_MOST_FAILURES = 3
_GROWTH_WORTH_A_RETRY = 1.5  # times as many workers as an attempt has
_WORKERS_FAULT = WorkerError | SourceUnreadableError


class _RetryError(Exception):
    """An attempt is given up, since its workers have changed or one of them is at fault."""

    def __init__(self, faulty: Sequence[str] = (), failure: Exception | None = None) -> None:
        self.faulty, self.failure = faulty, failure


class ClusterWorkers(Workers):
    """Computes on those of a cluster's workers that see the `expected` files as this process does."""

    def __init__(
        self,
        cluster: Cluster,
        backend: str,
        stopping: threading.Event,
        warn: Callable[[str], None],
        expected: Sequence[FileStamp],
        output_folder: Path | None,
    ) -> None:
        super().__init__(backend, stopping, warn)
        self._cluster, self._client = cluster, cluster.client
        self._pool = WorkerPool(cluster, Probe(cluster.client, backend, expected), output_folder, warn)
        self._durations: deque[float] = deque(maxlen=32)
        self._timeout_factor = 1

    @property
    def members(self) -> list[Worker]:
        return self._pool.members

    def __enter__(self) -> "ClusterWorkers":
        try:
            self._pool.wait_until_ready(self.check_running)
        finally:
            self._pool.remove_marker()
        self._choose_home()
        return self

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        self._pool.remove_marker()
        with self._cluster.lock:
            self._cluster.homes -= Counter([self.home])

    def window(self, result_bytes: int, is_wide: bool = False) -> int:
        """Choose how many results may be under way. Jobs that run at the same time share the workers."""
        return max(super().window(result_bytes) // max(self._cluster.homes.total(), 1), 2)

    def placement(self, graph: Graph) -> dict[Key, list[str]]:
        """Choose the workers that may run each task.

        Dask would run a task where its inputs are, which is at home. So the home gets just its share of the
        tasks, starting with the first, and Dask spreads the rest over the other workers.
        """
        members = self.members
        if not _needs_home(graph):
            return dict.fromkeys(graph.steps, self._addresses())
        placed = {key: [self.home] for key in graph.steps}
        home_threads = sum(worker.threads for worker in members if worker.address == self.home)
        for place in (Place.ANY, Place.SEES_OUTPUT):
            allowed = (each for each in members if each.sees_output or place is Place.ANY)
            if not (others := {each.address: each.threads for each in allowed if each.address != self.home}):
                continue
            share = home_threads / (home_threads + sum(others.values()))
            for number, key in enumerate(key for key, step in graph.steps.items() if step.place is place):
                if math.ceil((number + 1) * share) == math.ceil(number * share):
                    placed[key] = list(others)
        return placed

    def compute(self, graph: Graph, take: Take) -> None:
        graph, wanted = _with_fetches(graph), set(graph.wanted)
        first_at_home = [key for key, step in graph.steps.items() if step.place is Place.HOME][:1]
        failures, home_has_moved = 0, False
        kept: list[Any] = []  # futures that keep alive what is open at home, for the next attempt
        try:
            while wanted:
                members = self.members
                attempt = Attempt(
                    graph, self.home if _needs_home(graph) else "", home_has_moved=home_has_moved
                )
                futures = self._submit(attempt, [*first_at_home, *wanted])
                kept += [futures.pop(key) for key in first_at_home]
                try:
                    self._follow(futures, members, wanted, take)
                except _RetryError as retry:
                    _release(futures.values())
                    self._pool.exclude(retry.faulty)
                    failures += retry.failure is not None
                    if retry.failure and (failures == _MOST_FAILURES or not self._can_compute(graph)):
                        raise retry.failure from None
                    self._wait_for_workers(graph)
                    if self.home not in self._addresses():
                        home_has_moved = True
                        _release(kept)
                        self._choose_home()
                finally:
                    _release(futures.values())
        except BaseException as error:
            if graph.clean_up and (note := self._clean_up(graph.clean_up, type(error))):
                error.add_note(note)
            raise
        finally:
            _release(kept)

    def _submit(self, attempt: Attempt, keys: Sequence[Key]) -> dict[Key, Any]:
        placed = attempt.placed(self.placement(attempt.graph), is_strict=True)
        with self._cluster.reaching():
            futures = self._client.get(placed, list(map(attempt.dask_key, keys)), sync=False)
        return dict(zip(keys, futures, strict=True))

    def _follow(self, futures: dict[Key, Any], members: list[Worker], wanted: set[Key], take: Take) -> None:
        """Take the outcomes as they come, removing each from `wanted`, and watch the workers meanwhile."""
        arrived = queue.SimpleQueue[tuple[Key, Future[Outcome]]]()

        def fetch(key: Key, future: Any) -> None:
            in_background(future.result).add_done_callback(lambda outcome: arrived.put((key, outcome)))

        for key, future in futures.items():
            future.add_done_callback(partial(fetch, key))
        progressed = refreshed = asked = time.monotonic()
        while wanted:
            self.check_running()
            with suppress(queue.Empty):
                key, fetched = arrived.get(timeout=POLL_SECONDS)
                self._hand_over(take, key, self._outcome_of(fetched))
                wanted.remove(key)
                progressed = asked = time.monotonic()
            if wanted and time.monotonic() - refreshed > REFRESH_SECONDS:
                self._pool.refresh()
                refreshed = time.monotonic()
                has_grown = len(self.members) >= _GROWTH_WORTH_A_RETRY * len(members)
                if has_grown or any(worker.address not in self._pool.healthy for worker in members):
                    raise _RetryError
                if refreshed - asked > self._timeout:
                    self._find_faulty(members, refreshed - progressed)
                    asked = time.monotonic()

    def _outcome_of(self, fetched: Future[Outcome]) -> Outcome:
        try:
            outcome = fetched.result()
        except BaseException as error:  # Dask's own, such as for a task that has killed several workers
            self._pool.refresh()
            advice = "Check the logs and memory limits, and that the scheduler has qem_dask too."
            raise _RetryError((), WorkerError(f"A task failed: {reason(error)}. {advice}")) from None
        if failure := outcome.error:
            if isinstance(failure, _WORKERS_FAULT | OutputError):
                failure.args = (f"On worker {outcome.worker}: {failure.args[0]}", *failure.args[1:])
            if isinstance(failure, _WORKERS_FAULT):
                raise _RetryError([outcome.worker], failure)
            raise failure
        if outcome.seconds:
            self._durations.append(outcome.seconds)
        return outcome

    @property
    def _timeout(self) -> float:
        """The seconds after which a task is overdue."""
        usual = statistics.median(self._durations) if self._durations else _STALL_SECONDS / 2
        return max(_STALL_SECONDS, _STALL_FACTOR * usual) * self._timeout_factor

    def _find_faulty(self, members: list[Worker], waited: float) -> None:
        """Look for the cause of a stall. Retry without the workers that are silent, or stuck in a task."""
        question = partial(ask, self._client, function=probing.longest_running)
        answers = {worker.address: in_background(partial(question, worker.address)) for worker in members}
        deadline = time.monotonic() + _STALL_SECONDS * self._timeout_factor
        while wait(answers.values(), POLL_SECONDS).not_done and time.monotonic() < deadline:
            self.check_running()
        faulty = [
            address
            for address, answer in answers.items()
            if not answer.done() or answer.exception() or answer.result() > self._timeout
        ]
        if faulty and any(each.sees_output and each.address not in faulty for each in self.members):
            self._timeout_factor *= 2  # in case it is the tasks that are slow
            raise _RetryError(faulty)
        if waited > _HUNG_SECONDS:
            where = f"worker {listed(faulty)}" if faulty else "the cluster"
            raise WorkerError(
                f"No task has finished for {_HUNG_SECONDS / 60:.0f} minutes on {where}. "
                "Check the logs and memory limits, then run the same command."
            )

    def _clean_up(self, clean_up: Callable[..., str | None], cause: type[BaseException]) -> str | None:
        closing = in_background(partial(ask, self._client, self.home, probing.in_a_thread, clean_up, cause))
        with suppress(Exception):  # then the home cleans up once it finds the graph gone
            note: str | None = closing.result(_CLEAN_UP_SECONDS)
            return note
        return "Run the same command again to resume."

    def _addresses(self) -> list[str]:
        return [worker.address for worker in self.members]

    def _choose_home(self) -> None:
        """Take the worker that sees the output and is home to the fewest jobs, if any sees it."""
        with self._cluster.lock:
            homes = self._cluster.homes
            if writers := [worker for worker in self.members if worker.sees_output]:
                homes -= Counter([self.home])
                self.home = min(writers, key=lambda each: (homes[each.address], -each.threads)).address
                homes[self.home] += 1

    def _can_compute(self, graph: Graph) -> bool:
        return any(worker.sees_output or not _needs_home(graph) for worker in self.members)

    def _wait_for_workers(self, graph: Graph) -> None:
        deadline = time.monotonic() + 2 * WAIT_FOR_WORKERS_SECONDS
        while not self._can_compute(graph):
            if time.monotonic() > deadline:
                raise NoWorkersError(
                    "Every worker that can do the work has left the Dask cluster. Start some, then run the "
                    "same command."
                )
            time.sleep(POLL_SECONDS)
            self.check_running()
            self._pool.refresh()


def _needs_home(graph: Graph) -> bool:
    return any(step.place is Place.HOME for step in graph.steps.values())


def _release(futures: Iterable[Any]) -> None:
    for future in futures:
        future.release()


def _with_fetches(graph: Graph) -> Graph:
    """Add a task that brings each large result home, so that transfers need not wait for the sink.

    The first result needs none, since the home computes that one itself.
    """
    fetching = Graph()
    fetching.clean_up = graph.clean_up
    for (name, _), step in graph.steps.items():
        needs = [
            fetching.add("fetch", Step(_unchanged, needs=[key], place=Place.HOME))
            if step.place is Place.HOME and graph.steps[key].place is Place.ANY and key[1] > 0
            else key
            for key in step.needs
        ]
        fetching.add(name, step._replace(needs=needs))
    return fetching


def _unchanged(outcome: Outcome) -> Outcome:
    return outcome

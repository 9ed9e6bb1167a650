"""The workers that may do one job, cutting a scan to suit them, and computing a graph on local threads."""

import threading
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import dask.threaded
from dask.task_spec import Task

from qem_dask.backends import name_for_checks
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import choose_backend, release_backends, running_backends
from qem_dask.errors import WorkerError
from qem_dask.execution.graph import Attempt, Graph, Key, Outcome, Step, worker_address
from qem_dask.util.memory import MIB, available_memory
from qem_dask.util.threads import (
    POLL_SECONDS,
    Budget,
    Result,
    in_parallel,
    per_process,
    serially,
    usable_cores,
    within_memory,
)

Take = Callable[[Key, Outcome], None]
# A GPU task spreads its chunks over threads of its own, so a few tasks fill a GPU.
_TASKS_PER_GPU = 5
# Pinning memory is slow, so this process keeps its buffers for a next call this long.
_KEEP_BUFFERS_SECONDS = 30
# A task should take 0.3 s or more on a core, so that Dask's few milliseconds do not matter.
# A GPU takes a shard or two, and works on their chunks in parallel.
_COUNTS = {"cpu": 160_000_000, "gpu": 1_400_000_000}
_RESULT_BYTES = {"cpu": 48 * MIB, "gpu": 128 * MIB}

# A wide task reads and joins on one core, and hands the rest out. So a few such tasks fill the cores.
_CORES_PER_WIDE_TASK = 8
_SPREAD_BYTES_PER_CORE = 40 * MIB


class Worker(NamedTuple):
    """What is known of one worker process."""

    address: str  # empty for this process
    backend: str
    gpus: int
    checking_gpus: int  # those of them that may compare a copy with its source
    threads: int
    memory: int
    sees_output: bool = True

    @property
    def slots(self) -> int:
        """How many tasks keep the worker busy: one more than it has threads."""
        return min(self.threads + 1, _TASKS_PER_GPU * self.gpus) if self.gpus else self.threads + 1


def describe_this_process(asked: str) -> tuple[Worker, str | None]:
    """Describe this process as a worker, starting the backend that was asked for.

    Also returns any warning about the choice of backend.
    """
    for backend in running_backends():
        with suppress(WorkerError):
            backend.measure_memory()
    choice = choose_backend(asked)
    checking_gpus = choose_backend(name_for_checks(asked)).gpus
    name = choice.backends[0].name
    return Worker("", name, choice.gpus, checking_gpus, usable_cores(), available_memory()), choice.warning


def run_jobs(
    backend: Backend, jobs: Sequence[Callable[[], Result]], size: int, *, small: int = 0
) -> list[Result]:
    """Run the jobs of one task, as `within_memory` takes them. A core is busy with one; a GPU needs many."""
    return within_memory(jobs, size, small=small) if backend.is_gpu else serially(jobs)


def spread_jobs(jobs: Sequence[Callable[[], Result]], size: int) -> list[Result]:
    """Run the jobs of a wide task, which each take `size` bytes. On a cluster a task has only one core."""

    def within_budget(job: Callable[[], Result]) -> Result:
        with _spread_memory().holding(size):
            return job()

    return serially(jobs) if worker_address() else in_parallel([partial(within_budget, job) for job in jobs])


@per_process
def _spread_memory() -> Budget:
    return Budget(lambda: min(max(usable_cores(), 8) * _SPREAD_BYTES_PER_CORE, available_memory() // 2))


class Workers(ABC):
    """The workers of one job, which compute its graphs. Leaving the context gives up their remaining work."""

    def __init__(self, backend: str, stopping: threading.Event, warn: Callable[[str], None]) -> None:
        self.backend, self.warn = backend, warn
        self.home = ""  # on a cluster, the address of the worker that runs the sink
        self._stopping, self._is_left = stopping, False

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *error: object) -> None:
        self._is_left = True

    @property
    @abstractmethod
    def members(self) -> list[Worker]: ...

    def placement(self, graph: Graph) -> dict[Key, list[str]]:
        """Choose the workers that may run each task. The result is empty where there is no choice."""
        return {}

    @abstractmethod
    def compute(self, graph: Graph, take: Take) -> None:
        """Compute a graph, handing each wanted outcome to `take` once, or raise the first error."""

    def window(self, result_bytes: int, is_wide: bool = False) -> int:
        """Choose how many results may be under way: two for each task that can run, as memory allows."""
        affordable = min(worker.memory for worker in self.members) // 4 // max(result_bytes, 1)
        return max(min(2 * sum(worker.slots for worker in self.members), affordable), 2)

    def in_order(self, name: str, steps: Sequence[Step], result_bytes: int, jobs: int = 1) -> Iterator[Any]:
        """Compute independent steps on the workers' devices, and yield their values in order.

        The steps are computed in batches, two at a time, so that large results do not pile up. The caller
        must not be a task itself. In this process a step may spread so many `jobs` over the cores. Fewer
        steps then fill those, and the first values come sooner.
        """
        length = self.window(result_bytes) // 2 if result_bytes > MIB else len(steps)
        if jobs > 1 and not self.members[0].address:
            length = min(length, self.members[0].threads // jobs + 1)
        batches = [steps[first : first + length] for first in range(0, len(steps), length)]
        upcoming = self._start(name, batches[0])
        for batch in [*batches[1:], None]:
            current = upcoming
            if batch:
                upcoming = self._start(name, batch)
            while current:
                while not wait([current[0]], POLL_SECONDS).done:
                    self.check_running()
                yield current.popleft().result().value

    def check_running(self) -> None:
        if self._is_left or self._stopping.is_set():
            raise KeyboardInterrupt

    def _hand_over(self, take: Take, key: Key, outcome: Outcome) -> None:
        for warning in outcome.warnings:
            self.warn(warning)
        take(key, outcome)

    def _start(self, name: str, steps: Sequence[Step]) -> deque[Future[Outcome]]:
        graph = Graph()
        outcomes = {
            graph.add(name, step._replace(backend=self.backend, is_wanted=True)): Future[Outcome]()
            for step in steps
        }
        in_order = deque(outcomes.values())

        def compute() -> None:
            try:
                self.compute(graph, lambda key, outcome: outcomes.pop(key).set_result(outcome))
            except BaseException as error:
                for future in outcomes.values():
                    future.set_exception(error)

        threading.Thread(target=compute, name="qem-batch", daemon=True).start()
        return in_order


class LocalWorkers(Workers):
    """Computes on Dask's threaded scheduler, which opens no port."""

    def __enter__(self) -> "LocalWorkers":
        while _release_timers():
            with suppress(IndexError):
                _release_timers().pop().cancel()
        self._worker, warning = describe_this_process(self.backend)
        self._cores = threading.Semaphore(usable_cores())
        self._wide_tasks = (
            usable_cores() if self._worker.gpus else max(usable_cores() // _CORES_PER_WIDE_TASK, 2)
        )
        self._wide_turns = threading.Semaphore(self._wide_tasks)
        if warning:
            self.warn(warning)
        return self

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        release_backends(host=False)
        timer = threading.Timer(_KEEP_BUFFERS_SECONDS, release_backends, kwargs={"host": True})
        timer.daemon = True
        timer.start()
        _release_timers().append(timer)

    @property
    def members(self) -> list[Worker]:
        return [self._worker]

    def window(self, result_bytes: int, is_wide: bool = False) -> int:
        window = super().window(result_bytes)
        return min(window, self._wide_tasks) if is_wide else window

    def compute(self, graph: Graph, take: Take) -> None:
        attempt, given_up = Attempt(graph), threading.Event()
        wanted = {attempt.dask_key(key): key for key in graph.wanted}

        def when_free(turns: threading.Semaphore, task: Task, *needed: Outcome) -> Outcome:
            with turns:
                return Outcome(error=WorkerError()) if given_up.is_set() else task.func(*needed)

        def after_task(key: tuple[str, int], outcome: Outcome, *_: object) -> None:
            self.check_running()
            if key in wanted:
                if outcome.error:
                    raise outcome.error
                self._hand_over(take, wanted[key], outcome)

        # Of the tasks that are ready, Dask starts the newest, so the sink would wait for the oldest. Hence
        # each gets a thread at once, and those on a device then queue for the cores in order.
        tasks, at_home = {}, threading.Semaphore()
        for step, (key, task) in zip(graph.steps.values(), attempt.tasks.items(), strict=True):
            on_device = self._wide_turns if step.is_wide else self._cores
            tasks[key] = Task(
                key, partial(when_free, on_device if step.backend else at_home, task), *task.args
            )
        threads, results = ThreadPoolExecutor(self.window(0) + usable_cores(), "qem-task"), dict[Any, Any]()
        try:
            callbacks = [(None, None, None, after_task, None)]
            dask.threaded.get(tasks, list(wanted), results, pool=threads, chunksize=1, callbacks=callbacks)
        except BaseException as error:
            given_up.set()
            if graph.clean_up:
                graph.clean_up(type(error))  # which cuts short a task at home
                with at_home:  # one that was only just opening something has finished by now
                    if note := graph.clean_up(type(error)):
                        error.add_note(note)
            raise
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            results.clear()


@per_process
def _release_timers() -> list[threading.Timer]:
    return []


def tasks_at_once(workers: Sequence[Worker]) -> int:
    """Count the GPUs of some workers or, if they have none, their threads."""
    return sum(worker.gpus for worker in workers) or sum(worker.threads for worker in workers)


def chunks_per_span(
    workers: Sequence[Worker], chunks: int, chunk_counts: int, chunk_bytes: int = 1, *, turns: int = 2
) -> int:
    """Choose the length of a span: short enough that each thread, or each GPU, gets `turns` of them."""
    kind = "gpu" if any(worker.gpus for worker in workers) else "cpu"
    fair_share = -(-chunks // (turns * tasks_at_once(workers)))
    return max(min(_COUNTS[kind] // chunk_counts, _RESULT_BYTES[kind] // chunk_bytes, fair_share), 1)


def cut_spans(
    chunks: Sequence[range], longest: int, shard_starts: Sequence[int] = ()
) -> list[Sequence[range]]:
    """Group chunks into spans, one for each shard. Tiny shards are joined, and large ones split evenly."""
    cuts = [0]
    for start in (bisect_left(chunks, frame, key=attrgetter("start")) for frame in shard_starts):
        if cuts[-1] + -(-longest // 2) <= start < len(chunks):
            cuts.append(start)
    spans = []
    for start, stop in pairwise([*cuts, len(chunks)]):
        spans += split_evenly(chunks[start:stop], -(-(stop - start) // longest))
    return spans


def split_evenly(chunks: Sequence[range], parts: int) -> list[Sequence[range]]:
    """Split chunks into `parts` spans of nearly equal length, or into fewer if there are too few chunks."""
    spans = (chunks[len(chunks) * part // parts : len(chunks) * (part + 1) // parts] for part in range(parts))
    return [span for span in spans if span]


def joined(ranges: Sequence[range]) -> range:
    """Return the range that consecutive ranges cover."""
    return range(ranges[0].start, ranges[-1].stop)

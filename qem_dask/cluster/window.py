"""Handing tasks to Dask a few at a time, and their results over in order.

A static graph would run ahead of a slow writer without bound, and replay its whole history when a worker
dies. Here each task is forgotten as soon as its result is fetched.

Dask places the tasks and repeats those whose worker dies. Two things it cannot know: that an error was the
worker's fault, and that a task is long overdue. Then we submit it again, for the other workers. That is
safe because every task gives the same result twice.
"""

import asyncio
import math
import statistics
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
from dask.sizeof import sizeof

from qem_dask.cluster import worker
from qem_dask.cluster.connecting import lost_scheduler
from qem_dask.cluster.crew import POLL_SECONDS, Crew
from qem_dask.cluster.worker import Outcome
from qem_dask.errors import OutputError, SourceUnreadableError, WorkerError
from qem_dask.support.fields import Json
from qem_dask.support.memory import MIB, available_memory
from qem_dask.support.text import listed, reason
from qem_dask.support.timeline import record

_RETRIES = 2
# A task is overdue after this long, and this many times the usual duration.
_STALL_SECONDS, _STALL_FACTOR = 5.0, 8
_BENCH_SECONDS = 60  # how long a worker that failed or stalled is passed over
_HUNG_SECONDS = 900  # with no task finishing anywhere, the run ends instead of hanging
# Dask fetches five results at a time. A worker that freezes must not keep all five waiting.
_FETCHES, _FETCHES_PER_WORKER = 5, 2
_WORKERS_FAULT = WorkerError | SourceUnreadableError


class Call(NamedTuple):
    """`function(backend, *arguments)` on a worker."""

    name: str  # the dashboard groups tasks by it
    label: str
    function: Callable[..., Any]
    arguments: tuple[object, ...]
    result_bytes: int = 0  # an estimate
    scratch_bytes: int = 0
    # If given, the result stays on its worker. We get `(brief(result), handle)`.
    brief: Callable[[Any], Any] | None = None
    # Such a handle. The result becomes a last argument, which the function must be able to do without.
    needs: Any = None


class _Task:
    """Opaque to Dask, which would otherwise search the arguments for futures and nested tasks.

    They stay pickled, because Dask logs its last messages: those would keep a loaded scan or an array alive.
    """

    def __init__(self, call: Call, backend: str) -> None:
        self._work, self._backend = cloudpickle.dumps((call.function, call.arguments)), backend

    def __call__(self, *needed: Outcome) -> Outcome:
        function, arguments = cloudpickle.loads(self._work)
        return worker.run_task(function, self._backend, (*arguments, *(each.value for each in needed)))


def _briefly(brief: Callable[[Any], Any], outcome: Outcome) -> Outcome:
    return outcome if outcome.error else outcome._replace(value=brief(outcome.value))


class Window:
    """Leaving it cancels all that it has started."""

    def __init__(self, crew: Crew) -> None:
        self.crew, self._cluster, self._client = crew, crew.cluster, crew.cluster.client
        self._backends: set[str] = set()
        self._jobs: set[Future[Outcome]] = set()
        self._kept: set[Any] = set()
        self._is_left = False
        self._durations: deque[float] = deque(maxlen=32)
        self._benched: dict[str, float] = {}
        self._fetches: defaultdict[str, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, _FETCHES_PER_WORKER)
        )
        self._all_fetches, self._starting_fetch = asyncio.Semaphore(_FETCHES), asyncio.Lock()
        self._progressed_at = time.monotonic()
        self._holders: dict[str, set[str]] = {}  # of overdue tasks, by label

    def __enter__(self) -> "Window":
        return self

    def __exit__(self, *error: object) -> None:
        self._is_left = True
        for job in list(self._jobs):
            job.cancel()
        for handle in list(self._kept):
            handle.release()

    @property
    def backend(self) -> str:
        """Those that did the work, for a report."""
        return "+".join(sorted(self._backends or {member.backend for member in self.crew.members}))

    def in_order(self, calls: Iterable[Call]) -> Iterator[Any]:
        """It holds two results for each task that can run, counted from the oldest not yet taken."""
        waiting: deque[tuple[Call, Future[Outcome]]] = deque()
        memory, underestimate = available_memory() // 4, 1.0

        def is_full(call: Call) -> bool:
            weight = call.result_bytes * underestimate
            slots = sum(member.slots(call.scratch_bytes + int(weight)) for member in self.crew.members)
            estimates = [call.result_bytes, *(each.result_bytes for each, _ in waiting)]
            return len(waiting) >= 2 * slots or sum(estimates) * underestimate > min(
                2 * slots * max(estimates), memory
            )

        def oldest() -> Any:
            nonlocal underestimate
            call, job = waiting[0]
            value = self._result(call, job)
            waiting.popleft()
            if call.result_bytes:
                underestimate = max(underestimate, sizeof(value) / call.result_bytes)
            return value

        try:
            for call in calls:
                # One in for each one out, or workers would idle while a slow writer empties the window.
                if waiting and waiting[0][1].done():
                    yield oldest()
                while waiting and is_full(call):
                    yield oldest()
                self._jobs.add(job := self._cluster.start(self._see_through(call)))
                job.add_done_callback(self._jobs.discard)
                waiting.append((call, job))
            while waiting:
                yield oldest()
        finally:
            for _, job in waiting:
                job.cancel()

    def _result(self, call: Call, job: Future[Outcome]) -> Any:
        asked_at = time.monotonic()
        self.crew.check()
        while not wait([job], POLL_SECONDS).done:
            self.crew.check()
            if (
                not self._cluster.embedded
                and time.monotonic() - max(asked_at, self._progressed_at) > _HUNG_SECONDS
            ):
                holders = listed(sorted(self._holders.get(call.label, ())))
                raise WorkerError(
                    f"No task has finished for {_HUNG_SECONDS / 60:.0f} minutes, and "
                    f"{f'worker {holders}' if holders else 'the cluster'} still has {call.label}. "
                    "Check the logs and memory limits, then run the same command."
                )
        self._cluster.check_running()
        try:
            outcome = job.result()
        except (OSError, CancelledError) as error:
            raise error if self._cluster.embedded else lost_scheduler(reason(error)) from None
        if outcome.error:
            raise outcome.error
        record(outcome.intervals)
        self._backends.add(outcome.backend)
        for warning in outcome.warnings:
            self.crew.warn(warning)
        return outcome.value

    # The rest runs on the client's loop.

    async def _see_through(self, call: Call) -> Outcome:
        tries: dict[asyncio.Task[tuple[Outcome, str]], list[Any]] = {}  # each with its futures
        avoided, holders, failures, needs = set[str](), set[str](), list[Outcome](), call.needs
        try:
            while True:
                if workers := self._workers(avoided | holders):
                    futures = self._submit(call._replace(needs=needs), workers)
                    tries[asyncio.create_task(self._fetch(call, futures[-1]))] = futures
                    needs, started = None, time.monotonic()
                elif not tries:
                    if failures:
                        return failures[-1]
                    await asyncio.sleep(POLL_SECONDS)  # for a worker to join
                    continue
                done, _ = await asyncio.wait(
                    tries, timeout=self._patience(len(tries)), return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    # Only those that have it now: a frozen worker may have stolen it from sound ones.
                    holders = self._holders[call.label] = await self._holding(
                        [each for some in tries.values() for each in some]
                    )
                    self._bench(holders)
                    continue
                outcome, address = (finished := done.pop()).result()
                futures = tries.pop(finished)
                if not outcome.error:
                    self._progressed_at = time.monotonic()
                    self._durations.append(self._progressed_at - started)
                    if call.brief:
                        self._kept.add(futures[0])
                        if not self._is_left:  # else it came too late for __exit__ to release it
                            outcome = outcome._replace(value=(outcome.value, futures.pop(0)))
                # After any message Dask waits 10 ms, which would hold up a small job's next step.
                is_small = self._cluster.embedded and call.result_bytes < MIB
                asyncio.get_running_loop().call_later(0.02 if is_small else 0, self._release, futures)
                if not (address and isinstance(outcome.error, _WORKERS_FAULT)) or len(failures) == _RETRIES:
                    return outcome
                failures.append(outcome)
                avoided.add(address)
                self._bench({address})
        finally:
            for attempt, futures in tries.items():
                attempt.cancel()
                self._release(futures)
            self._release([] if call.needs is None else [call.needs])

    def _submit(self, call: Call, workers: list[str]) -> list[Any]:
        """The task, and the one that makes its brief."""
        placing: Json = {"pure": False, "fifo_timeout": "0 ms"}
        if not self._cluster.embedded:
            placing |= {"workers": workers, "retries": _RETRIES}
        key, needed = f"qem-{call.name}-{uuid.uuid4().hex}", [] if call.needs is None else [call.needs]
        futures = [
            self._client.submit(_Task(call, self.crew.backend), *needed, key=(key, call.label), **placing)
        ]
        if call.brief:
            key = f"qem-measure-{uuid.uuid4().hex}"
            futures.append(
                self._client.submit(
                    _briefly, call.brief, futures[0], key=(key, call.label), priority=1, **placing
                )
            )
        return futures

    async def _fetch(self, call: Call, future: Any) -> tuple[Outcome, str]:
        """Also the address of the worker, if it is one of several."""
        # Dask serves the fetches of one moment together, so cancelling one would cancel them all.
        if self._cluster.embedded:
            return await asyncio.shield(self._client.gather(future, direct=True)), ""
        if error := await future.exception():
            cause = f"The task for {call.label} failed on every try: {reason(error)}."
            advice = "Check the logs and memory limits, and that the scheduler has qem_dask too."
            return Outcome(error=WorkerError(f"{cause} {advice}")), ""
        address = next(iter((await self._client.who_has([future])).get(future.key, ())), "")
        outcome = await asyncio.shield(self._gather_alone(future, address))
        if address and isinstance(outcome.error, _WORKERS_FAULT | OutputError):
            first, *rest = outcome.error.args
            outcome = Outcome(error=type(outcome.error)(f"On worker {address}: {first}", *rest))
        return outcome, address

    async def _gather_alone(self, future: Any, address: str) -> Outcome:
        """Dask joins fetches that start or queue together. A frozen worker would then hold up all."""
        async with self._fetches[address], self._all_fetches:
            async with self._starting_fetch:
                direct = self._cluster.reachable.get(address, False)
                fetch = asyncio.ensure_future(self._client.gather(future, direct=direct))
                for _ in range(3):  # turns of the loop
                    await asyncio.sleep(0)
            outcome: Outcome = await fetch
            return outcome

    async def _holding(self, futures: list[Any]) -> set[str]:
        """The workers that are running these tasks, or have their results."""
        keys = {future.key for future in futures}
        running, finished = await self._client.processing(), await self._client.who_has(futures)
        return {address for address, own in running.items() if keys.intersection(own)}.union(
            *finished.values()
        )

    def _workers(self, avoided: set[str]) -> list[str]:
        allowed = [member.address for member in self.crew.members if member.address not in avoided]
        rested_since = time.monotonic() - _BENCH_SECONDS
        return [
            address for address in allowed if self._benched.get(address, -math.inf) < rested_since
        ] or allowed

    def _bench(self, addresses: set[str]) -> None:
        self._benched |= dict.fromkeys(addresses, time.monotonic())

    def _patience(self, tries: int) -> float | None:
        usual = statistics.median(self._durations) if self._durations else _STALL_SECONDS / 2
        return (
            None
            if self._cluster.embedded
            else max(_STALL_SECONDS, _STALL_FACTOR * usual) * 2.0 ** (tries - 1)
        )

    def _release(self, futures: list[Any]) -> None:
        for future in futures:
            self._kept.discard(future)
            future.release()

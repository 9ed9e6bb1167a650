"""Running tasks as futures inside a window, and handing their results over in order.

A static graph would run ahead of a slow writer without bound, and replay its whole history when a
worker dies. Here each task is pinned to a worker, forgotten as soon as its result is fetched, and
simply run again elsewhere if that worker leaves or stalls: every task gives the same result twice.
"""

import statistics
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dask.sizeof import sizeof

from qem_dask.errors import SourceUnreadableError, WorkerError
from qem_dask.graphs import crew as crews
from qem_dask.graphs.crew import Crew, Member
from qem_dask.graphs.worker_side import Outcome, run_task
from qem_dask.memory import available_memory
from qem_dask.text import reason
from qem_dask.timeline import Timeline

_POLL_SECONDS = 0.1
_MOST_LOSSES = 3
# A task counts as stalled after this long, and this many times the usual duration.
_STALL_SECONDS, _STALL_FACTOR = 5.0, 8
_BENCH_SECONDS = 60  # how long a worker that stalled is passed over


class Call(NamedTuple):
    """`function(backend, timeline, *arguments)` on a worker."""

    name: str  # the dashboard groups tasks by it
    label: str
    function: Callable[..., Any]
    arguments: tuple[object, ...]
    result_bytes: int = 0  # an estimate
    scratch_bytes: int = 0
    prefer: str | None = None  # a worker to queue it on, however busy


class Finished(NamedTuple):
    value: Any
    worker: str


class _Attempt(NamedTuple):
    member: Member
    future: Future[Outcome]
    started: float


@dataclass
class _Job:
    call: Call
    weight: int
    attempts: list[_Attempt] = field(default_factory=list)
    losses: int = 0
    finished: Finished | None = None


class _Task:
    """Opaque to Dask, which would otherwise search the arguments for futures and nested tasks."""

    def __init__(self, call: Call, backend: str) -> None:
        self._parts = (call.function, backend, call.arguments)

    def __call__(self) -> Outcome:
        return run_task(*self._parts)


def run_in_order(crew: Crew, calls: Iterable[Call], timeline: Timeline) -> Generator[Finished, None, None]:
    """Close the generator to cancel what is still running."""
    driver, upcoming = _Driver(crew, timeline), iter(calls)
    try:
        waiting = next(upcoming, None)
        while waiting or driver.window:
            driver.update()
            if driver.window and (finished := driver.window[0].finished):
                driver.window.popleft()
                yield finished
                del finished
            elif waiting and driver.admit(waiting):
                waiting = next(upcoming, None)
            else:
                driver.wait()
    finally:
        for job in driver.window:
            _cancel(job)


def _cancel(job: _Job) -> None:
    for attempt in job.attempts:
        attempt.future.cancel()
    job.attempts.clear()


class _Driver:
    def __init__(self, crew: Crew, timeline: Timeline) -> None:
        self.window: deque[_Job] = deque()
        self._crew, self._cluster, self._timeline = crew, crew.cluster, timeline
        self._memory = available_memory() // 4
        self._underestimate = 1.0
        self._durations: deque[float] = deque(maxlen=32)
        self._benched: dict[str, float] = {}
        self._staffed_at = time.monotonic()

    def admit(self, call: Call) -> bool:
        """The window holds two results for each task running, counted from the oldest not yet taken."""
        weight = int(call.result_bytes * self._underestimate)
        slots = sum(member.slots(call.scratch_bytes + weight) for member in self._crew.members)
        limit = min(2 * slots * call.result_bytes, self._memory)
        held = sum(job.weight for job in self.window)
        if self.window and (len(self.window) >= 2 * slots or held + weight > limit):
            return False
        self.window.append(_Job(call, weight))
        self._dispatch(self.window[-1])
        return True

    def update(self) -> None:
        if self._cluster.stopping.is_set():
            raise KeyboardInterrupt
        self._crew.refresh()
        if self._crew.members:
            self._staffed_at = time.monotonic()
        elif time.monotonic() - self._staffed_at > 2 * crews.WAIT_FOR_WORKERS_SECONDS:
            raise WorkerError(
                "Every worker has left the Dask cluster. Start some, then run the same command."
            )
        for job in self.window:
            if not job.finished:
                self._collect(job)
        for job in self.window:
            if not job.finished:
                self._dispatch(job)

    def wait(self) -> None:
        with self._cluster.changed:
            if not any(attempt.future.done() for job in self.window for attempt in job.attempts):
                self._cluster.changed.wait(_POLL_SECONDS)

    def _collect(self, job: _Job) -> None:
        for attempt in list(job.attempts):
            if attempt.future.done() and not attempt.future.cancelled() and not attempt.future.exception():
                self._finish(job, attempt)
                return
            if attempt.future.done() or not self._crew.is_present(attempt.member.address):
                self._give_up(job, attempt)

    def _finish(self, job: _Job, attempt: _Attempt) -> None:
        value, error, intervals = attempt.future.result()
        address = attempt.member.address
        if isinstance(error, WorkerError | SourceUnreadableError) and not self._cluster.embedded:
            raise type(error)(f"On worker {address}: {error}")
        if error:
            raise error
        job.finished = Finished(value, address)
        self._timeline.extend(intervals)
        self._crew.backends_used.add(attempt.member.backend)
        self._durations.append(time.monotonic() - attempt.started)
        if job.call.result_bytes:
            job.weight = sizeof(value)
            self._underestimate = max(self._underestimate, job.weight / job.call.result_bytes)
        _cancel(job)

    def _give_up(self, job: _Job, attempt: _Attempt) -> None:
        attempt.future.cancel()
        job.attempts.remove(attempt)
        job.losses += 1
        error = CancelledError("it left") if attempt.future.cancelled() else attempt.future.exception()
        assert error
        if self._cluster.embedded:
            raise error  # a bug: expected errors come back as values
        if self._cluster.client.status != "running":
            raise self._cluster.lost(error)
        if job.losses > _MOST_LOSSES:
            raise WorkerError(
                f"The task for {job.call.label} failed {job.losses} times, "
                f"last on worker {attempt.member.address}: "
                f"{reason(error)}. Check the logs and memory limits, and that the scheduler has qem_dask too."
            ) from error

    def _dispatch(self, job: _Job) -> None:
        now, members = time.monotonic(), self._crew.members
        if job.attempts:
            if len(members) < 2 or now - job.attempts[-1].started < self._stall_seconds():
                return
            self._benched |= {attempt.member.address: now for attempt in job.attempts}
            members = [
                m for m in members if all(m.address != attempt.member.address for attempt in job.attempts)
            ]
        rested = [m for m in members if now - self._benched.get(m.address, -_BENCH_SECONDS) >= _BENCH_SECONDS]
        preferred = [member for member in rested if member.address == job.call.prefer]
        with self._cluster.changed:
            task_bytes, busy = job.call.scratch_bytes + job.weight, self._cluster.busy
            loads = {
                member: busy[member.address] / member.slots(task_bytes)
                for member in preferred or rested or members
            }
            member = min(loads, key=loads.__getitem__, default=None)
            if member is None or (loads[member] >= 1 and not job.attempts and not job.call.prefer):
                return
            busy[member.address] += 1
        future = self._cluster.start(self._attempt(job.call, member))
        future.add_done_callback(lambda _: self._free_slot(member.address))
        job.attempts.append(_Attempt(member, future, now))

    def _stall_seconds(self) -> float:
        usual = statistics.median(self._durations) if self._durations else _STALL_SECONDS / 2
        return max(_STALL_SECONDS, _STALL_FACTOR * usual)

    def _free_slot(self, address: str) -> None:
        with self._cluster.changed:
            self._cluster.busy[address] -= 1
            self._cluster.changed.notify_all()

    async def _attempt(self, call: Call, member: Member) -> Outcome:
        client = self._cluster.client
        key = (f"qem-{call.name}-{uuid.uuid4().hex}", call.label)
        future = client.submit(_Task(call, member.backend), key=key, workers=[member.address], pure=False)
        try:
            outcome: Outcome = await client.gather(future, direct=True)
            return Outcome(*outcome)
        finally:
            future.release()

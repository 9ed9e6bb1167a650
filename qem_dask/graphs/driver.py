"""Running tasks as futures inside a window, and handing their results over in order.

A static graph would run ahead of a slow writer without bound, and replay its whole history when a
worker dies. Here each task is pinned to a worker, forgotten as soon as its result is fetched, and
simply run again elsewhere if that worker leaves or stalls: every task gives the same result twice.
"""

import math
import statistics
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dask.sizeof import sizeof

from qem_dask.errors import OutputError, SourceUnreadableError, WorkerError
from qem_dask.graphs import crew as crews
from qem_dask.graphs.cluster import POLL_SECONDS
from qem_dask.graphs.crew import Crew, Member
from qem_dask.graphs.worker_side import Outcome, run_task
from qem_dask.memory import available_memory
from qem_dask.text import reason
from qem_dask.timeline import Timeline

_MOST_LOSSES = 3
# A task counts as stalled after this long, and this many times the usual duration.
_STALL_SECONDS, _STALL_FACTOR = 5.0, 8
_BENCH_SECONDS = 60  # how long a worker that stalled is passed over
_HUNG_SECONDS = 900  # with no task finishing anywhere, the run ends instead of hanging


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


class _Submission(NamedTuple):
    member: Member
    future: Future[Outcome]
    started: float


@dataclass
class _Job:
    call: Call
    weight: int
    submissions: list[_Submission] = field(default_factory=list)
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
            has_result = bool(driver.window and driver.window[0].finished)
            if has_result:
                yield driver.take()
            # One in for each one out, or workers would idle while a slow writer empties the window.
            if waiting and driver.admit(waiting):
                driver.update()  # start it now: the next call may be long in coming
                waiting = next(upcoming, None)
            elif not has_result:
                driver.wait()
    finally:
        for job in driver.window:
            _cancel(job)


def _cancel(job: _Job) -> None:
    for submission in job.submissions:
        submission.future.cancel()
    job.submissions.clear()


class _Driver:
    def __init__(self, crew: Crew, timeline: Timeline) -> None:
        self.window: deque[_Job] = deque()
        self._crew, self._cluster, self._timeline = crew, crew.cluster, timeline
        self._memory = available_memory() // 4
        self._underestimate, self._largest_estimate = 1.0, 0
        self._durations: deque[float] = deque(maxlen=32)
        self._benched: dict[str, float] = {}
        self._members: list[Member] = []
        self._staffed_at = self._progressed_at = time.monotonic()
        self._tasks_ended = 0

    def admit(self, call: Call) -> bool:
        """The window holds two results for each task running, counted from the oldest not yet taken."""
        weight = int(call.result_bytes * self._underestimate)
        slots = sum(member.slots(call.scratch_bytes + weight) for member in self._members)
        self._largest_estimate = max(self._largest_estimate, call.result_bytes)
        limit = min(2 * slots * self._largest_estimate, self._memory)
        held = sum(job.weight for job in self.window)
        if self.window and (len(self.window) >= 2 * slots or held + weight > limit):
            return False
        self.window.append(_Job(call, weight))
        self._progressed_at = time.monotonic()
        return True

    def take(self) -> Finished:
        finished = self.window.popleft().finished
        assert finished
        return finished

    def update(self) -> None:
        self._tasks_ended = self._cluster.tasks_ended
        self._crew.refresh()
        self._members = self._crew.members
        for job in self.window:
            self._collect(job)
        now, has_room = time.monotonic(), True
        self._check_progress(now)
        stalled_before = now - self._stall_seconds()
        for job in self.window:
            if job.submissions:
                if job.submissions[-1].started < stalled_before and len(self._members) > 1:
                    self._benched |= {submission.member.address: now for submission in job.submissions}
                    self._dispatch(job, now)
            elif not job.finished and has_room:
                has_room = self._dispatch(job, now)

    def wait(self) -> None:
        with self._cluster.changed:
            if self._cluster.tasks_ended == self._tasks_ended:
                self._cluster.changed.wait(POLL_SECONDS)

    def _check_progress(self, now: float) -> None:
        if self._members:
            self._staffed_at = now
        elif now - self._staffed_at > 2 * crews.WAIT_FOR_WORKERS_SECONDS:
            raise WorkerError(
                "Every worker has left the Dask cluster. Start some, then run the same command."
            )
        if self._cluster.embedded or not self.window or not self.window[0].submissions:
            return
        oldest = self.window[0].submissions[0]
        if now - max(oldest.started, self._progressed_at) > _HUNG_SECONDS:
            raise WorkerError(
                f"No task has finished for {_HUNG_SECONDS / 60:.0f} minutes, and worker "
                f"{oldest.member.address} still has {self.window[0].call.label}. "
                "Check its log and its memory limit, then run the same command."
            )

    def _collect(self, job: _Job) -> None:
        for submission in list(job.submissions):
            future = submission.future
            if future.done() and not future.cancelled() and not future.exception():
                self._finish(job, submission)
                return
            if future.done() or not self._crew.is_present(submission.member.address):
                self._give_up(job, submission)

    def _finish(self, job: _Job, submission: _Submission) -> None:
        value, error, intervals = submission.future.result()
        address = submission.member.address
        depends_on_host = isinstance(error, WorkerError | SourceUnreadableError | OutputError)
        if error and depends_on_host and not self._cluster.embedded:
            raise type(error)(f"On worker {address}: {error}")
        if error:
            raise error
        job.finished = Finished(value, address)
        self._timeline.extend(intervals)
        self._crew.backends_used.add(submission.member.backend)
        self._progressed_at = time.monotonic()
        self._durations.append(self._progressed_at - submission.started)
        if job.call.result_bytes:
            job.weight = sizeof(value)
            self._underestimate = max(self._underestimate, job.weight / job.call.result_bytes)
        _cancel(job)

    def _give_up(self, job: _Job, submission: _Submission) -> None:
        error = None if submission.future.cancel() else submission.future.exception()
        job.submissions.remove(submission)
        job.losses += 1
        self._benched[submission.member.address] = time.monotonic()
        if error and self._cluster.embedded:
            raise error  # a bug: expected errors come back as values
        self._cluster.check_running()
        if job.losses > _MOST_LOSSES:
            raise WorkerError(
                f"The task for {job.call.label} failed {job.losses} times, last on worker "
                f"{submission.member.address}: {reason(error) if error else 'it left'}. "
                "Check the logs and memory limits, and that the scheduler has qem_dask too."
            ) from error

    def _dispatch(self, job: _Job, now: float) -> bool:
        """Submit it to the least busy worker that does not have it yet, unless there is no room."""
        trying = {submission.member.address for submission in job.submissions}
        members = [member for member in self._members if member.address not in trying]
        rested = [m for m in members if now - self._benched.get(m.address, -math.inf) >= _BENCH_SECONDS]
        preferred = [member for member in rested if member.address == job.call.prefer]
        with self._cluster.changed:
            task_bytes, busy = job.call.scratch_bytes + job.weight, self._cluster.busy
            loads = {
                member: busy[member.address] / member.slots(task_bytes)
                for member in preferred or rested or members
            }
            member = min(loads, key=loads.__getitem__, default=None)
            if member is None or (loads[member] >= 1 and not job.submissions and not job.call.prefer):
                return False
            busy[member.address] += 1
        key = (f"qem-{job.call.name}-{uuid.uuid4().hex}", job.call.label)
        task = _Task(job.call, member.backend)
        future = self._cluster.start(self._cluster.compute_on(member.address, key, task))
        future.add_done_callback(lambda _: self._free_slot(member.address))
        job.submissions.append(_Submission(member, future, now))
        return True

    def _stall_seconds(self) -> float:
        usual = statistics.median(self._durations) if self._durations else _STALL_SECONDS / 2
        return max(_STALL_SECONDS, _STALL_FACTOR * usual)

    def _free_slot(self, address: str) -> None:
        with self._cluster.changed:
            self._cluster.busy[address] -= 1
            self._cluster.tasks_ended += 1
            self._cluster.changed.notify_all()

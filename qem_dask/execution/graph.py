"""The tasks of a graph: what each needs, where it may run, how it runs, and the object that several share."""

import sys
import threading
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, Protocol

from dask.base import annotate
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef

from qem_dask.backends.choice import get_backend, on_backend
from qem_dask.codecs.kernels import DoesNotFitError
from qem_dask.errors import QemError, UsageError, WorkerError
from qem_dask.util.memory import available_memory
from qem_dask.util.progress import Interval, recording
from qem_dask.util.text import reason
from qem_dask.util.threads import Budget, per_process, taking_a_ticket

Key = tuple[str, int]  # a task's name, and its number among those of that name
# The tasks on a device that are running in this process, with when each began.
running: dict[object, float] = {}
_LINGER_SECONDS = 60


def worker_address() -> str:
    """Return the address of the cluster's worker that runs this task. It is empty anywhere else."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return str(distributed.get_worker().address)
    return ""


class Place(Enum):
    """The workers of a cluster that may run a task."""

    ANY = auto()
    SEES_OUTPUT = auto()
    HOME = auto()  # one worker, the same for the whole graph, that sees the output


class Marker(Enum):
    """Arguments of a step that each `Attempt` fills in."""

    # Becomes True if an earlier attempt had its home on a worker that was then excluded.
    HOME_HAS_MOVED = auto()


class Step(NamedTuple):
    """A task that calls `function(*arguments, *outcomes)`, with the `Outcome` of each task that it `needs`.

    With a `backend`, the task works on a device, and the function gets that `Backend` first. Any other
    function may return a whole `Outcome` in place of a value.
    """

    function: Callable[..., Any]
    arguments: tuple[object, ...] = ()
    needs: Sequence[Key] = ()
    place: Place = Place.ANY
    backend: str | None = None
    scratch_bytes: int = 0
    is_wanted: bool = False  # the caller gets its value
    is_wide: bool = False  # without a GPU, it spreads its work over this process's cores by itself


class Outcome(NamedTuple):
    """What a task returns. An error travels as a value, down to the task or the caller that cleans up."""

    value: Any = None
    error: Exception | None = None
    worker: str = ""  # where it ran, or where the error arose
    backend: str = ""
    seconds: float = 0  # on a device: its own, or the longest of the tasks that it needed
    intervals: Sequence[Interval] = ()
    warnings: Sequence[str] = ()


class Graph:
    """Steps under their keys, in an order in which each follows all that it needs."""

    def __init__(self) -> None:
        self.steps: dict[Key, Step] = {}
        # Called at home if the graph is given up, with the kind of error. It returns a note for that error.
        self.clean_up: Callable[[type[BaseException]], str | None] | None = None
        self._counts = Counter[str]()

    def add(self, name: str, step: Step) -> Key:
        key = name, self._counts[name]
        self._counts[name] += 1
        self.steps[key] = step
        return key

    @property
    def wanted(self) -> list[Key]:
        return [key for key, step in self.steps.items() if step.is_wanted]


class Attempt:
    """A graph as Dask tasks.

    Each attempt has keys of its own, since Dask would hand a second run the results of the first.
    """

    def __init__(
        self,
        graph: Graph,
        home: str = "",
        *,
        home_has_moved: bool = False,
        guard: Callable[[], None] | None = None,
    ) -> None:
        """Make the tasks. `home` is a worker's address. `guard` runs before each task on a device."""
        self.graph, self.token = graph, uuid.uuid4().hex
        self._home, self._home_has_moved, self._guard = home, home_has_moved, guard
        self.tasks = {self.dask_key(key): self._task(key, step) for key, step in graph.steps.items()}

    def dask_key(self, key: Key) -> tuple[str, int]:
        return f"{key[0]}-{self.token}", key[1]

    def placed(self, workers: Mapping[Key, list[str]], *, is_strict: bool) -> HighLevelGraph:
        """Annotate each task with the workers that may run it. Those at home go first, to free memory."""
        addresses = {self.dask_key(key): allowed for key, allowed in workers.items()}
        steps = self.graph.steps.items()
        priorities = {self.dask_key(key): int(step.place is Place.HOME) for key, step in steps}
        annotations = {"workers": addresses.get, "priority": priorities.get} if workers else {}
        with annotate(**annotations, allow_other_workers=not is_strict):
            layer = MaterializedLayer(self.tasks)
        return HighLevelGraph({self.token: layer}, {self.token: set()})

    def delayed(
        self, workers: Mapping[Key, list[str]], conclude: Callable[..., Any], given: Delayed | None = None
    ) -> Delayed:
        """Wrap the graph as a `Delayed`, whose value is `conclude(run_last_task, outcomes_that_it_needs)`.

        The first task receives the value of `given`, as the outcome of a task that it needs.
        """
        (first, *_, last), tasks = map(self.dask_key, self.graph.steps), self.tasks
        tasks[last] = Task(last, partial(_concluded, conclude, tasks[last].func), *tasks[last].args)
        if given is not None:
            tasks[first] = Task(first, partial(_with_given, tasks[first].func), TaskRef(given.key))
        layer = self.placed(workers, is_strict=False).layers[self.token]
        dependencies: list[Any] = [] if given is None else [given]
        return Delayed(
            last, HighLevelGraph.from_collections(self.token, layer, dependencies), layer=self.token
        )

    def _task(self, key: Key, step: Step) -> Task:
        arguments = tuple(
            self._home_has_moved if each is Marker.HOME_HAS_MOVED else each for each in step.arguments
        )
        function = (
            partial(_guarded, self._guard, step.function) if self._guard and step.backend else step.function
        )
        # Wrapped, since Dask would search bare arguments for tasks and keys.
        call = partial(run_step, step._replace(function=function, arguments=arguments, needs=()), self._home)
        return Task(self.dask_key(key), call, *(TaskRef(self.dask_key(each)) for each in step.needs))


def _guarded(guard: Callable[[], None], function: Callable[..., Any], *arguments: object) -> Any:
    guard()
    return function(*arguments)


def _concluded(conclude: Callable[..., Any], last_task: Callable[..., Outcome], *needed: Outcome) -> Any:
    return conclude(partial(last_task, *needed), needed)


def _with_given(first_task: Callable[..., Outcome], given: object) -> Outcome:
    return first_task(Outcome(given))


def run_step(step: Step, home: str, *needed: Outcome) -> Outcome:
    """Run one task, unless one that it needs has failed. Any task may run twice, with the same result."""
    if failed := next((each for each in needed if each.error), None):
        return Outcome(error=failed.error, worker=failed.worker)
    address = worker_address()
    try:
        if step.backend:
            could_block_home = bool(home) and address == home and step.place is Place.ANY
            with _outside_thread_pool() if could_block_home else nullcontext():
                return _run_on_device(step, needed)._replace(worker=address)
        seconds = max((each.seconds for each in needed), default=0)
        result = step.function(*step.arguments, *needed)
        outcome = result if isinstance(result, Outcome) else Outcome(result)
        return outcome._replace(worker=outcome.worker or address, seconds=seconds)
    except (QemError, DoesNotFitError) as expected:
        expected.__cause__ = expected.__context__ = None  # their frames hold buffers
        error: Exception = expected.with_traceback(None)
    except KeyboardInterrupt:
        if not address:
            raise
        # The sink was closed while this task ran. Dask would end the worker for a KeyboardInterrupt.
        error = WorkerError("The conversion was given up. Run the same command again.")
    except MemoryError:
        error = WorkerError("A worker ran out of memory. Free some, or use fewer threads.")
    except Exception as unexpected:
        failure = f"A task failed with {type(unexpected).__name__}: {reason(unexpected)}. Check its log."
        error = WorkerError(failure) if address else unexpected
    return Outcome(error=error, worker=address)


def _run_on_device(step: Step, needed: Sequence[Outcome]) -> Outcome:
    assert step.backend
    warnings: list[str] = []
    with taking_a_ticket(), _scratch_memory().holding(step.scratch_bytes), recording() as timeline:
        running[task := object()] = began = time.monotonic()
        try:
            value, name = on_backend(
                get_backend(step.backend, any_gpu=True),
                step.backend,
                lambda backend: (step.function(backend, *step.arguments, *needed), backend.name),
                warnings.append,
            )
        finally:
            del running[task]
    return Outcome(
        value, backend=name, seconds=time.monotonic() - began, intervals=timeline, warnings=warnings
    )


@contextmanager
def _outside_thread_pool() -> Iterator[None]:
    """Give a cluster worker's thread back, so that the sink's short tasks never wait behind a long one."""
    from distributed import get_worker, secede

    secede()
    with _cores(get_worker().state.nthreads):
        yield


@per_process
def _cores(count: int) -> threading.Semaphore:
    return threading.Semaphore(count)


@per_process
def _scratch_memory() -> Budget:
    return Budget(lambda: available_memory() * 3 // 4)


class Closable(Protocol):
    @property
    def is_given_up(self) -> bool: ...

    def close(self, cause: type[BaseException] | None) -> str | None: ...


class Handle:
    """Refers to a live object, such as an open file, that the tasks of a graph share on one worker.

    A handle is the result of the task that makes the object. Once Dask drops that result, the object is
    closed. So nothing stays open or locked after a graph is cancelled or its caller is killed.
    """

    def __init__(self, token: str, address: str, target: Closable | None = None) -> None:
        self._token, self._address, self._target = token, address, target
        self._lingering: threading.Timer | None = None

    @classmethod
    def to(cls, token: str, make: Callable[[], Closable]) -> "Handle":
        """Find the object with this token in this process or, if it was given up, make a new one."""
        handle = _handles.get(token)
        if not (handle and handle._target and not handle._target.is_given_up):
            target = make()
            handle = _handles[token] = cls(token, worker_address(), target)
            weakref.finalize(handle, target.close, KeyboardInterrupt)
        return handle

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of the object. If Dask has put this task elsewhere, the call is sent there."""
        if handle := _handles.get(self._token):
            if handle._lingering:
                handle._linger()
            return getattr(handle._target, method)(*arguments)
        if not self._address:
            raise UsageError(
                "This graph needs Dask's threaded scheduler or a cluster, and not a process pool."
            )
        if self._address == worker_address():
            raise WorkerError("Dask has dropped the open output. Run again.")
        from distributed import worker_client

        with worker_client() as client:
            (sent,) = client.scatter([arguments], workers=[self._address], hash=False)
            return client.submit(_call, self, method, sent, workers=[self._address], pure=False).result()

    def __reduce__(self) -> tuple[object, tuple[str, str]]:
        if self._target:
            self._linger()  # Dask may be about to keep only the copy: on another worker, or spilled to disk
        return Handle, (self._token, self._address)

    def _linger(self) -> None:
        earlier, self._lingering = self._lingering, threading.Timer(_LINGER_SECONDS, self._let_go)
        self._lingering.daemon = True
        self._lingering.start()
        if earlier:
            earlier.cancel()

    def _let_go(self) -> None:
        self._lingering = None


_handles: weakref.WeakValueDictionary[str, Handle] = weakref.WeakValueDictionary()


def _call(handle: Handle, method: str, arguments: tuple[object, ...]) -> Any:
    return handle.call(method, *arguments)


def close_here(token: str, cause: type[BaseException]) -> str | None:
    """Close the object with this token, if this process has it. Returns its note for the error."""
    handle = _handles.get(token)
    return handle._target.close(cause) if handle and handle._target else None

"""Finding the backends that work in this process, and falling back to the CPU when a GPU has no room."""

import itertools
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from qem_dask.backends import Kind, check_backend_name, is_automatic, kinds, kinds_for
from qem_dask.backends.backend import Backend
from qem_dask.backends.self_test import check_round_trip, compare_with_cpu
from qem_dask.errors import GpuError, GpuMemoryError, WorkerError
from qem_dask.util.text import reason, size_text
from qem_dask.util.threads import Result, per_process

_rotation = itertools.count()


class Choice(NamedTuple):
    """The backends that a name stands for here, and a warning if a better one had to be passed over."""

    backends: list[Backend]  # one for each device
    warning: str | None = None

    @property
    def gpus(self) -> int:
        return sum(backend.is_gpu for backend in self.backends)


def choose_backend(name: str) -> Choice:
    """Find the backends for a name. `auto` falls back; any other name raises if it cannot work."""
    check_backend_name(name)
    passed_over = None
    for kind in kinds_for(name):
        backends, problem = _present(kind, "auto" if is_automatic(name) else name)
        if is_automatic(name) and backends:
            free = backends[0].free_memory
            backends = [backend for backend in backends if backend.has_room()]
            if not backends:
                # Another kind would find the same GPU, and might not know that it is full.
                passed_over = f"it has only {size_text(free)} of memory free"
                backends = [get_backend("cpu")]
        if backends:
            return Choice(backends, _warning(passed_over, backends[0]) if passed_over else None)
        passed_over = passed_over or problem
    raise WorkerError(
        f"The {name} backend cannot run: {passed_over or 'no GPU was found'}. Use --backend cpu."
    )


def _warning(problem: str, instead: Backend) -> str:
    if instead.is_gpu:
        return f"A faster backend cannot run: {problem}. Using {instead.name}."
    return f"A GPU is present but unusable: {problem}. Using the CPU."


def get_backend(name: str, *, any_gpu: bool = False) -> Backend:
    """Return one backend: that of the user's current GPU or, with `any_gpu`, each GPU's by rotation."""
    backends = choose_backend(name).backends
    if any_gpu:
        return backends[next(_rotation) % len(backends)]
    return next((backend for backend in backends if backend.is_current()), backends[0])


def working_backends(kind: Kind) -> tuple[list[Backend], str | None]:
    """Return the working backends of a kind, and why a device that is present has none."""
    return _present(kind, kind.names[0])


def array_backend(preferred: Backend | None) -> Backend:
    """Return a backend that can put frames in a CuPy array: `preferred`, if it can."""
    for kind in kinds():
        if kind.gives_arrays and (backends := working_backends(kind)[0]):
            return preferred if preferred and preferred in backends else get_backend(kind.names[0])
    raise WorkerError(
        "device=True gives a CuPy array, so it needs an NVIDIA GPU and CuPy. "
        "Leave it out to get a NumPy array."
    )


def on_backend(
    backend: Backend, asked: str, work: Callable[[Backend], Result], warn: Callable[[str], None]
) -> Result:
    """Call `work(backend)`. Under `auto`, repeat the call on the CPU if the GPU runs out of memory."""
    try:
        return work(backend)
    except GpuMemoryError as error:
        if not is_automatic(asked):
            raise
        warn(f"{error.args[0]} Using the CPU.")
    return work(get_backend("cpu"))


def release_backends(*, host: bool) -> None:
    """Free the scratch memory of every running backend: on its device, and on the host if asked."""
    for backend in running_backends():
        with suppress(WorkerError):  # a GPU that has failed has said so
            backend.release(host=host)


@per_process
def running_backends() -> list[Backend]:
    """Return the list of backends that this process has started."""
    return []


@per_process
def _present(kind: Kind, name: str) -> tuple[list[Backend], str | None]:
    """Start every device of a kind. Return the working backends, and why a device failed to start."""
    try:
        devices = kind.find(name)
    except Exception as error:  # drivers and their bindings raise many kinds
        return [], _problem(error)
    backends = []
    problem = None
    for device in devices:
        try:
            backends.append(_started(kind, device))
        except Exception as error:
            problem = _problem(error)
    return backends, problem


def _problem(error: Exception) -> str:
    text = str(error.args[0]) if isinstance(error, GpuError) else reason(error)
    return text.strip().rstrip(".")


@per_process
def _started(kind: Kind, device: Hashable) -> Backend:
    """Start one device, and test it if it is a GPU."""
    backend = Backend(kind.start(device))
    if kind.has_many_drivers:
        compare_with_cpu(backend, get_backend("cpu"))
    elif backend.is_gpu:
        check_round_trip(backend)
    running_backends().append(backend)
    return backend

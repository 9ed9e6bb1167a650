"""Finding the backends that work in this process, and turning to the CPU when a GPU has no room."""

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

_turns = itertools.count()


class Choice(NamedTuple):
    backends: list[Backend]  # one for each device
    warning: str | None = None

    @property
    def gpus(self) -> int:
        return sum(backend.is_gpu for backend in self.backends)


def choose_backend(name: str) -> Choice:
    """Settle `auto`, and refuse any other name where it cannot work."""
    check_backend_name(name)
    passed_over = None
    for kind in kinds_for(name):
        backends, problem = _present(kind, "auto" if is_automatic(name) else name)
        if is_automatic(name) and backends:
            free = size_text(backends[0].free_memory)
            if not (backends := [backend for backend in backends if backend.has_room()]):
                # Another kind would find the same GPU, and might not know that it is full.
                passed_over, backends = f"it has only {free} of memory free", [get_backend("cpu")]
        if backends:
            return Choice(backends, passed_over and _warning(passed_over, backends[0]))
        passed_over = passed_over or problem
    raise WorkerError(
        f"The {name} backend cannot run: {passed_over or 'no GPU was found'}. Use --backend cpu."
    )


def _warning(problem: str, instead: Backend) -> str:
    if instead.is_gpu:
        return f"A faster backend cannot run: {problem}. Using {instead.name}."
    return f"A GPU is present but unusable: {problem}. Using the CPU."


def get_backend(name: str, *, any_gpu: bool = False) -> Backend:
    """It has the GPU that the user's code has chosen or, with `any_gpu`, each in turn."""
    backends = choose_backend(name).backends
    if any_gpu:
        return backends[next(_turns) % len(backends)]
    return next((backend for backend in backends if backend.is_current()), backends[0])


def working_backends(kind: Kind) -> tuple[list[Backend], str | None]:
    """Those that naming it would give, and why a device that is present is not among them."""
    return _present(kind, kind.names[0])


def array_backend(preferred: Backend | None) -> Backend:
    """One that can put frames in a CuPy array."""
    for kind in (kind for kind in kinds() if kind.gives_arrays):
        if backends := working_backends(kind)[0]:
            return preferred if preferred and preferred in backends else get_backend(kind.names[0])
    raise WorkerError(
        "device=True gives a CuPy array, so it needs an NVIDIA GPU and CuPy. "
        "Leave it out to get a NumPy array."
    )


def on_backend(
    backend: Backend, asked: str, work: Callable[[Backend], Result], warn: Callable[[str], None]
) -> Result:
    """Under `auto`, work for which a GPU has too little memory is done again on the CPU."""
    try:
        return work(backend)
    except GpuMemoryError as error:
        if not is_automatic(asked):
            raise
        warn(f"{error.args[0]} Using the CPU.")
    return work(get_backend("cpu"))


def release_backends(*, host: bool) -> None:
    for backend in running_backends():
        with suppress(WorkerError):  # a GPU that has failed has said so
            backend.release(host=host)


@per_process
def running_backends() -> list[Backend]:
    return []


@per_process
def _present(kind: Kind, name: str) -> tuple[list[Backend], str | None]:
    """The devices that work, and why one that is present does not."""
    backends, problem = [], None
    try:
        devices = kind.find(name)
    except Exception as error:  # drivers and their bindings raise many kinds
        return [], _problem(error)
    for device in devices:
        try:
            backends.append(_started(kind, device))
        except Exception as error:
            problem = _problem(error)
    return backends, problem


def _problem(error: Exception) -> str:
    return (str(error.args[0]) if isinstance(error, GpuError) else reason(error)).strip().rstrip(".")


@per_process
def _started(kind: Kind, device: Hashable) -> Backend:
    backend = Backend(kind.start(device))
    if kind.has_many_drivers:
        compare_with_cpu(backend, get_backend("cpu"))
    elif backend.is_gpu:
        check_round_trip(backend)
    running_backends().append(backend)
    return backend

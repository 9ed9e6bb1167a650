"""What the steps of one call share: where its tasks run, its progress bars and its warnings."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from qem_dask.backends import check_backend_name, name_for_checks
from qem_dask.errors import OtherFilesError, UsageError
from qem_dask.execution.graph import worker_address
from qem_dask.execution.workers import LocalWorkers, Workers
from qem_dask.storage.files import FileStamp
from qem_dask.util.progress import Progress
from qem_dask.util.text import warn_user

if TYPE_CHECKING:
    from qem_dask.execution.connecting import Cluster
# A forked child inherits its parent's default client, but not the thread that makes it work.
_inherited_clients: list[object] = []


class Readable(Protocol):
    """What a run needs to know of a source."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, int, int, int]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def reader(self) -> Any: ...

    @property
    def file_stamps(self) -> list[FileStamp]: ...


@dataclass
class Run:
    """The state of one call of a public function."""

    backend: str
    cluster: "Cluster | None" = None  # without one, this process does the work
    progress: Progress = field(default_factory=lambda: Progress(shown=False))
    warnings: list[str] = field(default_factory=list)
    is_quiet: bool = False  # warnings are only collected, since this is a task's run
    stopping: threading.Event = field(default_factory=threading.Event)  # Ctrl-C reaches only the main thread
    scratch: Path | None = None  # a folder that may have more room than the system's
    checks_here: bool = False  # only this process's CPU may be trusted to compare

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            if not self.is_quiet:
                warn_user(message)

    def check_running(self) -> None:
        if self.stopping.is_set():
            raise KeyboardInterrupt

    def checker(self, backend: str) -> str:
        """Choose the backend that compares a copy with its source, where `backend` does the other work."""
        return "cpu" if self.checks_here else name_for_checks(backend)

    @contextmanager
    def workers(
        self,
        sources: Sequence[Readable],
        output: Path | None = None,
        *,
        or_here: bool = False,
        is_check: bool = False,
    ) -> Iterator[Workers]:
        """Gather the workers that see the sources as this process does.

        A worker that sees other files is an error, unless `or_here` lets this process do the work instead.
        This process also does the work if no worker sees the folder of `output`. `is_check` marks work that
        only compares.
        """
        is_local = any(source.reader.is_local for source in sources) or (is_check and self.checks_here)
        with ExitStack() as stack:
            workers, backend = None, self.backend
            if self.cluster and not is_local:
                workers = self._on_cluster(stack, sources, output, or_here=or_here, is_check=is_check)
            if workers is None:
                if self.cluster and backend != "cpu":  # the cluster's kind of GPU need not be here
                    backend = "auto"
                backend = self.checker(backend) if is_check else backend
                workers = stack.enter_context(LocalWorkers(backend, self.stopping, self.warn))
            for source in sources:
                if source.reader.is_scattered:
                    self._gather(source, stack)
            yield workers

    def _on_cluster(
        self,
        stack: ExitStack,
        sources: Sequence[Readable],
        output: Path | None,
        *,
        or_here: bool,
        is_check: bool,
    ) -> Workers | None:
        from qem_dask.execution.cluster import ClusterWorkers

        assert self.cluster
        backend = self.checker(self.backend) if is_check else self.backend
        expected = [each for source in sources for each in source.file_stamps]
        folder = output.parent if output else None
        try:
            workers = ClusterWorkers(self.cluster, backend, self.stopping, self.warn, expected, folder)
            if any(worker.sees_output for worker in stack.enter_context(workers).members):
                return workers
            problem = f"No worker of the cluster can write to {folder}."
        except OtherFilesError as error:
            if not or_here:
                raise
            problem = error.args[0]
        self.warn(f"{problem} This host does the work instead.")
        return None

    def _gather(self, source: Readable, stack: ExitStack) -> None:
        """Rearrange a source that is stored detector-first, until `stack` closes."""

        def step(frames: int) -> None:
            self.check_running()
            advance(frames)

        with self.progress.task("Rearranging", Path(source.name).name, source) as advance:
            stack.enter_context(source.reader.staged(self.scratch, step, self.warn))


@contextmanager
def start_run(
    *,
    backend: str,
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
    local: bool = False,
) -> Iterator[Run]:
    """Start a run on the given cluster, or the notebook's, or in this process. `local` forces the last."""
    check_backend_name(backend)
    if client is not None and scheduler is not None:
        raise UsageError("Give a client or a scheduler address, not both.")
    if client is None and scheduler is None:
        client = active_client()
    with ExitStack() as stack:
        cluster = None
        if not local and (client is not None or scheduler is not None):
            from qem_dask.execution.connecting import connect

            cluster = stack.enter_context(connect(client, scheduler))
        yield Run(backend, cluster, stack.enter_context(Progress(progress)))


def active_client() -> Any:
    """Return the notebook's client, or None. Inside a task there is none: waiting there could deadlock."""
    if (distributed := sys.modules.get("distributed")) and not worker_address():
        with suppress(ValueError):
            client = distributed.default_client()
            return client if is_usable_client(client) else None
    return None


def is_usable_client(client: Any) -> bool:
    """Tell whether an object is a running, synchronous Dask client of this process."""
    distributed = sys.modules.get("distributed")
    if not (distributed and isinstance(client, distributed.Client)):
        return False
    return client.status == "running" and not client.asynchronous and client not in _inherited_clients


def _note_inherited_client() -> None:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            _inherited_clients.append(distributed.default_client())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_inherited_client)

"""What the steps of one call share."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from qem_dask.backends.choice import check_backend_name
from qem_dask.graphs.cluster import Cluster, connect
from qem_dask.graphs.crew import Crew, UnreachableError
from qem_dask.graphs.worker_side import Expectation
from qem_dask.progress import Progress
from qem_dask.sources.files import SourceFile
from qem_dask.text import warn_user
from qem_dask.timeline import Timeline


@dataclass
class Run:
    cluster: Cluster
    backend: str
    progress: Progress
    warnings: list[str] = field(default_factory=list)
    timeline: Timeline = field(default_factory=Timeline)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            warn_user(message)

    def crew(self, files: Sequence[SourceFile], also: Sequence[Expectation] = ()) -> Crew:
        return Crew(self.cluster, self.backend, files, self.warn, also=also)

    @contextmanager
    def crew_that_reaches(
        self, paths: Sequence[Expectation], files: Sequence[SourceFile] = ()
    ) -> Iterator[Crew]:
        """Workers need only the source. If some cannot reach `paths`, this host does the work."""
        with ExitStack() as stack:
            try:
                crew = self.crew(files, paths)
            except UnreachableError as error:
                self.warn(f"{str(error).splitlines()[0]} This host does the work instead.")
                local = stack.enter_context(connect(local=True))
                local.stopping = self.cluster.stopping
                crew = Crew(local, "auto" if self.backend == "cuda" else self.backend, files, self.warn)
            yield crew


@contextmanager
def start_run(
    *,
    backend: str,
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
    local: bool = False,
) -> Iterator[Run]:
    check_backend_name(backend)
    with connect(client, scheduler, local=local) as cluster, Progress(progress) as bars:
        yield Run(cluster, backend, bars)

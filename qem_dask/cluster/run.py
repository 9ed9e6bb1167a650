"""What the steps of one call share, and how its work is cut into tasks."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

from qem_dask.backends import check_backend_name, name_for_checks
from qem_dask.cluster.connecting import Cluster, connect
from qem_dask.cluster.crew import Crew, UnreachableError
from qem_dask.cluster.window import Window
from qem_dask.sources.source import Expectation, Source
from qem_dask.support.memory import MIB
from qem_dask.support.progress import Progress
from qem_dask.support.text import warn_user

# A task should take 0.3 s or more on a core, so that Dask's few milliseconds do not matter.
# A GPU takes a shard or two, and works on their chunks side by side.
_COUNTS = {"cpu": 160_000_000, "gpu": 1_400_000_000}
_RESULT_BYTES = {"cpu": 48 * MIB, "gpu": 128 * MIB}


@dataclass
class Run:
    cluster: Cluster
    backend: str
    progress: Progress
    warnings: list[str] = field(default_factory=list)
    scratch: Path | None = None  # a folder that may have more room than the system's
    checks_here: bool = False  # comparisons are made by this process, on the CPU

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            warn_user(message)

    @contextmanager
    def window(
        self,
        sources: Sequence[Source],
        also: Sequence[Expectation] = (),
        *,
        or_here: bool = False,
        is_check: bool = False,
    ) -> Iterator[Window]:
        """On the workers that see the sources as this host does, and what is in `also`.

        If some do not, it is an error or, with `or_here`, this host does the work. `is_check` is for tasks
        that compare a copy with its source.
        """
        backend, backend_here = self.backend, "cpu" if self.backend == "cpu" else "auto"
        is_local = any(source.reader.is_local for source in sources)
        if is_check and self.checks_here:
            backend, backend_here, is_local = "cpu", "cpu", True
        elif is_check:
            backend, backend_here = name_for_checks(backend), name_for_checks(backend_here)
        expected, crew = [*(each for source in sources for each in source.expectations), *also], None
        with ExitStack() as stack:
            try:
                if self.cluster.embedded or not is_local:
                    crew = stack.enter_context(Crew(self.cluster, backend, expected, self.warn))
            except UnreachableError as error:
                if not or_here:
                    raise
                self.warn(f"{str(error).splitlines()[0]} This host does the work instead.")
            if crew is None:
                here = replace(stack.enter_context(connect(local=True)), stopping=self.cluster.stopping)
                crew = stack.enter_context(Crew(here, backend_here, (), self.warn))
            for source in sources:
                if source.reader.is_scattered:
                    self._gather(source, stack)
            yield stack.enter_context(Window(crew))

    def _gather(self, source: Source, stack: ExitStack) -> None:
        def step(frames: int) -> None:
            self.cluster.check_running()
            advance(frames)

        with self.progress.task("Rearranging", Path(source.name).name, source) as advance:
            stack.enter_context(source.reader.gathered(self.scratch, step, self.warn))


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


def chunks_per_span(
    crew: Crew | None, chunks: int, chunk_counts: int, chunk_bytes: int = 1, *, turns: int = 2
) -> int:
    """A span is the work of one task. It is short enough that each thread, or each GPU, gets `turns`."""
    on_gpu = crew is not None and crew.has_gpus
    takers = sum(member.gpus if on_gpu else member.threads for member in crew.members) if crew else 1
    kind = "gpu" if on_gpu else "cpu"
    fair_share = -(-chunks // (turns * max(takers, 1)))
    return max(min(_COUNTS[kind] // chunk_counts, _RESULT_BYTES[kind] // chunk_bytes, fair_share), 1)


def cut_spans(
    chunks: Sequence[range], longest: int, shard_starts: Sequence[int] = ()
) -> list[Sequence[range]]:
    """Runs of chunks, one for each shard. Tiny shards are joined, and large ones split evenly."""
    cuts = [0]
    for start in (bisect_left(chunks, frame, key=attrgetter("start")) for frame in shard_starts):
        if cuts[-1] + -(-longest // 2) <= start < len(chunks):
            cuts.append(start)
    spans = []
    for start, stop in pairwise([*cuts, len(chunks)]):
        size, parts = stop - start, -(-(stop - start) // longest)
        spans += [chunks[start + size * k // parts : start + size * (k + 1) // parts] for k in range(parts)]
    return spans


def joined(ranges: Sequence[range]) -> range:
    return range(ranges[0].start, ranges[-1].stop)


def label(frames: range) -> str:
    return f"frames {frames.start}-{frames.stop - 1}"

"""Cutting a scan into spans, the unit of work."""

from collections.abc import Sequence
from itertools import pairwise

from qem_dask.graphs.crew import Crew
from qem_dask.memory import MIB

# A task should take 0.3 s or more on a core, so that Dask's few milliseconds do not matter.
# A GPU takes a shard or two, and works on their chunks side by side.
_COUNTS = {"cpu": 160_000_000, "gpu": 1_400_000_000}
_RESULT_BYTES = {"cpu": 48 * MIB, "gpu": 128 * MIB}


def chunks_per_span(
    crew: Crew | None, chunks: int, chunk_counts: int, chunk_bytes: int = 1, *, turns: int = 2
) -> int:
    """Short enough that each thread, or each GPU, gets `turns` tasks."""
    on_gpu = crew is not None and crew.has_gpus
    takers = sum(member.gpus if on_gpu else member.threads for member in crew.members) if crew else 1
    kind = "gpu" if on_gpu else "cpu"
    fair_share = -(-chunks // (turns * max(takers, 1)))
    return max(min(_COUNTS[kind] // chunk_counts, _RESULT_BYTES[kind] // chunk_bytes, fair_share), 1)


def cut_spans(chunks: range, longest: int, shard_starts: Sequence[int] = ()) -> list[range]:
    """Runs of chunks, one for each shard. Tiny shards are joined, and large ones split evenly.

    `shard_starts` are the chunks in which shards begin.
    """
    cuts = [chunks.start]
    for start in shard_starts:
        if cuts[-1] + -(-longest // 2) <= start < chunks.stop:
            cuts.append(start)
    spans = []
    for start, stop in pairwise([*cuts, chunks.stop]):
        parts = -(-(stop - start) // longest)
        spans += [
            range(start + (stop - start) * k // parts, start + (stop - start) * (k + 1) // parts)
            for k in range(parts)
        ]
    return spans

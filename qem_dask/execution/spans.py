"""Cutting a scan into spans. A span is the run of chunks that one task works on."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter

from qem_dask.execution.workers import Worker
from qem_dask.util.memory import MIB

# A task should take 0.3 s or more on a core, so that Dask's few milliseconds do not matter.
# A GPU takes a shard or two, and works on their chunks in parallel.
_COUNTS = {"cpu": 160_000_000, "gpu": 1_400_000_000}
_RESULT_BYTES = {"cpu": 48 * MIB, "gpu": 128 * MIB}


def chunks_per_span(
    workers: Sequence[Worker], chunks: int, chunk_counts: int, chunk_bytes: int = 1, *, turns: int = 2
) -> int:
    """Choose the length of a span: short enough that each thread, or each GPU, gets `turns` of them."""
    gpus = sum(worker.gpus for worker in workers)
    kind, takers = ("gpu", gpus) if gpus else ("cpu", sum(worker.threads for worker in workers))
    fair_share = -(-chunks // (turns * takers))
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

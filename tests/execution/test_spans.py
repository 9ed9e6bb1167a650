"""Cutting the chunks of a scan into the spans that tasks work on."""

import pytest

from qem_dask.execution.workers import cut_spans, joined


@pytest.mark.parametrize(
    ("chunks", "longest", "shard_starts", "expected"),
    [
        (range(15), 6, [0, 5, 10], [range(5), range(5, 10), range(10, 15)]),
        (range(9), 4, [0], [range(3), range(3, 6), range(6, 9)]),
        (range(6), 6, range(7), [range(3), range(3, 6)]),
        (range(7, 10), 6, [0, 5, 10], [range(7, 10)]),
        (range(10, 10), 6, [0, 5, 10], []),
    ],
)
def test_spans_follow_shards_but_are_split_and_joined(chunks, longest, shard_starts, expected):
    spans = cut_spans([range(frame, frame + 1) for frame in chunks], longest, shard_starts)
    assert list(map(joined, spans)) == expected

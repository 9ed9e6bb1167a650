"""Cutting the chunks of a scan into the spans that tasks work on."""

import faults
import pytest
from acquisitions import poisson, write_acquisition

import qem_dask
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


@pytest.mark.parametrize(
    ("backend", "dry", "is_few"), [("boxed", False, True), ("boxed", True, False), ("cpu", False, False)]
)
def test_few_spans_begin_where_one_gpu_feeds_a_disk(pretend_gpu, tmp_path, monkeypatch, backend, dry, is_few):
    faults.shrink(monkeypatch.setattr)
    calls = faults.calls_to(monkeypatch.setattr, "compute")
    qem_dask.convert(write_acquisition(tmp_path, poisson((40, 512, 4, 4))), backend=backend, dry=dry)
    ((_, (_, graph, _)),) = calls
    first = [key for key, step in graph.steps.items() if key[0] == "encode" and not step.needs]
    assert (len(first) == 2) == is_few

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


def test_one_gpu_begins_with_fewer_spans_than_the_cores_do(pretend_gpu, tmp_path, monkeypatch):
    faults.shrink(monkeypatch.setattr)
    master = write_acquisition(tmp_path, poisson((40, 512, 4, 4)))

    def first_spans(backend):
        tasks = dict(qem_dask.conversion_graph(master, backend=backend).dask)
        return sum(key[0].startswith("encode") and not task.dependencies for key, task in tasks.items())

    assert first_spans("boxed") == 2 < first_spans("cpu")

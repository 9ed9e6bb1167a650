"""A shuffled pass, beside h5py's reading of the same frames one by one. And a derived scan."""

import importlib.util
import sys
from bisect import bisect_right
from functools import partial
from itertools import accumulate
from typing import Any

import h5py
import numpy as np

import qem_dask
from benchmarks.recorder import Recorder, Trial
from benchmarks.scans import Subject
from qem_dask.sources.hdf5.layouts import DATA
from qem_dask.support.memory import HostArray, Indices

_BATCH, _RANDOM_FRAMES = 256, 64
_shuffled = partial(qem_dask.Scan.batches, size=_BATCH, shuffle=True, seed=0)


def batches(recorder: Recorder, subject: Subject) -> None:
    """Each pass keeps the middle pixel of every frame, which is checked against the source."""
    lazy, loaded = (each(subject.qem, backend="cpu") for each in (qem_dask.open, qem_dask.load))
    positions = np.concatenate([positions for positions, _ in _shuffled(loaded)])
    order = positions @ (lazy.shape[1], 1)
    expected = _middle(qem_dask.open(subject.master)).ravel()[order]
    trial = partial(Trial, check=partial(np.array_equal, expected))
    peer = trial("peer: h5py, frame by frame", partial(_with_h5py, subject, order), subject.files)
    ours = [
        trial("cpu: shuffled pass, opened", partial(_on_host, lazy), [subject.qem]),
        trial("cpu: shuffled pass, loaded", partial(_on_host, loaded)),
    ]
    recorder.run_in_turn([peer, *ours], min(recorder.repeats, 3))
    control = recorder.record(peer)
    for each in ours:
        recorder.record(each, control)

    few = np.random.default_rng(0).choice(len(order), min(_RANDOM_FRAMES, len(order)), replace=False)
    timed = partial(recorder.time, check=partial(np.array_equal, expected[few]))
    control = timed(f"peer: h5py, {len(few)} random frames", partial(_with_h5py, subject, order[few]))
    timed(
        f"cpu: frames() at {len(few)} random", lambda: _middle(lazy.frames(positions[few])), control=control
    )

    if not any(size % 2 for size in lazy.shape[2:]):
        small, everything = lazy.derive(bin=2), np.ones([size // 2 for size in lazy.shape[2:]], bool)
        totals = lazy.virtual_image(small.valid.repeat(2, axis=0).repeat(2, axis=1))
        image = partial(small.virtual_image, everything)
        recorder.time(
            "cpu: an image of derive(bin=2)", image, check=partial(np.array_equal, totals), repeats=1
        )
    loaded.close()
    _on_gpu(recorder, subject, expected)


def _on_gpu(recorder: Recorder, subject: Subject, expected: HostArray) -> None:
    if subject.expected.backend != "cuda":
        print("No CUDA GPU, so batches on the device are left out.", file=sys.stderr)
        return
    taker = "torch" if importlib.util.find_spec("torch") else "cupy"
    library = importlib.import_module(taker)

    def one_pass(scan: qem_dask.Scan) -> list[Any]:
        kept = []
        for _, frames in _shuffled(scan, device=True):
            tensor = library.from_dlpack(frames)
            if taker == "torch" and tensor.data_ptr() != frames.data.ptr:
                raise AssertionError("PyTorch copied a batch")
            kept.append(_middle(tensor).clone() if taker == "torch" else _middle(tensor).copy())
        frames.device.synchronize()
        return kept

    def check(kept: list[Any]) -> bool:
        parts = [each.cpu().numpy() if taker == "torch" else each.get() for each in kept]
        return np.array_equal(np.concatenate(parts), expected)

    for state, opener in (("loaded", qem_dask.load), ("opened", qem_dask.open)):
        name, scan = f"cuda: shuffled pass into {taker}, {state}", opener(subject.qem, backend="cuda")
        row = recorder.time(name, partial(one_pass, scan), files=[subject.qem], check=check)
        recorder.note(f"{name}: rate", subject.source.frames / row["value"], "frames/s")


def _middle(frames: Any) -> Any:
    return frames[..., frames.shape[-2] // 2, frames.shape[-1] // 2]


def _on_host(scan: qem_dask.Scan) -> HostArray:
    return np.concatenate([_middle(frames).copy() for _, frames in _shuffled(scan)])


def _with_h5py(subject: Subject, order: Indices) -> HostArray:
    with h5py.File(subject.master, "r") as master:
        group = master[DATA.rpartition("/")[0]]
        shards = [group[name] for name in sorted(group) if name.startswith("data")]
        firsts, kept = list(accumulate(map(len, shards), initial=0)), []
        for number in order.tolist():
            shard = bisect_right(firsts, number) - 1
            kept.append(_middle(shards[shard][number - firsts[shard]]).item())
    return np.array(kept)

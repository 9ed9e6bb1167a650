"""A shuffled pass, beside h5py's reading of the same frames one by one. And a derived scan.

Each pass keeps the middle pixel of every frame, which is checked against the source.
"""

import importlib.util
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, islice
from typing import Any

import h5py
import numpy as np

import qem_dask
from benchmarks.recorder import Recorder, Row, Trial
from benchmarks.scans import Subject
from qem_dask.sources.hdf5.dectris import DATA
from qem_dask.util.memory import HostArray, Indices

_BATCH, _RANDOM_FRAMES, _MOST_REPEATS = 256, 64, 2
# Without a GPU only the start of a pass is timed, which counts against us: our first batch is the slowest.
_PEER_FRAMES, _CPU_FRAMES, _DERIVED_ROWS = 4096, 65_536, 32
_shuffled = partial(qem_dask.Scan.batches, size=_BATCH, shuffle=True, seed=0)
Kept = tuple[Indices, HostArray]  # positions, and their frames' middle pixels
Check = Callable[[Kept], bool]


def batches(recorder: Recorder, subject: Subject) -> None:
    expected = _middle(qem_dask.open(subject.master))

    def check(kept: Kept) -> bool:
        return np.array_equal(kept[1], expected[tuple(kept[0].T)])

    def check_pass(most: int, kept: Kept) -> bool:
        distinct = np.unique(kept[0] @ (expected.shape[1], 1))
        return check(kept) and len(kept[0]) == distinct.size == min(most, expected.size)

    _on_gpu(recorder, subject, partial(check_pass, expected.size))
    with _peer(subject) as with_h5py:
        _on_cpu(recorder, subject, with_h5py, check, partial(check_pass, _CPU_FRAMES))
        _at_random(recorder, subject, with_h5py, check)
    _derived(recorder, subject)


def _on_cpu(
    recorder: Recorder,
    subject: Subject,
    with_h5py: Callable[[Indices], Kept],
    check: Check,
    check_pass: Check,
) -> None:
    lazy, loaded = (each(subject.qem, backend="cpu") for each in (qem_dask.open, qem_dask.load))
    first, _ = next(_shuffled(loaded, size=_PEER_FRAMES))
    peer = _PerFrame("peer: h5py, frame by frame", partial(with_h5py, first), check, files=subject.files)
    ours = [
        _PerFrame("cpu: shuffled pass, opened", partial(_on_host, lazy), check_pass, files=[subject.qem]),
        _PerFrame("cpu: shuffled pass, loaded", partial(_on_host, loaded), check_pass, warm_up=False),
    ]
    recorder.run_in_turn([each.trial for each in (peer, *ours)], min(recorder.repeats, _MOST_REPEATS))
    controls = peer.record(recorder)
    for each in ours:
        each.record(recorder, *controls)
    loaded.close()


class _PerFrame:
    """A trial whose figures are for one frame: on the clock, and of all cores together."""

    def __init__(self, name: str, work: Callable[[], Kept], check: Check, **options: Any) -> None:
        self.trial, self._work = Trial(name, self._counted, check=check, **options), work
        self._frames = 0

    def record(self, recorder: Recorder, clock: Row | None = None, cpu: Row | None = None) -> tuple[Row, Row]:
        name, scale = self.trial.name, 1e6 / self._frames
        row = recorder.record(self.trial)
        return (
            recorder.note(f"{name}: a frame", row["value"] * scale, "µs", clock, frames=self._frames),
            recorder.note(f"{name}: a frame, CPU time", row["processor_seconds"] * scale, "µs", cpu),
        )

    def _counted(self) -> Kept:
        kept = self._work()
        self._frames = len(kept[0])
        return kept


def _at_random(
    recorder: Recorder, subject: Subject, with_h5py: Callable[[Indices], Kept], check: Check
) -> None:
    scan, timed = qem_dask.open(subject.qem, backend="cpu"), partial(recorder.time, check=check)
    few = np.random.default_rng(0).integers(scan.shape[:2], size=(_RANDOM_FRAMES, 2))
    control = timed(f"peer: h5py, {len(few)} random frames", partial(with_h5py, few))
    timed(
        f"cpu: frames() at {len(few)} random",
        lambda: (few, _middle(scan.frames(few))),
        control=control,
        repeats=min(recorder.repeats, _MOST_REPEATS),
    )


def _derived(recorder: Recorder, subject: Subject) -> None:
    scan = qem_dask.open(subject.qem, backend="cpu")
    crop = np.s_[:_DERIVED_ROWS, :, : scan.shape[2] // 2 * 2, : scan.shape[3] // 2 * 2]
    small, total = scan.derive(crop=crop, bin=2), scan[0, 0][crop[2:]].sum()
    name = f"cpu: reading {small.shape[0] * small.shape[1]:,} frames of derive(bin=2)"
    recorder.time(
        name, lambda: small[...], check=lambda got: got[0, 0].sum() == total, repeats=1, warm_up=False
    )


def _on_gpu(recorder: Recorder, subject: Subject, check_pass: Check) -> None:
    if subject.expected.backend != "cuda":
        print("No CUDA GPU, so batches on the device are left out.", file=sys.stderr)
        return
    taker = "torch" if importlib.util.find_spec("torch") else "cupy"
    library = importlib.import_module(taker)

    def one_pass(scan: qem_dask.Scan) -> list[tuple[Indices, Any]]:
        kept = []
        for positions, frames in _shuffled(scan, device=True):
            tensor = library.from_dlpack(frames)
            if (tensor.data_ptr() if taker == "torch" else tensor.data.ptr) != frames.data.ptr:
                raise AssertionError(f"{taker} copied a batch")
            kept.append((positions, _middle(tensor).clone() if taker == "torch" else _middle(tensor).copy()))
        frames.device.synchronize()
        return kept

    def check(kept: list[tuple[Indices, Any]]) -> bool:
        positions, pixels = zip(*kept, strict=True)
        on_host = [each.cpu().numpy() if taker == "torch" else each.get() for each in pixels]
        return check_pass((np.concatenate(positions), np.concatenate(on_host)))

    for state, opener in (("loaded", qem_dask.load), ("opened", qem_dask.open)):
        name = f"cuda: shuffled pass into {taker}, {state}"
        with opener(subject.qem, backend="cuda") as scan:
            repeats = min(recorder.repeats, _MOST_REPEATS)
            row = recorder.time(
                name, partial(one_pass, scan), files=[subject.qem], check=check, repeats=repeats
            )
        recorder.note(f"{name}: rate", subject.source.frames / row["value"], "frames/s")


def _middle(frames: Any) -> Any:
    return frames[..., frames.shape[-2] // 2, frames.shape[-1] // 2]


def _on_host(scan: qem_dask.Scan) -> Kept:
    start = islice(_shuffled(scan), _CPU_FRAMES // _BATCH)
    positions, pixels = zip(*((at, _middle(frames).copy()) for at, frames in start), strict=True)
    return np.concatenate(positions), np.concatenate(pixels)


@contextmanager
def _peer(subject: Subject) -> Iterator[Callable[[Indices], Kept]]:
    """Its files are opened outside the timer. Without a chunk cache, a repeat has to decode again."""

    def one_by_one(positions: Indices) -> Kept:
        pixels = []
        for number in (positions @ (subject.source.shape[1], 1)).tolist():
            shard = bisect_right(firsts, number) - 1
            pixels.append(_middle(shards[shard][number - firsts[shard]]).item())
        return positions, np.array(pixels)

    with h5py.File(subject.master, "r", rdcc_nbytes=0) as master:
        group = master[DATA.rpartition("/")[0]]
        shards = [group[name] for name in sorted(group) if name.startswith("data")]
        firsts = list(accumulate(map(len, shards), initial=0))
        yield one_by_one

"""Exporting, restoring and indexing a whole scan, to memory, each beside a plain write of its bytes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import qem_dask
from benchmarks import controls
from benchmarks.recorder import Recorder, Trial
from benchmarks.scans import Subject
from qem_dask.storage.output import remove

_MOST_REPEATS = 3
_MOST_DENSE_REPEATS = 1  # each takes seconds


def exporting(recorder: Recorder, subject: Subject) -> None:
    source, folder = subject.source, subject.memory / "exported"
    dense_bytes = source.frames * source.valid.size * source.dtype.itemsize

    def make_empty() -> None:
        remove(folder)
        folder.mkdir()

    def beside_a_write(what: str, size: int, repeats: int, *trials: Trial) -> None:
        (write, *_) = controls.plain_writes(folder / "control", size)
        write = replace(write, name=f"{write.name}, {what}", prepare=make_empty)
        recorder.run_in_turn([write, *trials], min(recorder.repeats, repeats))
        control = recorder.record(write)
        for each in trials:
            recorder.record(each, control)

    def trial(name: str, work: Callable[..., Any], check: Callable[[Any], object], *, warm_up: bool) -> Trial:
        return Trial(name, work, [subject.qem], prepare=make_empty, check=check, warm_up=warm_up)

    def export(ending: str, *, warm_up: bool = False) -> Trial:
        work = partial(qem_dask.export, subject.qem, folder / f"scan{ending}", progress=False)
        return trial(
            f"export to {ending}", work, lambda report: _agrees(subject, report.output), warm_up=warm_up
        )

    work = partial(qem_dask.restore, subject.qem, folder, progress=False)
    restore = trial("restore", work, lambda report: report.verified, warm_up=True)
    beside_a_write("compressed", source.size, _MOST_REPEATS, export("_master.h5", warm_up=True), restore)
    arrays = [export(ending) for ending in (".npy", ".hspy", ".emd", ".zarr")]
    scan = qem_dask.open(subject.qem)
    whole = trial(
        "scan[...]", lambda: scan[...], lambda frames: np.array_equal(frames[-1], scan[-1]), warm_up=False
    )
    beside_a_write("dense", dense_bytes, _MOST_DENSE_REPEATS, *arrays, whole)
    remove(folder)


def _agrees(subject: Subject, exported: Path) -> bool:
    """Compare the frames on a scan's diagonal, which passes through every part of the file."""
    found, expected = qem_dask.open(exported), qem_dask.open(subject.qem)
    diagonal = tuple(np.linspace(0, size - 1, 16).astype(int) for size in expected.shape[:2])
    return np.array_equal(found[diagonal], expected[diagonal])

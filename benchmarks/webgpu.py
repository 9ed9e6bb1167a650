"""The WebGPU backend beside CUDA, where there is one, and the CPU."""

import subprocess
import sys
from functools import partial
from typing import Any

import qem_dask
from benchmarks.loading import products
from benchmarks.recorder import Recorder, Row
from benchmarks.scans import Subject
from qem_dask.backends.choice import choose_backend, get_backend, release_backends

_START = "import sys; from qem_dask.backends.choice import get_backend; get_backend(sys.argv[1])"


def webgpu(recorder: Recorder, subject: Subject) -> None:
    """WebGPU's rows are held against CUDA's, or without CUDA against the CPU's."""
    adapter, best = get_backend("webgpu").name, choose_backend("auto").backends[0].name
    once = Recorder(1, recorder.rows, recorder.scan)  # the CPU takes seconds for a product
    beside = _measure(once, subject, "cpu", "cpu", {})
    if best == "cuda":
        beside = _measure(recorder, subject, "cuda", "cuda", {})
    _measure(recorder, subject, "webgpu", adapter, beside)


def _measure(
    recorder: Recorder, subject: Subject, backend: str, label: str, beside: dict[str, Row]
) -> dict[str, Row]:
    master, qem, files = subject.master, subject.qem, subject.files
    last_row = qem_dask.open(master, backend="cpu")[-1]

    def is_whole(scan: qem_dask.Scan) -> bool:
        return bool((scan[-1] == last_row).all())

    start = partial(subprocess.run, [sys.executable, "-c", _START, backend], check=True)
    dry = partial(qem_dask.convert, master, dry=True, backend=backend)
    verify = partial(qem_dask.verify, qem, master, from_cache=True, backend=backend)
    load = partial(qem_dask.load, backend=backend)
    trials: dict[str, dict[str, Any]] = {
        "fresh process: start and self-test": {"work": start, "repeats": 1, "warm_up": False},
        "convert --dry": {"work": dry, "files": files, "check": subject.is_expected},
        "verify": {"work": verify, "files": [*files, qem], "check": lambda report: report.counts_compared},
        "load .qem": {"work": partial(load, qem), "files": [qem], "check": is_whole},
        "load HDF5": {"work": partial(load, master), "files": files, "check": is_whole},
    }
    timed = partial(recorder.time, warm_up=(warm_up := backend != "cpu"))
    rows = {name: timed(f"{label}: {name}", control=beside.get(name), **trials[name]) for name in trials}
    rows |= products(recorder, subject, load(qem), label, beside, warm_up=warm_up)
    release_backends(host=True)
    return rows

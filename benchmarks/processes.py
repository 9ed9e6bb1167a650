"""Suites that start a fresh process: its time, and its peaks of memory and dirty pages."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py

import qem_dask
from benchmarks import cache, controls, scans
from benchmarks.recorder import Recorder
from benchmarks.scans import Subject
from qem_dask.backends.choice import choose_backend, release_backends
from qem_dask.util.memory import GIB

_PROGRAM = (sys.executable, "-m", "qem_dask")
_LAZY_PRODUCT = (sys.executable, "-c", "import sys, qem_dask; qem_dask.open(sys.argv[1]).mean_pattern()")


def process(recorder: Recorder, subject: Subject) -> None:
    out = subject.disk / "timed.qem"
    once = partial(recorder.time, repeats=1, warm_up=False)
    converting = partial(once, files=subject.files, check=lambda _: _spot_check(out, subject))
    recorder.time("--help", partial(_run, *_PROGRAM, "--help"))
    _gauges()  # outside the timer
    fresh = partial(watch_conversion, recorder, "convert", subject.master, out)
    converting("fresh process: convert to disk", fresh)
    _watch(recorder, "open + mean pattern", {}, *_LAZY_PRODUCT, out)
    size = out.stat().st_size
    writes = controls.plain_writes(out, size)
    recorder.run_in_turn(writes, repeats=1)
    control = controls.fastest(recorder, writes)
    controls.discard(out)
    with TemporaryDirectory(dir=subject.memory) as folder:  # so that the buffers are there
        qem_dask.convert(scans.simulated(Path(folder), "standard", 256), dry=True)
    converting(
        "warm process: convert to disk", partial(qem_dask.convert, subject.master, out), control=control
    )
    controls.discard(out)


def watch_conversion(recorder: Recorder, label: str, source: Path, out: Path) -> None:
    _watch(recorder, label, _gauges(), *_PROGRAM, "convert", source, "--out", out)


def planning(recorder: Recorder, subject: Subject) -> None:
    def open_every_file() -> None:
        for path in subject.files:
            with h5py.File(path, "r", locking=False) as file:
                file.visit(lambda name: None)

    control = recorder.time(f"control: h5py listing {len(subject.files)} files", open_every_file)
    recorder.time("info", partial(qem_dask.info, subject.master), control=control)
    recorder.time("fresh process: info", partial(_run, *_PROGRAM, "info", subject.master), control=control)


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _gauges() -> dict[str, Callable[[], int]]:
    if not choose_backend("auto").gpus:  # asking also leaves the kernels compiled
        return {"dirty pages": cache.dirty_bytes}
    release_backends(host=True)
    free = controls.gpu_device().free_memory
    free_before = free()
    return {"dirty pages": cache.dirty_bytes, "GPU memory": lambda: free_before - free()}


def _watch(
    recorder: Recorder, label: str, gauges: dict[str, Callable[[], int]], *command: str | Path
) -> None:
    """Run a command and note its peaks, each against that of the first scan."""
    child, peaks = subprocess.Popen(command, stdout=subprocess.DEVNULL), dict[str, int]()
    while child.poll() is None:
        for name, gauge in (gauges | {"host memory": partial(_peak_resident, child.pid)}).items():
            peaks[name] = max(peaks.get(name, 0), gauge())
        time.sleep(0.01)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    for name, peak in peaks.items():
        title = f"{label}: peak {name}"
        first = next((row for row in recorder.rows if row["name"] == title and row["value"]), None)
        recorder.note(title, peak / GIB, "GiB", first and first | {"name": first["scan"]})


def _peak_resident(pid: int) -> int:
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return 0
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM")), 0)


def _spot_check(qem: Path, subject: Subject) -> bool:
    """Verifying the largest scans would take longer than all the rest."""
    positions = [(0, 0), (subject.source.shape[0] // 2, 0), (-1, -1)]
    return bool(
        (qem_dask.open(qem).frames(positions) == qem_dask.open(subject.master).frames(positions)).all()
    )

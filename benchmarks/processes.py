"""Suites that start a fresh process: its time, and its peaks of memory and dirty pages."""

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import hdf5plugin
import numpy as np

import qem_dask
from benchmarks import cache, controls
from benchmarks.recorder import Recorder, Trial
from benchmarks.scans import Subject
from qem_dask.backends.choice import choose_backend, release_backends
from qem_dask.util.memory import GIB

_PROGRAM = (sys.executable, "-m", "qem_dask")
_IMPORTS = (sys.executable, "-c", "import numpy, h5py, hdf5plugin, dask")
_MOST_REPEATS = 3
_LAZY_PRODUCT = (sys.executable, "-c", "import sys, qem_dask; qem_dask.open(sys.argv[1]).mean_pattern()")


def process(recorder: Recorder, subject: Subject) -> None:
    """Time the command in a fresh process beside a warm call, and note its peaks."""
    out = subject.disk / "timed.qem"
    recorder.time("--help", partial(_run, *_PROGRAM, "--help"))
    _tiny_command(recorder, subject.memory)
    watch_conversion(recorder, "convert", subject.master, out)
    _watch(recorder, "open + mean pattern", {}, *_LAZY_PRODUCT, out)
    writes = controls.plain_writes(out, out.stat().st_size)
    converting = partial(
        Trial,
        files=subject.files,
        prepare=partial(controls.discard, out),
        check=lambda _: _spot_check(out, subject),
    )
    command = partial(_run, *_PROGRAM, "convert", subject.master, "--out", out)
    fresh = converting("fresh process: convert to disk", command, warm_up=False)
    warm = converting("warm process: convert to disk", partial(qem_dask.convert, subject.master, out))
    recorder.run_in_turn([*writes, warm, fresh], min(recorder.repeats, _MOST_REPEATS))
    controls.discard(out)
    in_warm = recorder.record(warm, controls.fastest(recorder, writes))
    recorder.note("a fresh process adds", recorder.record(fresh)["value"] - in_warm["value"], "s")


def _tiny_command(recorder: Recorder, parent: Path) -> None:
    with TemporaryDirectory(dir=parent) as folder:
        master, out = qem_dask.simulate(folder, scan_shape=(4, 4)), Path(folder, "tiny.qem")
        importing = Trial("control: import NumPy, h5py, hdf5plugin and Dask", partial(_run, *_IMPORTS))
        tiny = Trial(
            "fresh process: convert a 4x4 scan, no GPU",
            partial(_run, *_PROGRAM, "convert", master, "--out", out, "--backend", "cpu"),
            prepare=partial(controls.discard, out),
            check=lambda _: qem_dask.verify(out, master, backend="cpu").as_dict()["verified"],
        )
        recorder.run_in_turn([importing, tiny])
    recorder.record(tiny, recorder.record(importing))


def large_detector(recorder: Recorder, subject: Subject) -> None:
    """Convert and verify a 1024x1024 detector without a GPU: the time, and the peak of memory."""
    with TemporaryDirectory(dir=subject.disk) as folder:
        path, shape = Path(folder, "large.h5"), (48, 48, 1024, 1024)
        with h5py.File(path, "w") as file:
            chunks = (1, 1, *shape[2:])
            frames = file.create_dataset("scan", shape, "u2", chunks=chunks, **hdf5plugin.Bitshuffle())
            frames[0] = np.random.default_rng(0).poisson(0.5, shape[1:])  # each row repeats the first
            for row, column in itertools.product(range(1, shape[0]), range(shape[1])):
                _, chunk = frames.id.read_direct_chunk((0, column, 0, 0))
                frames.id.write_direct_chunk((row, column, 0, 0), chunk)
        label = "48x48x1024x1024, --verify, no GPU"
        command = (*_PROGRAM, "convert", path, "--verify", "--backend", "cpu")
        watched = partial(_watch, recorder, label, {}, *command)
        recorder.time(f"fresh process: {label}", watched, files=[path], repeats=1, warm_up=False)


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
    """Run a command, letting Python keep its bytecode, as an installed package has it."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=variables)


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

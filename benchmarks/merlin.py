"""An uncompressed source: a Merlin scan of 256x256 12-bit frames, half as wide and high as the subject."""

from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np

import qem_dask
from benchmarks import controls, processes
from benchmarks.recorder import Recorder, Trial
from benchmarks.scans import Subject
from qem_dask.exports.simulation import PRESETS
from qem_dask.storage import system

_PIXELS, _TILE, _HEADER_BYTES = 256, 32, 384


def merlin(recorder: Recorder, subject: Subject) -> None:
    side, out = subject.source.shape[0] // 2, subject.memory / "timed.qem"
    path = _written(subject.disk / "scan.mib", side)
    expected = qem_dask.convert(path, subject.disk / "merlin.qem", verify=True)
    assert isinstance(expected, qem_dask.ConversionReport)
    label = f"Merlin {side}x{side}"
    reading = Trial(f"control: read {label}", partial(controls.read_files, [path]), [path])
    encoding = Trial(
        f"convert --dry {label}",
        partial(qem_dask.convert, path, dry=True),
        [path],
        check=lambda report: report.complete and report.body_sha256 == expected.body_sha256,
    )
    recorder.run_in_turn([reading, encoding])
    recorder.record(encoding, recorder.record(reading))
    for name, source in (("ARINA", subject.master), (label, path)):
        processes.watch_conversion(recorder, f"convert {name}", source, out)
        controls.discard(out)
    path.unlink()


def _written(path: Path, side: int) -> Path:
    """The standard preset, with 1,024 distinct frames repeated. Each frame has its own header."""
    random, preset = np.random.default_rng(0), PRESETS["standard"]._replace(pixels=_PIXELS)
    rows = (preset.means(np.full(_TILE, row), np.arange(_TILE)) for row in range(min(_TILE, side)))
    frames = [random.poisson(means).astype(">u2") for means in rows]
    with path.open("wb") as file:
        for number in range(side * side):
            moment, (row, column) = (
                datetime(2026, 1, 1) + timedelta(milliseconds=number),
                divmod(number, side),
            )
            header = (
                f"MQ1,{number + 1:06},{_HEADER_BYTES:05},01,{_PIXELS:04},{_PIXELS:04},U16,   1x1,01,"
                f"{moment:%F %T.%f},0.001000,MQ1A,{moment:%FT%T.%f}{random.integers(1000):03}Z,1000000ns,12,"
            )
            file.write(header.encode().ljust(_HEADER_BYTES, b"\0"))
            file.write(frames[row % _TILE][column % _TILE].data)
    system.sync_path(path)  # or its dirty pages would count as the conversion's
    path.with_suffix(".hdr").write_text(f"HDR,\t\nScanX:\t{side}\nScanY:\t{side}\nEnd\t")
    return path

"""A Merlin scan of 256x256 frames, half as wide and high as the subject, saved in several ways."""

from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import qem_dask
from benchmarks import controls, processes
from benchmarks.recorder import Recorder, Trial
from benchmarks.scans import Subject
from qem_dask.exports.simulation import PRESETS
from qem_dask.sources.binary.merlin_raw import RawMode
from qem_dask.storage import system

_PIXELS, _TILE = 256, 32


class _Saving(NamedTuple):
    """A way in which Merlin saves a scan."""

    label: str
    raw_mode: RawMode | None = None
    frames_per_file: int | None = None


_PLAIN = _Saving("")
_SAVINGS = (
    _PLAIN,
    _Saving(", numbered files", frames_per_file=256),
    _Saving(", raw mode", RawMode(12, 1)),
    _Saving(", raw mode, 1 bit", RawMode(1, 1)),
    _Saving(", raw mode, quad, 6 bits", RawMode(6, 4)),
)


def merlin(recorder: Recorder, subject: Subject) -> None:
    side, out = subject.source.shape[0] // 2, subject.memory / "timed.qem"
    for saving in _SAVINGS:
        paths = _written(subject.disk, side, saving)
        label = f"Merlin {side}x{side}{saving.label}"
        _time_encoding(recorder, label, paths, subject.disk / "merlin.qem")
        if saving == _PLAIN:
            for name, source in (("ARINA", subject.master), (label, paths[0])):
                processes.watch_conversion(recorder, f"convert {name}", source, out)
                controls.discard(out)
        for path in paths:
            path.unlink()


def _time_encoding(recorder: Recorder, label: str, paths: list[Path], copy: Path) -> None:
    expected = qem_dask.convert(paths[0], copy, verify=True)
    assert isinstance(expected, qem_dask.ConversionReport)
    controls.discard(copy)
    reading = Trial(f"control: read {label}", partial(controls.read_files, paths), paths)
    encoding = Trial(
        f"convert --dry {label}",
        partial(qem_dask.convert, paths[0], dry=True),
        paths,
        check=lambda report: report.complete and report.body_sha256 == expected.body_sha256,
    )
    recorder.run_in_turn([reading, encoding])
    recorder.record(encoding, recorder.record(reading))


def _written(folder: Path, side: int, saving: _Saving) -> list[Path]:
    """Write the standard preset, with 1,024 distinct patterns repeated. Returns the .mib files.

    Raw mode gets the same values in the same order, which moves pixels but keeps their statistics. A quad's
    frame has four patterns, so its scan is half as wide and high.
    """
    depth, chips = saving.raw_mode or (12, 1)
    random, preset = np.random.default_rng(0), PRESETS["standard"]._replace(pixels=_PIXELS)
    rows = (preset.means(np.full(_TILE, row), np.arange(_TILE)) for row in range(min(_TILE, side)))
    counts = (random.poisson(means).clip(max=2**depth - 1) for means in rows)
    patterns = [pattern for row in counts for pattern in row.astype(">u2" if depth == 12 else "u1")]
    bodies = [(np.packbits(each) if depth == 1 else each).tobytes() for each in patterns]
    side, size, assembly = (side, 384, "1x1") if chips == 1 else (side // 2, 768, "2x2")
    frame_format = (
        f"{size:05},{chips:02},{chips * _PIXELS:04},{_PIXELS:04},{'R64' if saving.raw_mode else 'U16'}"
    )
    per_file, paths = saving.frames_per_file or side**2, []
    for index, first in enumerate(range(0, side**2, per_file), 1):
        paths.append(folder / f"scan{index if saving.frames_per_file else ''}.mib")
        with paths[-1].open("wb") as file:
            for number in range(first, min(first + per_file, side**2)):
                moment = datetime(2026, 1, 1) + timedelta(milliseconds=number)
                header = (
                    f"MQ1,{number + 1:06},{frame_format},{assembly:>6},01,{moment:%F %T.%f},0.001000,"
                    f"MQ1A,{moment:%FT%T.%f}{random.integers(1000):03}Z,1000000ns,{depth},"
                )
                row, column = divmod(number, side)
                file.write(header.encode().ljust(size, b"\0"))
                file.write(chips * bodies[row % _TILE * _TILE + column % _TILE])
        system.sync_path(paths[-1])  # or its dirty pages would count as the conversion's
    (folder / "scan.hdr").write_text(f"HDR,\t\nScanX:\t{side}\nScanY:\t{side}\nEnd\t")
    return paths

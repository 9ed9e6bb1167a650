"""Sources that a Dectris detector did not write, half as wide and high as the subject, in memory.

Each is the standard preset with 1,024 distinct frames repeated, so only its distinct chunks are compressed.
"""

import io
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np

import qem_dask
from benchmarks import controls
from benchmarks.recorder import Recorder, Trial
from benchmarks.scans import Subject
from qem_dask.exports.simulation import PRESETS
from qem_dask.util.memory import HostArray
from qem_dask.util.threads import in_parallel, usable_cores

_TILE, _PIXELS = 32, PRESETS["standard"].pixels
_MOST_REPEATS = 2
_FRAME = (1, 1, _PIXELS, _PIXELS)
_GZIP = {"compression": "gzip", "shuffle": True}
# The chunks and filters of each HDF5 file.
_LAYOUTS: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "Blosc": (_FRAME, dict(hdf5plugin.Blosc())),
    "LZF, 16x16x32x32 chunks": ((16, 16, 32, 32), {"compression": "lzf"}),
    "gzip": (_FRAME, {"compression": "gzip"}),
    "shuffle+gzip, chunks as h5py guesses them": ((16, 16, 12, 24), _GZIP),
    "zstd": (_FRAME, dict(hdf5plugin.Zstd())),
}
_ARRAYS: dict[str, Callable[[HostArray], HostArray]] = {
    "float32": lambda counts: counts.astype(np.float32),
    "uint32 above 65,535": lambda counts: counts.astype(np.uint32) + 70_000,
}


def sources(recorder: Recorder, subject: Subject) -> None:
    side, out = max(subject.source.shape[0] // 2 // _TILE, 1) * _TILE, subject.memory / "timed.qem"
    tile = subject.memory / "tile.npy"
    np.save(tile, np.stack(in_parallel([partial(_drawn_row, row) for row in range(_TILE)])))
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        for name, (chunks, filters) in _LAYOUTS.items():
            with _removed(subject.memory / "scan.h5") as path:
                _write_hdf5(pool, path, tile, side, chunks, filters)
                _time_hdf5(recorder, pool, f"{side}x{side} from {name}", path, out, side, chunks)
    for name, change in _ARRAYS.items():
        with _removed(subject.memory / "scan.npy") as path:
            _write_npy(path, change(np.load(tile)), side)
            _time_npy(recorder, f"{side}x{side} from {name}", path, out)
    controls.discard(out)


def _time_hdf5(
    recorder: Recorder, pool: Executor, label: str, path: Path, out: Path, side: int, chunks: tuple[int, ...]
) -> None:
    boxes = [(slice(row, row + chunks[0]),) for row in range(0, side, chunks[0])]
    shares = [boxes[turn :: usable_cores()] for turn in range(usable_cores())]
    reading = Trial(
        f"control: h5py reads {label}, a process a core",
        lambda: list(pool.map(partial(_read_with_h5py, path), shares)),
    )
    trials = [_conversion(label, path, out, verify=verify) for verify in (True, False)]
    trials[1].warm_up = False
    recorder.run_in_turn([reading, *trials], min(recorder.repeats, _MOST_REPEATS))
    control = recorder.record(reading)
    for trial in trials:
        recorder.record(trial, control)


def _time_npy(recorder: Recorder, label: str, path: Path, out: Path) -> None:
    conversion = _conversion(label, path, out, verify=True)
    conversion.run()
    size = out.stat().st_size
    (writing,) = controls.plain_writes(out, size)[:1]

    def write_and_read() -> None:
        writing.work()
        controls.read_files([out])

    plain = Trial(f"control: write and read the output of {label}", write_and_read, prepare=writing.prepare)
    conversion.runs.clear()
    conversion.warm_up = plain.warm_up = False
    recorder.run_in_turn([plain, conversion], 1)
    recorder.record(conversion, recorder.record(plain))


def _conversion(label: str, path: Path, out: Path, *, verify: bool) -> Trial:
    return Trial(
        f"convert {'--verify ' if verify else ''}{label}",
        partial(qem_dask.convert, path, out, verify=verify),
        prepare=partial(controls.discard, out),
        check=lambda report: report.complete and bool(report.verified) == verify,
    )


@contextmanager
def _removed(path: Path) -> Iterator[Path]:
    try:
        yield path
    finally:
        controls.discard(path)


def _drawn_row(row: int) -> HostArray:
    means = PRESETS["standard"].means(np.full(_TILE, row), np.arange(_TILE))
    return np.random.default_rng(row).poisson(means).astype(np.uint16).reshape(_TILE, _PIXELS, _PIXELS)


def _write_npy(path: Path, tile: HostArray, side: int) -> None:
    array = np.lib.format.open_memmap(path, "w+", tile.dtype, (side, side, *tile.shape[2:]))

    def write_row(row: int) -> None:
        with path.open("r+b") as file:
            file.seek(array.offset + row * array.strides[0])
            file.writelines([tile[row % _TILE].data] * (side // _TILE))

    in_parallel([partial(write_row, row) for row in range(side)])


def _write_hdf5(
    pool: Executor, path: Path, tile: Path, side: int, chunks: tuple[int, ...], filters: dict[str, Any]
) -> None:
    def origins(rows: int) -> list[tuple[int, ...]]:
        return list(itertools.product(*map(range, [0] * 4, (rows, rows, _PIXELS, _PIXELS), chunks)))

    compressed = pool.map(partial(_compressed, tile, chunks, filters), origins(_TILE), chunksize=8)
    distinct = dict(zip(origins(_TILE), compressed, strict=True))
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset(
            "scan", (side, side, _PIXELS, _PIXELS), "u2", chunks=chunks, **filters
        ).id
        for row, column, *pixel in origins(side):
            skipped, content = distinct[row % _TILE, column % _TILE, *pixel]
            dataset.write_direct_chunk((row, column, *pixel), content, skipped)


# These run in the pool's processes.


def _compressed(
    tile: Path, chunks: tuple[int, ...], filters: dict[str, Any], origin: tuple[int, ...]
) -> tuple[int, bytes]:
    box = tuple(slice(start, start + length) for start, length in zip(origin, chunks, strict=True))
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("chunk", data=np.load(tile, "r")[box], chunks=chunks, **filters)
        skipped, content = dataset.id.read_direct_chunk((0,) * len(chunks))
    return skipped, content


@cache
def _buffer(shape: tuple[int, ...]) -> HostArray:
    return np.empty(shape, np.uint16)


def _read_with_h5py(path: Path, boxes: list[tuple[slice]]) -> None:
    """Read whole chunks, each once, through one buffer."""
    with h5py.File(path) as file:
        dataset = file["scan"]
        for box in boxes:
            dataset.read_direct(_buffer((dataset.chunks[0], *dataset.shape[1:])), box)

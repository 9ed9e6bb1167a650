"""Sources that a Dectris detector did not write, half as wide and high as the subject, in memory.

Each is the standard preset with 1,024 distinct frames repeated, so only its distinct chunks are compressed.
Only the first, which is the quickest, has a run to warm up and is repeated. That keeps the suite short.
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
_FRAME = (1, 1, _PIXELS, _PIXELS)
_GZIP = {"compression": "gzip", "shuffle": True}
# The chunks and filters of each HDF5 file.
_LAYOUTS: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "Blosc": (_FRAME, dict(hdf5plugin.Blosc())),
    "LZF, 16x16x32x32 chunks": ((16, 16, 32, 32), {"compression": "lzf"}),
    "gzip": (_FRAME, {"compression": "gzip"}),
    "shuffle+gzip, chunks as h5py guesses them": ((16, 16, 12, 24), _GZIP),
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
        for index, (name, (chunks, filters)) in enumerate(_LAYOUTS.items()):
            with _removed(subject.memory / "scan.h5") as path:
                _write_hdf5(pool, path, tile, side, chunks, filters)
                label = f"{side}x{side} from {name}"
                trials = [_reading(pool, label, path, side, chunks[0]), _conversion(label, path, out)]
                for trial in trials:
                    trial.warm_up = index == 0
                recorder.run_in_turn(trials, recorder.repeats if index == 0 else 1)
                recorder.record(trials[1], recorder.record(trials[0]))
    for name, change in _ARRAYS.items():
        with _removed(subject.memory / "scan.npy") as path:
            _write_npy(path, change(np.load(tile)), side)
            label = f"{side}x{side} from {name}"
            conversion = _conversion(label, path, out)
            conversion.run()
            plain = _writing_and_reading(label, out)
            plain.run()
            recorder.record(conversion, recorder.record(plain))
    controls.discard(out)


def _reading(pool: Executor, label: str, path: Path, side: int, height: int) -> Trial:
    boxes = [(slice(row, row + height),) for row in range(0, side, height)]
    shares = [boxes[turn :: usable_cores()] for turn in range(usable_cores())]
    name = f"control: h5py reads {label}, a process a core"
    return Trial(name, lambda: list(pool.map(partial(_read_with_h5py, path), shares)))


def _writing_and_reading(label: str, out: Path) -> Trial:
    """Replace an output by as many plain bytes, and read those."""
    writing = controls.plain_writes(out, out.stat().st_size)[0]

    def work() -> None:
        writing.work()
        controls.read_files([out])

    name = f"control: write and read the output of {label}"
    return Trial(name, work, prepare=writing.prepare, warm_up=False)


def _conversion(label: str, path: Path, out: Path) -> Trial:
    return Trial(
        f"convert --verify {label}",
        partial(qem_dask.convert, path, out, verify=True),
        prepare=partial(controls.discard, out),
        check=lambda report: report.complete and report.verified,
        warm_up=False,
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

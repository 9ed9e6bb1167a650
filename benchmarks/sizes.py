"""The suite that measures bits a count. Every frame is distinct: repeats would flatter fitted tables."""

import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import hdf5plugin
import numpy as np

import qem_dask
from benchmarks.recorder import Recorder
from qem_dask.backends.choice import get_backend
from qem_dask.codecs.base import LONGEST_CHUNK, Encoding
from qem_dask.codecs.compact import COMPACT
from qem_dask.codecs.standard import STANDARD
from qem_dask.conversion.graph import encode_span
from qem_dask.conversion.plan import Span
from qem_dask.exports.dectris import compress_frames
from qem_dask.exports.simulation import LATTICE, PRESETS
from qem_dask.metadata.selection import Selection
from qem_dask.sources.arrays import open_array
from qem_dask.util.memory import HostArray, split_range
from qem_dask.util.threads import usable_cores

KINDS = (*PRESETS, "over-dispersed", "uniform")

TYPES = (
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
)

_TYPED_SIDE = 48  # of the scans in other types, at most. Their chunks are then whole
_NOISE = 2  # counts, as a standard deviation
_PEER_FRAMES = 256  # of every LONGEST_CHUNK, the peers compress this many


def sizes(recorder: Recorder, side: int) -> None:
    for kind in KINDS:
        recorder.scan = f"{kind} {side}x{side}"
        with ThreadPoolExecutor(usable_cores()) as pool:
            chunks = split_range(range(side * side), LONGEST_CHUNK)
            totals = sum(pool.map(partial(_measure, kind, side), chunks), Counter[str]())
        note = partial(recorder.note, unit="bits a count")
        hdf5 = note("HDF5 chunks", 8 * totals["hdf5"] / totals["sampled"])
        note("Blosc-Zstd with bitshuffle", 8 * totals["blosc"] / totals["sampled"], control=hdf5)
        note("standard codec", 8 * totals[STANDARD.label] / totals["counts"], control=hdf5)
        floor = (
            note("Poisson entropy", _entropy(kind, side))
            if kind in PRESETS
            else note("raw", 16)
            if kind == "uniform"
            else hdf5
        )
        note("compact codec", 8 * totals[COMPACT.label] / totals["counts"], control=floor)
    for preset in PRESETS:
        _in_every_type(recorder, preset, min(side, _TYPED_SIDE))


def _in_every_type(recorder: Recorder, preset: str, side: int) -> None:
    """Convert a preset's bitshuffled HDF5 in each type, and the bright one with noise too."""
    counts = _draw(preset, side, range(side * side))
    kinds: dict[str, Callable[[], HostArray]] = {name: partial(counts.astype, name) for name in TYPES}
    if preset == "bright":
        noisy = counts + _NOISE * np.random.default_rng(side).standard_normal(counts.shape, np.float32)
        kinds["int16 with read noise"] = lambda: np.rint(noisy).astype(np.int16)
        kinds["float32 with analogue noise"] = lambda: noisy
    note = partial(recorder.note, unit="bits a count")
    for kind, values in kinds.items():
        recorder.scan = f"{preset} {side}x{side}, {kind}"
        with TemporaryDirectory() as folder:
            path = _bitshuffled(values(), Path(folder, "scan.h5"))
            default, compact = (
                qem_dask.convert(path, scan_shape=(side, side), codec=codec, dry=True, progress=False)
                for codec in ("auto", "compact")
            )
        assert isinstance(default, qem_dask.ConversionReport)
        assert isinstance(compact, qem_dask.ConversionReport)
        hdf5 = note("HDF5 file", 8 * default.source_bytes / counts.size)
        note(f"default ({default.codec})", 8 * default.output_bytes / counts.size, control=hdf5)
        note("compact codec", 8 * compact.output_bytes / counts.size, control=hdf5)


def _bitshuffled(values: HostArray, path: Path) -> Path:
    with h5py.File(path, "w") as file, ThreadPoolExecutor(usable_cores()) as pool:
        storage = {"chunks": (1, *values.shape[1:]), **hdf5plugin.Bitshuffle()}
        frames = file.create_dataset("data", values.shape, values.dtype, **storage)
        parts = pool.map(compress_frames, np.array_split(values, usable_cores()))
        for index, chunk in enumerate(chain.from_iterable(parts)):
            frames.id.write_direct_chunk((index, 0, 0), chunk)
    return path


@cache
def _means(kind: str) -> HostArray:
    """For each position in one period of the scan."""
    return PRESETS.get(kind, PRESETS["bright"]).means(*np.divmod(np.arange(LATTICE**2), LATTICE))


def _phase(frame: HostArray | int, side: int) -> HostArray | int:
    return frame // side % LATTICE * LATTICE + frame % side % LATTICE


def _draw(kind: str, side: int, frames: range) -> HostArray:
    rng, means = np.random.default_rng([side, frames.start]), _means(kind)
    counts = np.empty((len(frames), *means.shape[1:]), np.uint16)
    for row, frame in enumerate(frames):
        mean = means[_phase(frame, side)]
        if kind == "over-dispersed":
            mean = mean * rng.lognormal(0, 0.2) * rng.gamma(8, 1 / 8, mean.shape)
        counts[row] = rng.integers(0, 2**16, mean.shape) if kind == "uniform" else rng.poisson(mean)
    return counts


def _measure(kind: str, side: int, frames: range) -> Counter[str]:
    from numcodecs import Blosc

    counts = _draw(kind, side, frames)
    sample = counts[:_PEER_FRAMES]
    totals = Counter(counts=counts.size, sampled=sample.size, hdf5=sum(map(len, compress_frames(sample))))
    totals["blosc"] = len(Blosc("zstd", 1, Blosc.BITSHUFFLE).encode(sample))
    reader, (_, rows, columns) = (
        open_array(counts, Selection((1, len(counts))), np.asarray).reader,
        counts.shape,
    )
    for codec in (STANDARD, COMPACT):
        encoding = Encoding(
            codec, (1, len(counts), rows, columns), counts.dtype, counts.dtype, np.ones((rows, columns), bool)
        )
        span = Span(reader, encoding, split_range(range(len(counts)), encoding.chunk_frames))
        totals[codec.label] = sum(chunk.data.size for chunk in encode_span(get_backend("auto"), span).chunks)
    return totals


def _entropy(kind: str, side: int) -> float:
    means, counts = _means(kind), np.arange(200)
    grid = np.geomspace(means.min(), means.max(), 2000)[:, None]
    logs = counts * np.log(grid) - grid - np.array([math.lgamma(count + 1) for count in counts])
    bits = -(np.exp(logs) * logs).sum(axis=1) / math.log(2)
    by_phase = np.interp(means, grid[:, 0], bits).mean(axis=(1, 2))
    return float(by_phase[_phase(np.arange(side * side), side)].mean())

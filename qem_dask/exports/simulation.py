"""Simulated ARINA acquisitions: Poisson counts, for benchmarks or of a specimen whose truth is known."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from qem_dask.errors import UsageError
from qem_dask.exports import dectris
from qem_dask.exports.shards import Chunks, write_shards
from qem_dask.exports.specimens import SCAN_STEP_A, SPECIMENS, VOLTAGE_KV
from qem_dask.format.calibration import Calibration
from qem_dask.metadata.selection import ScanShapeLike, check_frames, parse_scan_shape
from qem_dask.sources.hdf5.dectris import DETECTOR, MASTER_ENDING, SPECIFIC
from qem_dask.storage.files import PathLike, as_path
from qem_dask.storage.output import Output
from qem_dask.util.memory import HostArray, as_indices, split_range
from qem_dask.util.threads import in_parallel, usable_cores

LATTICE = 13  # scan positions between atoms
_TILE = 32  # with `repeat`, the scan tiles a square of this many distinct frames
_FRAMES_AT_A_TIME = 64
_MICROSCOPE = Calibration(VOLTAGE_KV, camera_length_mm=145, scan_sampling_a=(SCAN_STEP_A, SCAN_STEP_A))
_Part = tuple[range, list[bytes]]  # frames, and the chunk of each
_Means = Callable[[HostArray, HostArray], HostArray]


class Preset(NamedTuple):
    """A disk that a lattice modulates, with the counts of a typical kind of scan."""

    pixels: int  # along each side
    radius: float
    bright: float
    dark: float

    def means(self, rows: HostArray, columns: HostArray) -> HostArray:
        """Return the mean pattern at each of some scan positions."""
        y, x = np.mgrid[: self.pixels, : self.pixels] - (self.pixels - 1) / 2
        r = np.hypot(y, x)
        i, j = rows[:, None, None], columns[:, None, None]
        disk = 1 / (1 + np.exp(r - self.radius))
        atom = (np.cos(np.pi * i / LATTICE) * np.cos(np.pi * j / LATTICE)) ** 2
        tilt = np.sin(2 * np.pi * j / LATTICE) * np.clip(x / self.radius, -1, 1)
        halo = 2 * self.dark * (1 - disk) / (1 + (r / self.radius) ** 2)
        means: HostArray = self.bright * disk * (1 - 0.15 * atom + 0.15 * tilt) + halo * (0.75 + atom)
        return means


PRESETS = {
    "standard": Preset(192, 40, 10, 0.6),
    "bright": Preset(96, 27, 50, 1.8),
    "sparse": Preset(192, 40, 0.1, 0.006),
}


def simulate(
    folder: PathLike,
    *,
    preset: str = "standard",
    scan_shape: ScanShapeLike = (64, 64),
    seed: int = 0,
    repeat: bool = False,
) -> Path:
    """Write a simulated acquisition.

    Parameters
    ----------
    folder
        The folder for the master file, the data files and the metadata files.
    preset : NAME
        "standard", "bright" and "sparse" have the counts of typical scans. "crystal" is twinned gold along
        [011]. "phase" is an island of atoms, seen by a turned detector with descan and a hot pixel.
    scan_shape : ROWSxCOLS
        The rows and columns of the scan.
    seed : N
        The same seed gives the same counts.
    repeat
        Tile 1,024 distinct frames over the scan, which writes a large one in seconds.

    Returns
    -------
    The path of the master.

    Examples
    --------
    >>> master = qem_dask.simulate("demo", preset="phase", scan_shape=(32, 32))
    >>> qem_dask.open(master).shape
    (32, 32, 64, 64)
    """
    if preset not in (choices := [*PRESETS, *SPECIMENS]):
        raise UsageError(f"There is no preset {preset!r}. Choose from {', '.join(choices)}.")
    if seed < 0:
        raise UsageError(f"A seed cannot be {seed}. Choose one from 0 up.")
    raster = parse_scan_shape(scan_shape) or (64, 64)
    specimen = SPECIMENS[preset]() if preset in SPECIMENS else None
    side = (specimen or PRESETS[preset]).pixels
    means = (
        partial(specimen.means, raster=(_TILE, _TILE) if repeat else raster)
        if specimen
        else PRESETS[preset].means
    )
    shape, dtype = (*raster, side, side), np.dtype(np.uint16)
    check_frames("The simulation", raster[0] * raster[1], shape[2:])
    master = Output(as_path(folder) / f"{preset}{MASTER_ENDING}")
    names = dectris.shard_names(preset, raster[0] * raster[1])
    with master.writing():
        master.path.parent.mkdir(parents=True, exist_ok=True)
    with dectris.publishing(master, names) as staging:
        parts = (_tiled_chunks if repeat else _distinct_chunks)(means, raster, seed)
        write_shards(dectris.empty_shards(master, staging, shape, dtype), starmap(Chunks.joined, parts))
        content = io.BytesIO()
        with h5py.File(content, "w") as file:
            dectris.describe_detector(file, shape, dtype, np.ones(shape[2:], bool))
            dectris.link_shards(file, names)
            _add_settings(file, side)
        (staging / master.path.name).write_bytes(content.getvalue())
        nxem_name, stem_name = dectris.companion_names(master.path)
        dectris.write_stem_companion(staging / stem_name, raster, _MICROSCOPE)
        if specimen:
            angles = Calibration(
                semiangle_mrad=specimen.radius * specimen.step_mrad,
                detector_sampling_mrad=(specimen.step_mrad, specimen.step_mrad),
            )
            dectris.write_nxem_companion(staging / nxem_name, raster, angles)
    return master.path


def _distinct_chunks(means: _Means, raster: tuple[int, int], seed: int) -> Iterator[_Part]:
    """Yield the compressed Poisson counts of each frame, which do not depend on the number of cores."""

    def draw(frames: range) -> _Part:
        expected = means(*np.divmod(np.array(frames), raster[1]))
        counts = np.random.default_rng([seed, frames.start]).poisson(expected).astype(np.uint16)
        return frames, dectris.compress_frames(counts)

    for group in split_range(range(raster[0] * raster[1]), 4 * usable_cores() * _FRAMES_AT_A_TIME):
        yield from in_parallel([partial(draw, part) for part in split_range(group, _FRAMES_AT_A_TIME)])


def _tiled_chunks(means: _Means, raster: tuple[int, int], seed: int) -> Iterator[_Part]:
    """Yield the compressed frames of a scan that repeats one square of distinct frames."""
    tile = [chunk for _, chunks in _distinct_chunks(means, (_TILE, _TILE), seed) for chunk in chunks]
    for frames in split_range(range(raster[0] * raster[1]), len(tile)):
        rows, columns = np.divmod(as_indices(frames), raster[1])
        yield frames, [tile[index] for index in rows % _TILE * _TILE + columns % _TILE]


def _add_settings(file: h5py.File, side: int) -> None:
    file[f"{DETECTOR}/description"] = np.bytes_("Dectris ARINA (simulated by qem_dask)")
    file[f"{SPECIFIC}/flatfield"] = np.ones((side, side), np.float32)
    for name, value, unit in (
        (f"{DETECTOR}/count_time", 49.5e-6, "s"),
        (f"{DETECTOR}/frame_time", 50e-6, "s"),
        (f"{SPECIFIC}/photon_energy", 1e3 * VOLTAGE_KV, "eV"),
    ):
        file[name] = value
        file[name].attrs["units"] = np.bytes_(unit)

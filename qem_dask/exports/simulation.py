"""Simulated ARINA acquisitions: Poisson counts, for benchmarks or of a specimen whose truth is known."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from qem_dask.errors import UsageError
from qem_dask.exports import dectris
from qem_dask.exports.specimens import SCAN_STEP_A, SPECIMENS, VOLTAGE_KV
from qem_dask.format.calibration import SEMIANGLE
from qem_dask.metadata.selection import ScanShapeLike, check_frames, parse_scan_shape
from qem_dask.sources.hdf5.dectris import DETECTOR, MASTER_ENDING, NXEM_GROUP, NXEM_SIZES, SPECIFIC
from qem_dask.storage.files import PathLike, as_path
from qem_dask.storage.output import Output
from qem_dask.util.memory import HostArray, split_range
from qem_dask.util.threads import in_parallel, usable_cores

LATTICE = 13  # scan positions between atoms
_TILE = 32  # with `repeat`, the scan tiles a square of this many distinct frames
_FRAMES_AT_A_TIME = 64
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
    shards = split_range(range(raster[0] * raster[1]), dectris.SHARD_FRAMES)
    names = [dectris.shard_name(preset, index) for index in range(len(shards))]
    with master.writing():
        master.path.parent.mkdir(parents=True, exist_ok=True)
    companions = [f"{preset}.h5", f"{preset}_em_metadata.h5"] if specimen else [f"{preset}.h5"]
    with dectris.publishing(master, [*names, *companions]) as staging:
        chunks = (_tiled_chunks if repeat else _distinct_chunks)(means, raster, seed)
        dectris.write_shards(staging, names, shards, shape[2:], dtype, chunks)
        content = io.BytesIO()
        with h5py.File(content, "w") as file:
            dectris.describe_detector(file, shape, dtype, np.ones(shape[2:], bool))
            dectris.link_shards(file, names)
            _add_settings(file, side)
        (staging / master.path.name).write_bytes(content.getvalue())
        dectris.write_companion(
            staging / companions[0],
            raster,
            {"High Tension": 1e3 * VOLTAGE_KV, "Camera Length": 0.145, "Pixel Size": SCAN_STEP_A / 10},
        )
        if specimen:
            _write_angles(
                staging / companions[1], raster, specimen.radius * specimen.step_mrad, specimen.step_mrad
            )
    return master.path


def _distinct_chunks(means: _Means, raster: tuple[int, int], seed: int) -> Iterator[bytes]:
    """Yield the compressed Poisson counts of each frame, which do not depend on the number of cores."""

    def draw(frames: range) -> list[bytes]:
        expected = means(*np.divmod(np.array(frames), raster[1]))
        return dectris.compress_frames(
            np.random.default_rng([seed, frames.start]).poisson(expected).astype(np.uint16)
        )

    for group in split_range(range(raster[0] * raster[1]), 4 * usable_cores() * _FRAMES_AT_A_TIME):
        for chunks in in_parallel([partial(draw, part) for part in split_range(group, _FRAMES_AT_A_TIME)]):
            yield from chunks


def _tiled_chunks(means: _Means, raster: tuple[int, int], seed: int) -> Iterator[bytes]:
    """Yield the compressed frames of a scan that repeats one square of distinct frames."""
    tile = list(_distinct_chunks(means, (_TILE, _TILE), seed))
    for row in range(raster[0]):
        yield from (tile[row % _TILE * _TILE + column % _TILE] for column in range(raster[1]))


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


def _write_angles(path: Path, raster: tuple[int, int], semiangle_mrad: float, step_mrad: float) -> None:
    angles = {SEMIANGLE: semiangle_mrad} | {
        f"imaging_system/reciprocal_pixel_size_{axis}": step_mrad for axis in "yx"
    }
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.update(zip(NXEM_SIZES, raster, strict=True))
        for name, value in angles.items():
            file.create_dataset(f"{NXEM_GROUP}/{name}", data=value).attrs["units"] = "mrad"
    path.write_bytes(content.getvalue())

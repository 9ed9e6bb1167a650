"""Small acquisitions for tests, written with h5py alone."""

import subprocess
import sys
from functools import lru_cache

import h5py
import hdf5plugin
import numpy as np

DETECTOR = "entry/instrument/detector"
SPECIFIC = f"{DETECTOR}/detectorSpecific"


def poisson(shape, dtype=np.uint16, seed=0):
    """Counts whose pixels range from almost always empty to bright."""
    return _drawn(tuple(shape), seed).astype(dtype)


@lru_cache(32)
def _drawn(shape, seed):
    means = np.geomspace(0.004, 45, shape[-2] * shape[-1]).reshape(shape[-2:])
    return np.random.default_rng(seed).poisson(means, shape).astype(np.uint8)


def write_frames(path, frames, first_number=1, name="entry/data/data", **storage):
    """A shard. Without `storage`, one bitshuffle+LZ4 chunk a frame."""
    storage = storage or {"chunks": (1, *frames.shape[1:]), **hdf5plugin.Bitshuffle(cname="lz4")}
    with h5py.File(path, "a") as file:
        dataset = file.create_dataset(name, data=frames, **storage)
        dataset.attrs["image_nr_low"] = first_number
        dataset.attrs["image_nr_high"] = first_number + len(frames) - 1
    return path


def write_acquisition(folder, data, shard_frames=10_000, *, stem="scan", mask=None, **storage):
    """A legacy ARINA master with its shards. 4D `data` also gives it a scan_shape attribute."""
    folder.mkdir(parents=True, exist_ok=True)
    frames, master = data.reshape(-1, *data.shape[-2:]), folder / f"{stem}_master.h5"
    with h5py.File(master, "w") as file:
        for index, start in enumerate(range(0, len(frames), shard_frames), 1):
            name = f"{stem}_data_{index:06}.h5"
            write_frames(folder / name, frames[start : start + shard_frames], start + 1, **storage)
            file[f"entry/data/data_{index:06}"] = h5py.ExternalLink(name, "/entry/data/data")
        file[f"{DETECTOR}/description"] = np.bytes_("Dectris ARINA Si")
        file[f"{DETECTOR}/count_time"] = 5e-5
        file[f"{SPECIFIC}/photon_energy"] = 3e5
        file[f"{SPECIFIC}/nimages"] = 1
        file[f"{SPECIFIC}/ntrigger"] = len(frames)
        file[f"{SPECIFIC}/pixel_mask"] = np.zeros(data.shape[-2:], np.uint32) if mask is None else mask
        if data.ndim == 4:
            file.attrs["scan_shape"] = data.shape[:2]
    return master


def shard_of(master, number):
    return master.with_name(master.name.replace("_master", f"_data_{number:06}"))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def cli(*arguments, **options):
    command = [sys.executable, "-m", "qem_dask", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)

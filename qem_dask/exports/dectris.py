"""Write an acquisition as a Dectris detector would: a master, bitshuffle+LZ4 shards and a companion."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np

from qem_dask.exports.shards import ShardWriter, writing_hdf5
from qem_dask.format.calibration import FIELDS, Calibration
from qem_dask.sources.hdf5.dectris import (
    DATA,
    DETECTOR,
    NXEM_ENDING,
    NXEM_GROUP,
    NXEM_SIZES,
    SPECIFIC,
    STEM_GROUP,
    STEM_SIZES,
    stem_of,
)
from qem_dask.storage import system
from qem_dask.storage.output import Output, new_token, remove
from qem_dask.storage.system import PRIVATE_FOLDER
from qem_dask.util.memory import HostArray, Mask, split_range

SHARD_FRAMES = 10_000
_SENSOR_PITCH_METRES = 1e-4
_MASKED_BY_USER = 1 << 8
# For each of our units that scan software does not use, the software's, and how many of ours make one.
_NXEM_UNITS = {"kV": ("V", 1e-3), "us": ("s", 1e6), "mm": ("m", 1e3), "angstrom": ("m", 1e10)}


def shard_name(stem: str, index: int) -> str:
    return f"{stem}_data_{index + 1:06}.h5"


def shard_names(stem: str, frames: int) -> list[str]:
    return [shard_name(stem, index) for index in range(-(-frames // SHARD_FRAMES))]


def companion_names(master: Path) -> tuple[str, str]:
    """Name the files in which readers look for the scan's settings, in the order that they look."""
    return stem_of(master) + NXEM_ENDING, f"{stem_of(master)}.h5"


@contextmanager
def publishing(
    master: Output, others: Sequence[str], master_name: str = "", reserved: Sequence[str] | None = None
) -> Iterator[Path]:
    """Yield a folder to write the files in, then publish them. The master comes last, so it implies the rest.

    Names may lead into folders below the one that holds `master`, which are made private. No existing file
    may have a `reserved` name; by default, the companions' names are reserved. A file that is written under
    a reserved name is published too.
    """
    names = [*others, master_name or master.path.name]
    # Another scan's companion would be taken for this one's, and could reorder its frames.
    companions = [str(Path(names[-1]).with_name(name)) for name in companion_names(Path(names[-1]))]
    beside = companions if reserved is None else reserved
    for path in (master.path.parent / name for name in (names[-1], *others, *beside)):
        if path.parent == master.path.parent or path.parent.exists():
            Output(path).check([], replaceable=False)
    staging, published = master.partial_path(new_token()), []
    try:
        with master.writing():
            staging.mkdir(PRIVATE_FOLDER)
            yield staging
        optional = [name for name in beside if name not in names and (staging / name).exists()]
        for name in (*optional, *names):
            output = Output(master.path.parent / name)
            with master.syncing():
                for path in (*sorted((staging / name).rglob("*"), reverse=True), staging / name):
                    system.sync_path(path)
                make_private_folders(output.path.parent)
            output.publish(staging / name)
            published.append(output.path)
        published.clear()
    finally:
        for path in (staging, *published):
            remove(path)


def missing_folders(folder: Path) -> list[Path]:
    """List a folder and its parents, as far as they do not exist, the outermost first."""
    return [each for each in reversed((folder, *folder.parents)) if not os.path.isdir(each)]


def make_private_folders(folder: Path) -> None:
    for each in missing_folders(folder):
        each.mkdir(PRIVATE_FOLDER, exist_ok=True)


def new_frames(
    file: h5py.File, shape: tuple[int, ...], dtype: np.dtype[Any], name: str = DATA
) -> h5py.Dataset:
    """Create an empty data set that stores each frame as one bitshuffle+LZ4 chunk."""
    layout = {
        "shape": shape,
        "maxshape": (None, *shape[1:]),
        "chunks": (*[1] * (len(shape) - 2), *shape[-2:]),
    }
    return file.create_dataset(name, dtype=dtype, **layout, **hdf5plugin.Bitshuffle(cname="lz4"))


def new_shard(
    file: h5py.File, frames: range, shape: tuple[int, ...], dtype: np.dtype[Any], name: str = DATA
) -> h5py.Dataset:
    """Create the empty data set of a shard that holds these `frames` of the scan, with their numbers."""
    dataset = new_frames(file, shape, dtype, name)
    dataset.attrs.update(image_nr_low=np.uint64(frames.start + 1), image_nr_high=np.uint64(frames.stop))
    _mark_classes(file)
    return dataset


def empty_shards(
    output: Output, folder: Path, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> list[ShardWriter]:
    """Create the shards of a scan in `folder`, for the master `output`. Returns their writers."""
    writers = []
    for index, frames in enumerate(split_range(range(shape[0] * shape[1]), SHARD_FRAMES)):
        path = folder / shard_name(stem_of(output.path), index)
        with writing_hdf5(path) as file:
            new_shard(file, frames, (len(frames), *shape[2:]), dtype)
        writers.append(ShardWriter(output, path, DATA, frames, range(len(frames))))
    return writers


def compress_frames(frames: HostArray) -> list[bytes]:
    """Compress each frame with HDF5's own filter, into the very chunk that a detector would write.

    Test and benchmark data need that. `shards.pack_frames` is much faster, and finds other matches.
    """
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = new_frames(file, frames.shape, frames.dtype)
        dataset[...] = frames
        file.flush()
        chunks = [dataset.id.read_direct_chunk((slot, 0, 0)) for slot in range(len(frames))]
    if any(skipped for skipped, _ in chunks):
        raise AssertionError("HDF5 skipped the bitshuffle filter")
    return [chunk for _, chunk in chunks]


def describe_detector(file: h5py.File, shape: tuple[int, ...], dtype: np.dtype[Any], valid: Mask) -> None:
    """Write the fields that readers of ARINA masters rely on, keeping existing ones that still hold."""
    defaults = {
        f"{DETECTOR}/bit_depth_image": 8 * dtype.itemsize,
        f"{DETECTOR}/x_pixel_size": _SENSOR_PITCH_METRES,
        f"{DETECTOR}/y_pixel_size": _SENSOR_PITCH_METRES,
        f"{SPECIFIC}/y_pixels_in_detector": shape[2],
        f"{SPECIFIC}/x_pixels_in_detector": shape[3],
    }
    mask = file.get(f"{SPECIFIC}/pixel_mask")
    has_flags = isinstance(mask, h5py.Dataset) and mask.shape == valid.shape and mask.dtype.kind in "ui"
    flags = mask[()].astype(np.uint32) if has_flags else np.uint32(0)
    facts = {
        f"{SPECIFIC}/compression": np.bytes_("bslz4"),
        f"{SPECIFIC}/nimages": np.uint64(1),
        f"{SPECIFIC}/ntrigger": np.uint64(shape[0] * shape[1]),
        f"{SPECIFIC}/pixel_mask": np.where(valid, 0, np.where(flags, flags, _MASKED_BY_USER)).astype(
            np.uint32
        ),
    }
    for name in facts:
        file.pop(name, None)
    for name, value in (defaults | facts).items():
        if name not in file:
            file[name] = value


def link_shards(file: h5py.File, names: Sequence[str]) -> None:
    for index, name in enumerate(names):
        file[f"{DATA}_{index + 1:06}"] = h5py.ExternalLink(name, f"/{DATA}")
    _mark_classes(file)


def write_stem_companion(path: Path, raster: tuple[int, ...], calibration: Calibration) -> None:
    """Record the scan's size, and all that this kind of companion can hold of a calibration.

    An existing file keeps its other contents.
    """
    step = calibration.scan_sampling_a
    settings = {
        "High Tension": (calibration.voltage_kv or 0) * 1e3,
        "Camera Length": (calibration.camera_length_mm or 0) / 1e3,
        "Pixel Size": step[0] / 10 if step and step[0] == step[1] else 0,  # in nm
    }
    with _editing(path) as file:
        attributes = file.require_group(STEM_GROUP).attrs
        if step:
            attributes.pop("Pixel Size", None)
        attributes.update({name: [value] for name, value in settings.items() if value})
        attributes["IsPixelSizeCalibrated"] = [int(bool(settings["Pixel Size"]))]
        for field, size in zip(STEM_SIZES, raster, strict=True):
            attributes[field.partition("@")[2]] = [size]


def write_nxem_companion(path: Path, raster: tuple[int, ...], calibration: Calibration) -> None:
    """Record the scan's size and its calibration, but for the rotation, in the NeXus NXem layout.

    An existing file keeps its other contents.
    """
    known = calibration.known()
    with _editing(path) as file:
        for field, length in zip(NXEM_SIZES, raster, strict=True):
            file.pop(field, None)
            file[field] = length
        for name in filter(known.__contains__, FIELDS):
            quantities, own_unit = FIELDS[name]
            unit, size = _NXEM_UNITS.get(own_unit, (own_unit, 1))
            for quantity, value in zip(quantities, np.atleast_1d(known[name]), strict=True):
                field = f"{NXEM_GROUP}/{quantity.replace('_row', '_y').replace('_column', '_x')}"
                file.pop(field, None)
                file.create_dataset(field, data=value / size).attrs["units"] = np.bytes_(unit)


@contextmanager
def _editing(path: Path) -> Iterator[h5py.File]:
    """Change a small HDF5 file in memory. A file that is missing, or is no HDF5 file, is begun anew."""
    exists = h5py.is_hdf5(path)
    buffer = io.BytesIO(path.read_bytes() if exists else b"")
    with h5py.File(buffer, "r+" if exists else "w") as file:
        yield file
    path.write_bytes(buffer.getvalue())


def _mark_classes(file: h5py.File) -> None:
    for name, kind in (("entry", "NXentry"), ("entry/data", "NXdata")):
        if name in file:
            file[name].attrs.setdefault("NX_class", np.bytes_(kind))

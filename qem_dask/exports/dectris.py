"""Write an acquisition as a Dectris detector would: a master, bitshuffle+LZ4 shards and a companion."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np

from qem_dask.sources.hdf5.dectris import (
    DATA,
    DETECTOR,
    NXEM_ENDING,
    SPECIFIC,
    STEM_GROUP,
    STEM_SIZES,
    stem_of,
)
from qem_dask.storage import system
from qem_dask.storage.output import Output, new_token, remove
from qem_dask.storage.system import PRIVATE_FOLDER
from qem_dask.util.memory import HostArray, Mask

SHARD_FRAMES = 10_000
_SENSOR_PITCH_METRES = 1e-4
_MASKED_BY_USER = 1 << 8


def shard_name(stem: str, index: int) -> str:
    return f"{stem}_data_{index + 1:06}.h5"


def companion_names(master: Path) -> tuple[str, str]:
    """Name the files in which readers look for the scan's settings, in the order that they look."""
    return stem_of(master) + NXEM_ENDING, f"{stem_of(master)}.h5"


@contextmanager
def publishing(
    master: Output, others: Sequence[str], master_name: str = "", reserved: Sequence[str] | None = None
) -> Iterator[Path]:
    """Yield a folder to write the files in, then publish them. The master comes last, so it implies the rest.

    Names may lead into folders below the one that holds `master`, which are made private. No existing file
    may have a `reserved` name; by default, the companions' names are reserved.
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
        for name in names:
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


@contextmanager
def writing_hdf5(path: Path, mode: str = "w") -> Iterator[h5py.File]:
    """Open an HDF5 file for writing, so that a failed write becomes one plain OSError.

    HDF5's own error is a dump of its state, and closing the file then fails too.
    """
    try:
        file = h5py.File(path, mode, locking=False)
        try:
            yield file
        except BaseException:
            with suppress(OSError, RuntimeError):
                file.close()
            raise
        try:
            file.close()
        except RuntimeError as error:
            raise OSError(f"HDF5 could not finish {path.name}") from error
    except OSError as error:
        if error.errno:
            raise OSError(error.errno, os.strerror(error.errno)) from None
        raise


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


def write_shards(
    folder: Path,
    names: Sequence[str],
    shards: Sequence[range],
    detector: tuple[int, ...],
    dtype: np.dtype[Any],
    chunks: Iterator[bytes],
) -> None:
    """Write a shard for each name and range of frames, taking one compressed chunk for each frame."""
    for name, frames in zip(names, shards, strict=True):
        with writing_hdf5(folder / name) as file:
            dataset = new_shard(file, frames, (len(frames), *detector), dtype)
            for slot in range(len(frames)):
                dataset.id.write_direct_chunk((slot, 0, 0), next(chunks))


def compress_frames(frames: HostArray) -> list[bytes]:
    """Compress each frame into the chunk that a shard would hold."""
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


def write_companion(path: Path, raster: tuple[int, ...], settings: Mapping[str, float]) -> None:
    """Write a companion with the scan's size and `settings` as attributes of its "STEM Metadata" group."""
    sizes = {field.partition("@")[2]: size for field, size in zip(STEM_SIZES, raster, strict=False)}
    sizes["IsPixelSizeCalibrated"] = int("Pixel Size" in settings)
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        group = file.create_group(STEM_GROUP)
        for name, value in {**sizes, **settings}.items():
            group.attrs[name] = [value]
    path.write_bytes(buffer.getvalue())


def _mark_classes(file: h5py.File) -> None:
    for name, kind in (("entry", "NXentry"), ("entry/data", "NXdata")):
        if name in file:
            file[name].attrs.setdefault("NX_class", np.bytes_(kind))

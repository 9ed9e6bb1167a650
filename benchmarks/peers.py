"""What a user would do without qem_dask, with one process for each core."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import hdf5plugin  # noqa: F401  (registers the filters)
import numpy as np
from distributed import Client, LocalCluster

from qem_dask.sources.hdf5.reader import ShardReader
from qem_dask.sources.source import Source
from qem_dask.util.memory import HostArray

_TASK_FRAMES = 2048
_READ_FRAMES = 32  # few enough to stay in the processor's cache
_ZARR_FRAMES = 256


class Slab(NamedTuple):
    path: Path
    name: str
    start: int
    stop: int


@contextmanager
def process_cluster(workers: int, threads: int = 1) -> Iterator[Any]:
    loopback: dict[str, Any] = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            memory_limit=0,
            silence_logs=logging.CRITICAL,
            **loopback,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.run(_import_everything)
        yield client


def slabs(source: Source) -> list[list[Slab]]:
    """For each task, the parts of shards that hold its frames."""
    assert isinstance(source.reader, ShardReader)
    tasks = []
    for first in range(0, source.frames, _TASK_FRAMES):
        stop = min(first + _TASK_FRAMES, source.frames)
        tasks.append(
            [
                Slab(
                    shard.array.file.path,
                    shard.array.name,
                    max(first - shard.first, 0),
                    min(stop, shard.stop) - shard.first,
                )
                for shard in source.reader.part(range(first, stop)).shards
            ]
        )
    return tasks


def read_with_h5py(client: Any, source: Source, mask: HostArray | None = None) -> HostArray:
    """Merely read, through one small buffer, or with a mask also make its virtual image."""
    return np.concatenate(client.gather(client.map(_read, slabs(source), mask=mask, pure=False)))


def read_dense_with_h5py(client: Any, source: Source) -> None:
    """Each task's frames into a new array, as the chunks of a Dask array are read."""
    client.gather(client.map(_read_dense, slabs(source), pure=False))


def convert_to_zarr(client: Any, source: Source, path: Path) -> int:
    """Blosc-Zstd level 1 with bitshuffle, unverified and unsynced. Returns its size."""
    import zarr

    blosc = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="bitshuffle")
    shape, chunks = (source.frames, *source.shape[2:]), (_ZARR_FRAMES, *source.shape[2:])
    zarr.create_array(str(path), shape=shape, chunks=chunks, dtype=source.dtype, compressors=blosc)
    firsts = range(0, source.frames, _TASK_FRAMES)
    client.gather(client.map(_write_zarr, slabs(source), firsts, path=path, pure=False))
    return sum(file.stat().st_size for file in path.rglob("*"))


def discard_zarr(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)


def _import_everything() -> None:
    import qem_dask.conversion.graph  # noqa: F401


def _batches(task: list[Slab], length: int) -> Iterator[HostArray]:
    for path, name, start, stop in task:
        with h5py.File(path, "r", locking=False) as file:
            dataset = file[name]
            buffer = np.empty((length, *dataset.shape[1:]), dataset.dtype)
            for at in range(start, stop, length):
                frames = buffer[: min(length, stop - at)]
                dataset.read_direct(frames, np.s_[at : at + len(frames)])
                yield frames


def _read(task: list[Slab], mask: HostArray | None) -> HostArray:
    pixels = np.flatnonzero(mask) if mask is not None else np.empty(0, int)
    return np.concatenate(
        [
            frames.reshape(len(frames), -1).take(pixels, axis=1).sum(axis=1)
            for frames in _batches(task, _READ_FRAMES)
        ]
    )


def _read_dense(task: list[Slab]) -> int:
    return sum(map(len, _batches(task, _TASK_FRAMES)))


def _write_zarr(task: list[Slab], first: int, path: Path) -> None:
    import zarr

    parts = list(_batches(task, _TASK_FRAMES))
    frames = parts[0] if len(parts) == 1 else np.concatenate(parts)
    zarr.open_array(str(path), mode="r+")[first : first + len(frames)] = frames

"""Streaming a scan out to Zarr, .npy or Dectris HDF5.

Tasks decode and compress, and this process alone writes. So workers need not see the output, and
a task that outlives a failed run leaves nothing behind.
"""

import io
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask import system
from qem_dask.backends.base import Backend
from qem_dask.format.calibration import read_calibration
from qem_dask.format.encoding import split_range
from qem_dask.graphs.array import scan_tile
from qem_dask.graphs.driver import Call, run_in_order
from qem_dask.graphs.run import Run
from qem_dask.graphs.tasks import label
from qem_dask.memory import MIB, HostArray
from qem_dask.reading.archive import ARCHIVE_ENDING
from qem_dask.reading.fetch import fetch
from qem_dask.reading.opened import Opened
from qem_dask.reading.stores import LazyStore
from qem_dask.sink import dectris
from qem_dask.sink.output import Output
from qem_dask.sink.partial import PartialFile
from qem_dask.sink.restoring import Restored
from qem_dask.sink.zarr_array import ZarrArray
from qem_dask.sources.names import stem_of
from qem_dask.sources.shard_reader import serpentine_order
from qem_dask.sources.stored import positions_of
from qem_dask.text import listed
from qem_dask.timeline import Timeline

_TASK_BYTES = 160 * MIB
_ZARR_CHUNK_BYTES = 8 * MIB
_USUAL_RATIO = 4  # of dense to compressed bytes; the driver corrects it


class _Job(NamedTuple):
    """`function(backend, timeline, *arguments)` turns `frames` into what is written."""

    frames: range
    function: Callable[..., Any]
    arguments: tuple[object, ...]


def export_npy(run: Run, opened: Opened, output: Output) -> list[Path]:
    store, header = opened.store, io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": store.dtype.str, "fortran_order": False, "shape": store.shape}
    )
    output.check_space(len(_all_frames(store)) * _frame_bytes(store))
    jobs = [_Job(part, _decode, (store.part(part), part)) for part in _stretches(store)]
    with (
        output.staged() as path,
        closing(PartialFile(output, path, create=True)) as file,
        closing(_results(run, opened, jobs, ratio=1)) as results,
    ):
        file.write(header.getvalue(), 0)
        for job, values in zip(jobs, results, strict=True):
            file.append(values.ravel().view(np.uint8), header.tell() + job.frames.start * _frame_bytes(store))
        file.sync()
    return [output.path]


def export_zarr(run: Run, opened: Opened, output: Output, zarr_format: int) -> list[Path]:
    store, jobs = opened.store, []
    tile = scan_tile(store.shape, store.dtype.itemsize, _ZARR_CHUNK_BYTES)
    array = ZarrArray(zarr_format, store.shape, store.dtype, tile)
    chunks = array.chunks()
    parts, per_task = list(chunks.values()), max(len(_stretches(store)[0]) // (tile[0] * tile[1]), 1)
    for start in range(0, len(parts), per_task):
        group = parts[start : start + per_task]
        frames = range(group[0].start, group[-1].stop)
        jobs.append(_Job(frames, _zarr_chunks, (store.part(frames), frames, array, list(map(len, group)))))

    with output.staged() as folder, closing(_results(run, opened, jobs)) as results:
        with output.writing():
            array.create(folder, read_calibration(opened.scientific), store.valid)
        for name, chunk in zip(chunks, chain.from_iterable(results), strict=True):
            with output.writing():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with closing(PartialFile(output, folder / name, create=True)) as file:
                file.append(np.frombuffer(chunk, np.uint8), 0)
        with output.syncing():
            _sync_tree(folder)
    return [output.path]


def export_dectris(run: Run, opened: Opened, master: Output) -> list[Path]:
    store, jobs = opened.store, []
    shards = split_range(_all_frames(store), dectris.SHARD_FRAMES)
    names = [dectris.shard_name(stem_of(master.path), index) for index in range(len(shards))]
    restored = Restored(opened.description(), str(opened.path), master.path)
    others = [*names, *restored.companion_names]
    with dectris.publishing(master, others) as staging:
        restored.write(staging, names, store.shape, store.dtype, store.valid)
        # Readers undo the order that the companion declares, so the frames must be in it.
        columns = store.shape[1] if restored.is_serpentine(staging, store.shape) else None
        for part in _stretches(store):
            positions = serpentine_order(positions_of(part), columns)
            needed = store.part(range(positions.min(), positions.max() + 1))
            jobs.append(_Job(part, _shard_chunks, (needed, part, columns)))
        with closing(_results(run, opened, jobs)) as results:
            chunks = chain.from_iterable(results)
            dectris.write_shards(staging, names, shards, store.shape[2:], store.dtype, chunks)
        lost = restored.lost_calibration(staging, store.shape)
    if lost:
        run.warn(f"{master.path} does not record the {listed(lost)} of {opened.path}. Keep a note of that.")
    if restored.unused:
        run.warn(
            f"{master.path} lacks the other contents of {listed(restored.unused)}. "
            f"Export to a name ending in {ARCHIVE_ENDING} for those."
        )
    return [master.path.with_name(name) for name in (master.path.name, *others)]


def _results(
    run: Run, opened: Opened, jobs: Sequence[_Job], ratio: int = _USUAL_RATIO
) -> Generator[Any, None, None]:
    sizes = (len(job.frames) * _frame_bytes(opened.store) for job in jobs)
    calls = (
        Call("export", label(job.frames), job.function, job.arguments, size // ratio, 2 * size)
        for job, size in zip(jobs, sizes, strict=True)
    )
    with (
        run.crew_that_reaches(opened.expectations) as crew,
        run.progress.task("Exporting", opened.path.name, opened.store) as advance,
        closing(run_in_order(crew, calls, run.timeline)) as finished,
    ):
        for job, (value, _) in zip(jobs, finished, strict=True):
            advance(len(job.frames))
            yield value


def _all_frames(store: LazyStore) -> range:
    return range(store.shape[0] * store.shape[1])


def _frame_bytes(store: LazyStore) -> int:
    return store.valid.size * store.dtype.itemsize


def _stretches(store: LazyStore) -> list[range]:
    rows, columns = scan_tile(store.shape, store.dtype.itemsize, _TASK_BYTES)
    return split_range(_all_frames(store), rows * columns)


def _sync_tree(root: Path) -> None:
    for folder, _, names in os.walk(root, topdown=False):
        for name in names:
            system.sync_path(Path(folder, name))
        system.sync_path(Path(folder))


def _decode(
    backend: Backend, timeline: Timeline, store: LazyStore, frames: range, serpentine: int | None = None
) -> HostArray:
    """Frames x pixels. `serpentine` is the length of the rows of which every other runs backwards."""
    positions = serpentine_order(positions_of(frames), serpentine)
    values: HostArray = fetch(store, backend, positions, None, threads=1)
    return values


def _shard_chunks(
    backend: Backend, timeline: Timeline, store: LazyStore, frames: range, serpentine: int | None
) -> list[bytes]:
    values = _decode(backend, timeline, store, frames, serpentine)
    return dectris.compress_frames(values.reshape(-1, *store.shape[2:]))


def _zarr_chunks(
    backend: Backend, timeline: Timeline, store: LazyStore, frames: range, array: ZarrArray, sizes: list[int]
) -> list[bytes]:
    values = _decode(backend, timeline, store, frames)
    return [array.compress(chunk) for chunk in np.split(values, np.cumsum(sizes)[:-1])]

"""Streaming a scan out to Zarr, .npy or Dectris HDF5."""

import io
import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask import system
from qem_dask.backends.base import Backend
from qem_dask.errors import UsageError
from qem_dask.format.calibration import axis_scales, read_calibration
from qem_dask.format.document import Description
from qem_dask.format.encoding import split_range
from qem_dask.graphs.array import scan_tile
from qem_dask.graphs.driver import Call, run_in_order
from qem_dask.graphs.run import Run
from qem_dask.graphs.tasks import label
from qem_dask.graphs.worker_side import Expectation
from qem_dask.memory import MIB, HostArray
from qem_dask.reading.fetch import fetch
from qem_dask.reading.stores import LazyStore
from qem_dask.sink import dectris, restoring
from qem_dask.sink.output import Output
from qem_dask.sink.partial import PartialFile
from qem_dask.sources.names import stem_of
from qem_dask.sources.shard_reader import serpentine_order
from qem_dask.sources.stored import positions_of
from qem_dask.timeline import Timeline

_TASK_BYTES = 160 * MIB
_ZARR_CHUNK_BYTES = 8 * MIB


class Export(NamedTuple):
    run: Run
    store: LazyStore
    files: Sequence[Expectation]  # that the store reads
    name: str
    description: Description
    output: Output

    def results(
        self, jobs: Sequence[tuple[range, Call]], also: Sequence[Expectation] = ()
    ) -> Generator[Any, None, None]:
        with (
            self.run.crew_that_reaches([*self.files, *also]) as crew,
            self.run.progress.task("Exporting", Path(self.name).name, self.store) as advance,
            closing(run_in_order(crew, (call for _, call in jobs), self.run.timeline)) as finished,
        ):
            for (frames, _), (value, _) in zip(jobs, finished, strict=True):
                advance(len(frames))
                yield value

    def stretches(self, frames: range) -> list[range]:
        rows, columns = scan_tile(self.store.shape, self.store.dtype.itemsize, _TASK_BYTES)
        return split_range(frames, rows * columns)


def export_npy(export: Export) -> list[Path]:
    store, header = export.store, io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": store.dtype.str, "fortran_order": False, "shape": store.shape}
    )
    frame_bytes, frames = (store.valid.size * store.dtype.itemsize, range(store.shape[0] * store.shape[1]))
    export.output.check_space(len(frames) * frame_bytes)
    parts = export.stretches(frames)
    jobs = [
        (
            part,
            Call(
                "export", label(part), _decode, (store.part(part), part), len(part) * frame_bytes, _TASK_BYTES
            ),
        )
        for part in parts
    ]
    with export.output.staged() as path, closing(PartialFile(export.output, path, create=True)) as file:
        file.write(header.getvalue(), 0)
        for part, values in zip(parts, export.results(jobs), strict=True):
            file.append(values.ravel().view(np.uint8), header.tell() + part.start * frame_bytes)
        file.sync()
    return [export.output.path]


def export_zarr(export: Export, zarr_format: int | None) -> list[Path]:
    store = export.store
    rows, columns = store.shape[:2]
    chunk = scan_tile(store.shape, store.dtype.itemsize, _ZARR_CHUNK_BYTES)
    tile = scan_tile(store.shape, store.dtype.itemsize, _TASK_BYTES)
    height, width = (
        -(-size // step) * step for size, step in zip(tile, chunk, strict=True)
    )  # tasks share no chunk
    with export.output.staged() as path:
        with export.output.writing():
            _create_zarr(path, export, (*chunk, *store.shape[2:]), zarr_format)
        jobs = []
        for down in split_range(range(rows), height):
            for across in split_range(range(columns), width):
                frames = range(down[0] * columns + across[0], down[-1] * columns + across.stop)
                arguments = (store.part(frames), frames, export.output, path, (down, across))
                jobs.append(
                    (frames, Call("export", label(frames), _write_zarr, arguments, 0, 2 * _TASK_BYTES))
                )
        _drain(export.results(jobs, [(str(path), None, None)]))
        with export.output.syncing():
            for folder, _, names in os.walk(path, topdown=False):
                for name in (*names, ""):
                    system.sync_path(Path(folder, name))
    return [export.output.path]


def export_dectris(export: Export) -> list[Path]:
    """Tasks compress, and this process writes: a shard is one file, so it has one writer."""
    store, master = export.store, export.output
    shards = split_range(range(store.shape[0] * store.shape[1]), dectris.SHARD_FRAMES)
    names = [dectris.shard_name(stem_of(master.path), index) for index in range(len(shards))]
    restored = restoring.Restored(export.description, export.name, master.path)
    # The companion that comes back says serpentine, so the frames must be in that order again.
    columns = store.shape[1] if restored.is_serpentine else None
    frame_bytes, jobs = store.valid.size * store.dtype.itemsize, []
    for part in export.stretches(range(shards[-1].stop)):
        positions = serpentine_order(positions_of(part), columns)
        arguments = (store.part(range(positions.min(), positions.max() + 1)), part, columns)
        jobs.append(
            (
                part,
                Call(
                    "export", label(part), _compress, arguments, len(part) * frame_bytes // 4, 2 * _TASK_BYTES
                ),
            )
        )

    others = [*names, *restored.companion_names]
    with dectris.publishing(master, others) as staging, closing(export.results(jobs)) as results:
        chunks = (chunk for part in results for chunk in part)
        dectris.write_shards(staging, names, shards, store.shape[2:], store.dtype, chunks)
        restored.write(staging, names, store.shape, store.dtype, store.valid)
    return [master.path.with_name(name) for name in (master.path.name, *others)]


def _drain(results: Iterable[object]) -> None:
    for _ in results:
        pass


def _decode(
    backend: Backend,
    timeline: Timeline,
    store: LazyStore,
    frames: range,
    serpentine_columns: int | None = None,
) -> HostArray:
    values: HostArray = fetch(
        store, backend, serpentine_order(positions_of(frames), serpentine_columns), None, threads=1
    )
    return values


def _compress(
    backend: Backend, timeline: Timeline, store: LazyStore, frames: range, serpentine_columns: int | None
) -> list[bytes]:
    return dectris.compress_frames(
        _decode(backend, timeline, store, frames, serpentine_columns).reshape(-1, *store.shape[2:])
    )


def _write_zarr(
    backend: Backend,
    timeline: Timeline,
    store: LazyStore,
    frames: range,
    output: Output,
    path: Path,
    region: tuple[range, range],
) -> None:
    values = _decode(backend, timeline, store, frames).reshape(*map(len, region), *store.shape[2:])
    with output.writing():
        _zarr().open_array(str(path), mode="r+")[tuple(slice(axis.start, axis.stop) for axis in region)] = (
            values
        )


def _zarr() -> Any:
    try:
        import zarr
    except ImportError:
        raise UsageError(
            "Exporting to Zarr needs the zarr package. Install it with pip install zarr."
        ) from None
    return zarr


def _create_zarr(path: Path, export: Export, chunks: tuple[int, ...], zarr_format: int | None) -> None:
    zarr, store = _zarr(), export.store
    is_current = hasattr(zarr, "create_array")
    if zarr_format not in (None, 2, 3 if is_current else 2):
        raise UsageError(
            f"Zarr format {zarr_format} cannot be written: the formats are 2 and, from zarr 3 on, 3."
        )
    calibration = read_calibration(export.description.scientific)
    axes = list(axis_scales(calibration))
    attributes = {
        "axes": [axis._asdict() for axis in axes],
        "calibration": calibration.known(),
        "flagged_pixels": np.argwhere(~store.valid).tolist(),
    }
    layout = {"shape": store.shape, "chunks": chunks, "dtype": store.dtype, "fill_value": 0}
    names = [axis.name for axis in axes]
    if is_current and zarr_format != 2:
        blosc = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="bitshuffle")
        array = zarr.create_array(str(path), compressors=blosc, dimension_names=names, **layout)
    else:
        from numcodecs import Blosc

        version = {"zarr_format": 2} if is_current else {}
        array = zarr.open_array(
            str(path), mode="w-", compressor=Blosc("zstd", 1, Blosc.BITSHUFFLE), **layout, **version
        )
        attributes["_ARRAY_DIMENSIONS"] = names
    array.attrs.update(attributes)

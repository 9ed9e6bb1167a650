"""Streaming a scan out to Zarr, .npy, Dectris HDF5, .hspy or .emd.

Tasks decode and compress, and this process alone writes. So workers need not see the output, and
a task that outlives a failed run leaves nothing behind.
"""

import io
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import h5py
import numpy as np

from qem_dask.analysis.array import scan_tile
from qem_dask.analysis.indexing import decode_into
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import get_backend
from qem_dask.errors import MismatchError
from qem_dask.execution.graph import Step
from qem_dask.execution.run import Run
from qem_dask.execution.workers import joined
from qem_dask.exports import dectris
from qem_dask.exports.embedded import ExportMetadata
from qem_dask.exports.hdf5_arrays import new_array
from qem_dask.exports.shards import (
    Chunks,
    ShardWriter,
    in_writing_order,
    pack_frames,
    write_shards,
    writing_hdf5,
)
from qem_dask.exports.zarr_array import ZarrArray, frames_of_tiles, open_zarr
from qem_dask.format.calibration import read_calibration
from qem_dask.metadata.selection import Selection
from qem_dask.sources import open_source
from qem_dask.sources.arrays import open_array
from qem_dask.sources.hdf5.dectris import stem_of
from qem_dask.sources.source import Reader, Source, serpentine_order
from qem_dask.storage import system
from qem_dask.storage.output import Output, PartialFile
from qem_dask.storage.readback import FromStorage
from qem_dask.storage.system import PRIVATE_FOLDER
from qem_dask.util.memory import MIB, HostArray, Indices, as_indices, as_range, new_table
from qem_dask.util.text import listed, shape_text
from qem_dask.util.threads import in_parallel
from qem_dask.verification.comparison import Comparison, compare_counts, difference_lines

_TASK_BYTES = 32 * MIB  # at least, decoded
_CHUNK_BYTES = 8 * MIB  # at most, in an array of chunks


class Export:
    """One export of a scan. The methods `npy`, `hdf5`, `zarr` and `dectris` write it, and list its files."""

    def __init__(self, run: Run, source: Source, output: Output, *, verify: bool) -> None:
        self._run = run
        self._source = source
        self._output = output
        self._verify = verify
        self._frame_bytes = source.valid.size * source.dtype.itemsize
        everything = range(source.frames)
        units = [everything[share] for share in source.reader.cut(everything)]
        # Tasks follow the source's own chunks, so that none is decoded twice.
        self._task_ranges = list(map(joined, _grouped(units, _TASK_BYTES // self._frame_bytes)))
        self.counts_compared = 0
        self.verified = False

    def npy(self) -> list[Path]:
        source, output = self._source, self._output
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": source.dtype.str, "fortran_order": False, "shape": source.shape}
        )
        output.check_space(source.frames * self._frame_bytes)
        with output.staged() as path:
            with closing(PartialFile(output, path, create=True)) as file:
                file.write(header.getvalue(), 0)
                self._write_dense(file, [(range(source.frames), header.tell())])
            self._read_back(path, lambda: _array_source(_NpyFile(path)))
        return [output.path]

    def hdf5(self, describe: Callable[[h5py.File, Source], h5py.Group]) -> list[Path]:
        """Write one HDF5 file. `describe` fills it with metadata, and gives the group for the array."""
        source, output = self._source, self._output
        # HDF5 stores a chunk at an edge in full size, so the scan is divided evenly.
        largest = scan_tile(source.shape, source.dtype.itemsize, _CHUNK_BYTES)
        rows, columns = (
            math.ceil(size / math.ceil(size / most))
            for size, most in zip(source.shape, largest, strict=False)
        )
        tiles, chunks = frames_of_tiles(source.shape, (rows, columns)), list[Any]()
        output.check_space(len(tiles) * rows * columns * self._frame_bytes)
        with output.staged() as path:
            with closing(PartialFile(output, path, create=True)) as file:
                with output.writing(), writing_hdf5(path) as content:
                    array = new_array(describe(content, source), source, (rows, columns))
                    array.id.chunk_iter(chunks.append)
                    selection = Selection(dataset=array.name, axes="y,x,ky,kx", needs_calibration=False)
                self._write_dense(file, [(tiles[each.chunk_offset[:2]], each.byte_offset) for each in chunks])
            self._read_back(path, lambda: open_source(path, selection))
        return [output.path]

    def zarr(self, zarr_format: int) -> list[Path]:
        source, output = self._source, self._output
        tile = scan_tile(source.shape, source.dtype.itemsize, _CHUNK_BYTES)
        array = ZarrArray(zarr_format, source.shape, source.dtype, tile)
        chunks = array.chunks()
        groups = _grouped(list(chunks.values()), len(self._task_ranges[0]))
        tasks = [self._task(joined(group), _zarr_chunks, array, list(map(len, group))) for group in groups]
        with output.staged() as folder:
            with output.writing():
                folder.mkdir(PRIVATE_FOLDER)
                array.create(folder, source.scientific, source.valid)
            with self._results(tasks) as results:
                for name, chunk in zip(chunks, chain.from_iterable(results), strict=True):
                    with output.writing():
                        (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with closing(PartialFile(output, folder / name, create=True)) as file:
                        file.append(np.frombuffer(chunk, np.uint8), 0)
            with output.syncing():
                output.access.grant_tree(folder)
                in_parallel([partial(system.sync_path, path) for path in (*folder.rglob("*"), folder)])
            self._read_back(folder, lambda: _array_source(open_zarr(folder)))
        return [output.path]

    def dectris(self) -> list[Path]:
        source, master = self._source, self._output
        names = dectris.shard_names(stem_of(master.path), source.frames)
        restored = ExportMetadata(source.description_of_copy(), source.name, master.path)
        with dectris.publishing(master, [*names, *restored.companion_names]) as staging:
            restored.write(staging, names, source.shape, source.dtype, source.valid)
            # Readers undo the order that the companion declares, so the frames must be in it.
            columns = source.shape[1] if restored.is_serpentine(staging, source.shape) else None
            self.to_shards(dectris.empty_shards(master, staging, source.shape, source.dtype), columns)
            reopen = partial(open_source, staging / master.path.name, Selection(source.shape[:2]))
            written = reopen()
            if restored.lost_calibration(read_calibration(written.scientific)):
                restored.record_calibration(staging, source.shape)
                written = reopen()
            master.access.grant_tree(staging)
            self._read_back(staging, lambda: written)
            others = sorted({path.name for path in staging.iterdir()} - {master.path.name, *names})
        if lost := restored.lost_calibration(read_calibration(written.scientific)):
            self._run.warn(
                f"{master.path} does not record the {listed(lost)} of {source.name}. Keep a note of that."
            )
        if source.shape[0] != source.shape[1]:
            self._run.warn(
                "Other programs' ARINA readers take a scan to be square. Pass py4DSTEM "
                f"scan_width={source.shape[0]}, and RosettaSciIO navigation_shape={source.shape[:2]}. "
                "Or export to .emd or .hspy, which they open as they are."
            )
        if restored.unused:
            self._run.warn(
                f"{master.path} lacks the other contents of {listed(restored.unused)}. "
                "restore gives those back."
            )
        return [master.path.with_name(name) for name in (master.path.name, *names, *others)]

    def to_shards(self, shards: Sequence[ShardWriter], serpentine: int | None) -> None:
        """Compress all the frames into shards, in the order in which they were recorded."""
        parts = in_writing_order(shards, self._task_ranges)
        with self._results(
            [self._task(part, _packed, part, serpentine=serpentine) for part in parts]
        ) as results:
            write_shards(shards, results)

    @contextmanager
    def frames(self, serpentine: int | None) -> Iterator[Iterator[tuple[range, HostArray]]]:
        """Decode all the frames, one task's range at a time, in the order in which they were recorded."""
        tasks = [self._task(part, _decode, serpentine=serpentine) for part in self._task_ranges]
        with self._results(tasks) as results:
            yield zip(self._task_ranges, results, strict=True)

    def _write_dense(self, file: PartialFile, places: Sequence[tuple[range, int]]) -> None:
        """Write all the frames uncompressed, and sync them. `places` has the offset of each run of frames."""
        with self.frames(None) as batches:
            for part, values in batches:
                first = bisect_right(places, part.start, key=lambda place: place[0].stop)
                stop = bisect_left(places, part.stop, key=lambda place: place[0].start)
                for frames, offset in places[first:stop]:
                    start = max(frames.start, part.start)
                    share = values[start - part.start : frames.stop - part.start]
                    file.append(
                        share.ravel().view(np.uint8), offset + (start - frames.start) * self._frame_bytes
                    )
        file.sync()

    def _task(
        self,
        frames: range,
        function: Callable[..., Any],
        *more: object,
        serpentine: int | None = None,
    ) -> Step:
        """Make the task for some frames. `serpentine` is the row length, if every other row is reversed."""
        positions = serpentine_order(as_indices(frames), serpentine)
        size = len(frames) * self._frame_bytes
        reader = self._source.reader.part(range(positions.min(), positions.max() + 1))
        return Step(function, (reader, as_range(positions), *more), scratch_bytes=2 * size)

    @contextmanager
    def _results(self, tasks: Sequence[Step]) -> Iterator[Iterator[Any]]:
        """Run the tasks with a progress bar, and give their results in order."""

        def advancing() -> Iterator[Any]:
            values = workers.in_order("export", tasks, max(task.scratch_bytes for task in tasks) // 2)
            for task, value in zip(tasks, values, strict=True):
                advance(len(cast(Sized, task.arguments[1])))
                yield value

        # The counts are needed on the host, and a core decodes them about as fast as it copies a GPU's.
        run = replace(self._run, backend="cpu") if self._run.backend == "auto" else self._run
        with (
            run.workers([self._source], or_here=True) as workers,
            self._run.progress.task("Exporting", Path(self._source.name).name, self._source) as advance,
        ):
            yield advancing()

    def _read_back(self, staged: Path, open_written: Callable[[], Source]) -> None:
        """If asked to verify, compare the unpublished export with the source, reading it from storage."""
        if not self._verify:
            return
        storage = FromStorage(list(filter(Path.is_file, (staged, *staged.rglob("*")))), self._run.warn)
        source, written = self._source, open_written()
        if (written.shape, written.dtype) != (source.shape, source.dtype):
            problem = [f"it holds {shape_text(written.shape)} {written.dtype}."]
        elif written.path and not np.array_equal(written.valid, source.valid):
            problem = ["its mask differs."]
        else:
            differences, _ = compare_counts(
                self._run, Comparison(source, written, storage if written.path else None)
            )
            problem = difference_lines(source, differences, "export", "source")
            self.counts_compared = differences.compared
            self.verified = storage.is_sure and not differences.from_cache
        if problem:
            raise MismatchError(
                f"{self._output.path} did not read back as {source.name}: {problem[0]}",
                *problem[1:],
                "It was not kept. Check its disk, then export again.",
            )


class _NpyFile:
    """A .npy file that is mapped only during a read, since Windows cannot rename or remove a mapped file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        array = np.load(path, mmap_mode="r")
        self.shape, self.dtype = array.shape, array.dtype

    def __getitem__(self, box: Any) -> HostArray:
        return np.array(np.load(self._path, mmap_mode="r")[box])


def _array_source(array: Any) -> Source:
    return open_array(array, Selection(), np.asarray)


def _grouped(parts: Sequence[range], least: int) -> list[list[range]]:
    """Group consecutive parts of a scan, so that each group but the last has at least `least` frames."""
    groups: list[list[range]] = []
    for part in parts:
        if not groups or len(joined(groups[-1])) >= least:
            groups.append([])
        groups[-1].append(part)
    return groups


def _decode(backend: Backend, reader: Reader, positions: Indices | range) -> HostArray:
    # Pooled memory, since the page faults of fresh memory would take longer than decoding does.
    values = new_table(get_backend("cpu").host_buffer, len(positions), reader.pixels, reader.dtype)
    decode_into(values, reader, backend, as_indices(positions), None, in_task=True)
    return values


def _packed(backend: Backend, reader: Reader, positions: Indices | range, frames: range) -> Chunks:
    return pack_frames(frames, _decode(backend, reader, positions), get_backend("cpu").host_buffer)


def _zarr_chunks(
    backend: Backend, reader: Reader, positions: range, array: ZarrArray, sizes: list[int]
) -> list[bytes]:
    values = _decode(backend, reader, positions)
    return [array.compress(chunk) for chunk in np.split(values, np.cumsum(sizes)[:-1])]

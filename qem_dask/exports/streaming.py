"""Streaming a scan out to Zarr, .npy, Dectris HDF5, .hspy or .emd.

Tasks decode and compress, and this process alone writes. So workers need not see the output, and
a task that outlives a failed run leaves nothing behind.
"""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from qem_dask.analysis.array import scan_tile
from qem_dask.analysis.indexing import decode_into
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import running_backends
from qem_dask.errors import MismatchError
from qem_dask.execution.graph import Step, worker_address
from qem_dask.execution.run import Run
from qem_dask.execution.workers import joined, run_jobs, split_evenly
from qem_dask.exports import dectris
from qem_dask.exports.embedded import ExportMetadata
from qem_dask.exports.hdf5_arrays import new_array
from qem_dask.exports.shards import (
    FILES_AT_ONCE,
    ShardWriter,
    in_writing_order,
    overlapping,
    pack_frames,
    write_shards,
    writing_hdf5,
)
from qem_dask.exports.zarr_array import ZarrArray, frames_of_tiles, open_zarr
from qem_dask.format.calibration import read_calibration
from qem_dask.metadata.selection import Selection
from qem_dask.sources.arrays import open_array
from qem_dask.sources.hdf5.acquisition import open_acquisition
from qem_dask.sources.hdf5.dectris import stem_of
from qem_dask.sources.source import Reader, Source, serpentine_order
from qem_dask.storage import system
from qem_dask.storage.output import Output, PartialFile
from qem_dask.storage.readback import FromStorage
from qem_dask.storage.system import PRIVATE_FOLDER
from qem_dask.util.memory import MIB, HostArray, as_indices, new_table, split_range
from qem_dask.util.text import listed, shape_text
from qem_dask.util.threads import Background, Result, in_parallel
from qem_dask.verification.comparison import Comparison, compare_counts, difference_lines

_TASK_BYTES = 32 * MIB  # at least, decoded
_SHORT_TASK_BYTES = 160 * MIB  # at most
_BATCH_BYTES = 40 * MIB
_CHUNK_BYTES = 8 * MIB  # at most, in an array of chunks
_Finish = Callable[[range, HostArray], Result]  # takes some frames' numbers, and their values as rows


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
        # A task takes one part. Parts follow the source's own chunks, so that none is read twice.
        self._parts = _joined_up(units, _TASK_BYTES // self._frame_bytes)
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
                self._write_dense(file, [range(source.frames)], [header.tell()])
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
            PartialFile(output, path, create=True).close()  # no more open than the source
            with output.writing(), writing_hdf5(path) as content:
                array = new_array(describe(content, source), source, (rows, columns))
                array.id.chunk_iter(chunks.append)
                selection = Selection(dataset=array.name, axes="y,x,ky,kx")
            offsets = {chunk.chunk_offset[:2]: chunk.byte_offset for chunk in chunks}
            with closing(PartialFile(output, path, create=False)) as file:
                self._write_dense(file, list(tiles.values()), [offsets[origin] for origin in tiles])
            self._read_back(path, lambda: open_acquisition(path, selection))
        return [output.path]

    def zarr(self, zarr_format: int) -> list[Path]:
        source, output = self._source, self._output
        tile = scan_tile(source.shape, source.dtype.itemsize, _CHUNK_BYTES)
        array = ZarrArray(zarr_format, source.shape, source.dtype, tile)
        chunks = array.chunks()
        batches = _joined_up(list(chunks.values()), len(self._batches(self._parts[0])[0]))
        tasks = split_evenly(batches, len(self._short_tasks()))

        def write(name: str, chunk: bytes) -> None:
            with output.writing():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with closing(PartialFile(output, folder / name, create=True)) as file:
                file.write(chunk, 0)
                file.sync()

        with output.staged() as folder:
            with output.writing():
                folder.mkdir(PRIVATE_FOLDER)
                array.create(folder, source.scientific, source.valid)
                described = list(folder.iterdir())
            writers = Background("zarr", FILES_AT_ONCE)  # the shared threads are busy compressing
            with ExitStack() as stack:
                stack.callback(writers.stop)
                names = iter(chunks)
                for compressed in stack.enter_context(self._results(tasks, array.compress)):
                    writes = [writers.start(partial(write, next(names), chunk)) for chunk in compressed]
                    for each in writes:
                        each.result()
            with output.syncing():
                folders = {folder / parent for name in chunks for parent in Path(name).parents}
                for path in sorted([*described, *folders], reverse=True):  # the private folder comes last
                    output.access.grant(path)
                    system.sync_path(path)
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
            reopen = partial(open_acquisition, staging / master.path.name, Selection(source.shape[:2]))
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
        tasks = list(map(self._batches, in_writing_order(shards, self._parts)))
        with self._results(tasks, pack_frames, serpentine) as results:
            write_shards(shards, results)

    def frames(self, serpentine: int | None) -> AbstractContextManager[Iterator[tuple[range, HostArray]]]:
        """Decode all the frames, a batch at a time, in the order in which they were recorded."""
        return self._results(self._short_tasks(), _as_they_are, serpentine)

    def _short_tasks(self) -> list[Sequence[range]]:
        """Split long parts, for output that is slow to write: writing starts early, and little waits."""
        tasks = []
        for batches in map(self._batches, self._parts):
            most = max(_SHORT_TASK_BYTES // (len(batches[0]) * self._frame_bytes), 1)
            tasks += split_evenly(batches, math.ceil(len(batches) / most))
        return tasks

    def _write_dense(self, file: PartialFile, runs: Sequence[range], offsets: Sequence[int]) -> None:
        """Write all the frames uncompressed, each run of them at its offset, and sync them."""
        with self.frames(None) as batches:
            for part, values in batches:
                for index in overlapping(runs, part):
                    first = max(runs[index].start, part.start)
                    share = values[first - part.start : runs[index].stop - part.start]
                    offset = offsets[index] + (first - runs[index].start) * self._frame_bytes
                    file.append(share.ravel().view(np.uint8), offset)
        file.sync()

    def _batches(self, part: range) -> list[range]:
        """Split a part of the scan into batches: whole blocks, and few enough to reuse their memory."""
        block = self._source.reader.block_frames
        length = max(_BATCH_BYTES // (block * self._frame_bytes), 1) * block
        return split_range(part, length) if block > 1 else [part]

    @contextmanager
    def _results(
        self, tasks: Sequence[Sequence[range]], finish: _Finish[Result], serpentine: int | None = None
    ) -> Iterator[Iterator[Result]]:
        """Have each task decode its consecutive batches and call `finish` on each. Results come in order.

        `serpentine` is the row length, if every other row was recorded backwards.
        """
        source, task_bytes = self._source, max(len(joined(task)) for task in tasks) * self._frame_bytes

        def step(batches: Sequence[range]) -> Step:
            positions = serpentine_order(as_indices(joined(batches)), serpentine)
            reader = source.reader.part(range(positions.min(), positions.max() + 1))
            scratch_bytes = task_bytes + 2 * len(batches[0]) * self._frame_bytes
            return Step(_decode_batches, (reader, batches, serpentine, finish), scratch_bytes=scratch_bytes)

        def advancing() -> Iterator[Result]:
            outcomes = workers.in_order("export", list(map(step, tasks)), task_bytes, len(tasks[0]))
            for batches, results in zip(tasks, outcomes, strict=True):
                advance(len(joined(batches)))
                yield from results

        # A GPU leaves the cores free to compress, but that gains less time than it takes to start one.
        run, has_gpu = self._run, any(backend.has_arrays for backend in running_backends())
        if run.backend == "auto" and (run.cluster or not has_gpu):
            run = replace(run, backend="cpu")
        with (
            run.workers([source], or_here=True) as workers,
            run.progress.task("Exporting", Path(source.name).name, source) as advance,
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


def _joined_up(parts: Sequence[range], least: int) -> list[range]:
    """Join consecutive parts of a scan, so that each but the last has at least `least` frames."""
    longer = [parts[0]]
    for part in parts[1:]:
        if len(longer[-1]) < least:
            part = joined([longer.pop(), part])
        longer.append(part)
    return longer


def _decode_batches(
    backend: Backend,
    reader: Reader,
    batches: Sequence[range],
    serpentine: int | None,
    finish: _Finish[Result],
) -> list[Result]:
    def decode(batch: range) -> Result:
        # Pooled memory, since the page faults of fresh memory would take as long as decoding does.
        values = new_table(backend.host_buffer, len(batch), reader.pixels, reader.dtype)
        positions = serpentine_order(as_indices(batch), serpentine)
        decode_into(values, cached, backend, positions, None, in_task=True)
        return finish(batch, values)

    # A reversed row may reach into the chunks on either side.
    cached = reader.with_cache(3, backend) if len(batches) > 1 else reader
    if cached is not reader:  # the chunks are read now, so that the batches need not each do so
        recorded = serpentine_order(as_indices(joined(batches)), serpentine)
        cached.read(np.array([recorded.min(), recorded.max()]), backend.host_buffer)
    jobs = [partial(decode, batch) for batch in batches]
    if worker_address():
        return run_jobs(backend, jobs, 2 * len(batches[0]) * reader.pixels * reader.dtype.itemsize)
    # With all cores on a few tasks, the first results can be written while the rest are being made.
    return in_parallel(jobs)


def _as_they_are(part: range, values: HostArray) -> tuple[range, HostArray]:
    return part, values

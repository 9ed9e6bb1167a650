"""Streaming a scan out to Zarr, .npy or Dectris HDF5.

Tasks decode and compress, and this process alone writes. So workers need not see the output, and
a task that outlives a failed run leaves nothing behind.
"""

import io
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np

from qem_dask.analysis.array import scan_tile
from qem_dask.analysis.indexing import fetch
from qem_dask.backends.backend import Backend
from qem_dask.errors import MismatchError
from qem_dask.execution.graph import Step
from qem_dask.execution.run import Run
from qem_dask.execution.workers import cut_spans, joined
from qem_dask.exports import dectris
from qem_dask.exports.embedded import ExportMetadata
from qem_dask.exports.zarr_array import ZarrArray, open_zarr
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
from qem_dask.util.memory import MIB, HostArray, Indices, as_indices, as_range, split_range
from qem_dask.util.text import listed, shape_text
from qem_dask.verification.comparison import Comparison, compare_counts, difference_lines

_TASK_BYTES = 160 * MIB
_ZARR_CHUNK_BYTES = 8 * MIB


class Export:
    """One export of a scan. The methods `npy`, `zarr` and `dectris` write it, and return its files."""

    def __init__(self, run: Run, source: Source, output: Output, *, verify: bool) -> None:
        self._run = run
        self._source = source
        self._output = output
        self._verify = verify
        self._frame_bytes = source.valid.size * source.dtype.itemsize
        rows, columns = scan_tile(source.shape, source.dtype.itemsize, _TASK_BYTES)
        self._task_ranges = split_range(range(source.frames), rows * columns)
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
            with closing(PartialFile(output, path, create=True)) as file, self.frames(None) as frames:
                file.write(header.getvalue(), 0)
                for part, values in frames:
                    file.append(values.ravel().view(np.uint8), header.tell() + part.start * self._frame_bytes)
                file.sync()
            self._read_back(path, lambda: _array_source(_NpyFile(path)))
        return [output.path]

    def zarr(self, zarr_format: int) -> list[Path]:
        source, output = self._source, self._output
        tile = scan_tile(source.shape, source.dtype.itemsize, _ZARR_CHUNK_BYTES)
        array = ZarrArray(zarr_format, source.shape, source.dtype, tile)
        chunks = array.chunks()
        groups = cut_spans(list(chunks.values()), max(len(self._task_ranges[0]) // (tile[0] * tile[1]), 1))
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
                for path in (*sorted(folder.rglob("*"), reverse=True), folder):
                    system.sync_path(path)
            self._read_back(folder, lambda: _array_source(open_zarr(folder)))
        return [output.path]

    def dectris(self) -> list[Path]:
        source, master = self._source, self._output
        shards = split_range(range(source.frames), dectris.SHARD_FRAMES)
        names = [dectris.shard_name(stem_of(master.path), index) for index in range(len(shards))]
        restored = ExportMetadata(source.description_of_copy(), source.name, master.path)
        others = [*names, *restored.companion_names]
        with dectris.publishing(master, others) as staging:
            restored.write(staging, names, source.shape, source.dtype, source.valid)
            # Readers undo the order that the companion declares, so the frames must be in it.
            columns = source.shape[1] if restored.is_serpentine(staging, source.shape) else None
            tasks = [
                self._task(part, _shard_chunks, source.shape[2:], serpentine=columns)
                for part in self._task_ranges
            ]
            with self._results(tasks) as results:
                dectris.write_shards(
                    staging, names, shards, source.shape[2:], source.dtype, chain.from_iterable(results)
                )
            master.access.grant_tree(staging)
            written = open_source(staging / master.path.name, Selection(source.shape[:2]))
            self._read_back(staging, lambda: written)
        if lost := restored.lost_calibration(read_calibration(written.scientific)):
            self._run.warn(
                f"{master.path} does not record the {listed(lost)} of {source.name}. Keep a note of that."
            )
        if restored.unused:
            self._run.warn(
                f"{master.path} lacks the other contents of {listed(restored.unused)}. "
                "restore gives those back."
            )
        return [master.path.with_name(name) for name in (master.path.name, *others)]

    @contextmanager
    def frames(self, serpentine: int | None) -> Iterator[Iterator[tuple[range, HostArray]]]:
        """Decode all the frames, one task's range at a time, in the order in which they were recorded."""
        tasks = [self._task(part, _decode, serpentine=serpentine) for part in self._task_ranges]
        with self._results(tasks) as results:
            yield zip(self._task_ranges, results, strict=True)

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

        with (
            self._run.workers([self._source], or_here=True) as workers,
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


def _decode(backend: Backend, reader: Reader, positions: Indices | range) -> HostArray:
    values: HostArray = fetch(reader, backend, as_indices(positions), None, in_task=True)
    return values


def _shard_chunks(
    backend: Backend, reader: Reader, positions: Indices | range, detector: tuple[int, int]
) -> list[bytes]:
    return dectris.compress_frames(_decode(backend, reader, positions).reshape(-1, *detector))


def _zarr_chunks(
    backend: Backend, reader: Reader, positions: range, array: ZarrArray, sizes: list[int]
) -> list[bytes]:
    values = _decode(backend, reader, positions)
    return [array.compress(chunk) for chunk in np.split(values, np.cumsum(sizes)[:-1])]

"""A damaged .qem as a source: its valid frames, and zeros for the rest."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.archive.damaged import DamagedFile
from qem_dask.backends.choice import get_backend
from qem_dask.backends.frames import CodedFrames, Frames, RawFrames, StoredChunk
from qem_dask.codecs.base import Chunk, EncodedChunk, Encoding, checksum
from qem_dask.errors import DamagedFileError, UsageError
from qem_dask.format.envelope import Description, processing_record
from qem_dask.reports.exporting import ExportReport
from qem_dask.sources.encoded import ChunkReader, EncodedSource
from qem_dask.sources.qem import qem_source
from qem_dask.sources.source import ProcessLocal, Reader, frames_at
from qem_dask.storage.urls import Url
from qem_dask.util.callbacks import report_share
from qem_dask.util.memory import Allocator, Bytes, HostArray, Indices, as_indices, split_range
from qem_dask.util.progress import Progress
from qem_dask.util.text import PositionRun, as_positions, positions_text, warn_user
from qem_dask.verification.checksums import joined_runs


class Salvage(NamedTuple):
    """The valid frames of a damaged file, and what the file has lost."""

    source: EncodedSource
    lost: tuple[PositionRun, ...]
    omissions: tuple[str, ...]  # all that is lost or in doubt, in words

    def added_to(self, report: ExportReport) -> ExportReport:
        lacks = (*report.lacks, *self.omissions)
        return replace(report, salvaged=True, lost_positions=self.lost, lacks=lacks)


def open_salvaged(path: Path | Url, *, as_qem: bool, progress: bool) -> Salvage:
    """Read a whole damaged file, recover what its parity can, and open the result. Nothing is written."""
    damaged = DamagedFile(path, trust_header=True)
    encoding = damaged.header.encoding
    reader = _SalvagingReader(damaged, keeps_markers=as_qem)
    with Progress(progress) as bars, bars.task("Checking", path.name, encoding) as advance:
        for index, chunk in enumerate(reader.chunks):
            report_share(chunk.first / encoding.frames)
            reader.check_chunk(index)
            advance(chunk.frames)
    lost = joined_runs(reader.lost)
    if sum(map(len, lost)) == encoding.frames:
        raise DamagedFileError(f"{path} is damaged: none of its scan positions is valid.", damaged.advice())
    if lost and as_qem and encoding.codec.is_lossy:
        raise UsageError(f"{path} holds scaled codes, which have none for 0. Salvage it as .zarr or .npy.")

    omissions = []
    if lost:
        omissions.append(f"the counts at {positions_text(lost, encoding.shape, len(lost))}, which are zeros")
    if reader.rescued and not encoding.valid.all():
        rescued = positions_text(joined_runs(reader.rescued), encoding.shape)
        omissions.append(f"a check of the flagged pixels at {rescued}: stored sums cover only the others")
    if not damaged.is_header_checked:
        omissions.append("a valid header: its mask, calibration and other metadata may be wrong")
    lost_positions = as_positions(lost, encoding.shape)
    description = Description.of(damaged.header)
    if omissions:
        warn_user(
            f"{path} is damaged, so what is salvaged is NOT complete. Keep the file, in case a copy turns up."
        )
        description = _with_salvage_recorded(description, omissions, lost_positions, path)
    source = replace(
        qem_source(path, damaged.header),
        reader=reader,
        description=description,
        keeps_chunks=not (lost or reader.rescued),
    )
    return Salvage(source, lost_positions, tuple(omissions))


def _with_salvage_recorded(
    description: Description, omissions: list[str], lost: tuple[PositionRun, ...], path: Path | Url
) -> Description:
    """Mark a description as unverified and incomplete, and say which file must be kept."""
    record = processing_record(
        "salvage", changes_measurements=True, lost=np.array(lost).tolist(), lacks=omissions
    )
    scientific = description.scientific | {"processing": [*description.scientific["processing"], record]}
    origin = description.origin
    if origin:
        origin = replace(
            origin,
            verified=False,
            left_out=(*origin.left_out, *omissions),
            must_keep=(*origin.must_keep, str(path)),
        )
    return replace(description, scientific=scientific, origin=origin)


class _SalvagingReader(ProcessLocal, ChunkReader):
    """Reads a damaged file, with zeros for its lost frames.

    A chunk that fails its checksum may still have blocks that decode, and agree with their stored sums.
    Such blocks are `rescued`, and the chunk's other blocks are `lost`.
    """

    def __init__(self, damaged: DamagedFile, *, keeps_markers: bool) -> None:
        """With `keeps_markers`, lost frames keep their marker pixels, as a .qem requires."""
        super().__init__(str(damaged.path), damaged.header.encoding, damaged.header.chunks)
        self._file = damaged
        self._damaged_chunks: set[int] = set()
        self._blank = self.encoding.markers() if keeps_markers else None
        self.lost: list[range] = []
        self.rescued: list[range] = []

    def check_chunk(self, index: int) -> None:
        """Check one chunk and, if it is damaged, sort its blocks into `rescued` and `lost`."""
        chunk = self.chunks[index]
        data, is_valid = self._file.chunk_bytes(chunk)
        if is_valid:
            return
        self._damaged_chunks.add(index)
        blocks = split_range(chunk.frame_range, self.encoding.codec.block_frames(chunk.frames))
        rescued = [block for block in blocks if self._decode_checked(chunk, data, block) is not None]
        if rescued == blocks and self._file.header.extension and not self.encoding.valid.all():
            rescued = []  # the damage is in this chunk, and where the sums do not reach
        self.rescued += rescued
        self.lost += [block for block in blocks if block not in rescued]

    def read_chunk(self, index: int, allocate: Allocator) -> tuple[Bytes, str]:
        data, is_valid = self._file.chunk_bytes(self.chunks[index])
        if not is_valid:
            raise self._new_damage(self.chunks[index].frame_range)
        copy = allocate(data.size)
        copy[:] = data
        return copy, checksum(copy)

    def read(self, positions: Indices | range, allocate: Allocator) -> Frames:  # type: ignore[override]
        if self._is_undamaged(positions):
            return super().read(positions, allocate)
        wanted = as_indices(positions)
        frames = np.zeros((len(positions), self.pixels), self.dtype)
        for share in self.cut(wanted):
            if self._is_undamaged(wanted[share]):
                frames[share] = frames_at(self, get_backend("cpu"), wanted[share])
            else:
                self._fill_rescued(frames[share], wanted[share])
        return RawFrames(positions, self.pixels, self.dtype, frames)

    def read_in_batches(self, frames: range, length: int, allocate: Allocator) -> Iterator[Frames]:  # type: ignore[override]
        kind = ChunkReader if self._is_undamaged(frames) else Reader
        return kind.read_in_batches(self, frames, length, allocate)

    def stored_chunk(self, frames: range, encoding: Encoding, allocate: Allocator) -> EncodedChunk | None:
        return super().stored_chunk(frames, encoding, allocate) if self._is_undamaged(frames) else None

    def _is_undamaged(self, positions: Indices | range) -> bool:
        return self._damaged_chunks.isdisjoint(self._chunks_holding(positions))

    def _fill_rescued(self, frames: HostArray, positions: Indices) -> None:
        """Fill `frames` with the rescued counts at some positions of one damaged chunk."""
        chunk = self.chunks[self.chunk_holding(int(positions[0]))]
        if self._blank is not None:
            frames[:] = self._blank
        data, _ = self._file.chunk_bytes(chunk)
        for block in self.rescued:
            if (rows := (positions >= block.start) & (positions < block.stop)).any():
                if (counts := self._decode_checked(chunk, data, block)) is None:
                    raise self._new_damage(block)
                frames[rows] = counts[positions[rows] - block.start]

    def _decode_checked(self, chunk: Chunk, data: Bytes, block: range) -> HostArray | None:
        """Return a block's counts if they decode and agree with their stored sums, and otherwise None."""
        encoding = self.encoding
        with suppress(DamagedFileError), self.naming_faults(chunk):
            if encoding.codec.has_sums:
                stored = StoredChunk(chunk, data, encoding.codec.tables(encoding, chunk, data))
                frames = CodedFrames(block, encoding, [stored], self.damage, strict=True)
                _, counts = get_backend("cpu").compare(frames, None, np.arange(len(block)))
                # Tables that were wiped agree with each other too.
                return counts if counts.max(axis=0)[encoding.valid.ravel()].any() else None
        return None

    def _new_damage(self, frames: range) -> DamagedFileError:
        return self.loss(frames, "they were valid a moment ago, so its disk may be failing")

"""A damaged .qem as a source: all that is sound, and zeros for the rest."""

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
from qem_dask.format.document import Description
from qem_dask.reports import ExportReport
from qem_dask.sources.encoded import ChunkReader, EncodedSource
from qem_dask.sources.raw import processing_record
from qem_dask.sources.reader import Local, Reader, frames_at
from qem_dask.storage.files import SourceFile
from qem_dask.util.memory import Allocator, Bytes, HostArray, Indices, as_indices, split_range
from qem_dask.util.progress import Progress
from qem_dask.util.text import PositionRun, as_positions, positions_text, warn_user
from qem_dask.verification.checksums import joined_runs


class Salvage(NamedTuple):
    source: EncodedSource
    lost: tuple[PositionRun, ...]
    lacks: tuple[str, ...]  # all that is lost or in doubt, in words

    def added_to(self, report: ExportReport) -> ExportReport:
        return replace(report, salvaged=True, lost_positions=self.lost, lacks=(*report.lacks, *self.lacks))


def open_salvaged(path: Path, *, as_qem: bool, progress: bool) -> Salvage:
    """Reads the whole file, and mends what its parity can. Nothing is written."""
    remains = DamagedFile(path, trust_header=True)
    encoding, reader = remains.header.encoding, _SalvagingReader(remains, keeps_markers=as_qem)
    with Progress(progress) as bars, bars.task("Checking", path.name, encoding) as advance:
        for index, chunk in enumerate(reader.chunks):
            reader.statistics(index)
            advance(chunk.frames)
    lost, lacks = joined_runs(reader.lost), []
    if sum(map(len, lost)) == encoding.frames:
        raise DamagedFileError(f"{path} is damaged: none of its scan positions is sound.", remains.advice())
    if lost and as_qem and encoding.codec.is_lossy:
        raise UsageError(f"{path} holds scaled codes, which have none for 0. Salvage it as .zarr or .npy.")
    if lost:
        lacks.append(f"the counts at {positions_text(lost, encoding.shape, len(lost))}, which are zeros")
    if reader.rescued and not encoding.valid.all():
        rescued = positions_text(joined_runs(reader.rescued), encoding.shape)
        lacks.append(f"a check of the flagged pixels at {rescued}: stored sums vouch only for the others")
    if not remains.is_header_checked:
        lacks.append("a sound header: its mask, calibration and other metadata may be wrong")
    if lacks:
        warn_user(
            f"{path} is damaged, so what is salvaged is NOT complete. Keep the file, in case a copy turns up."
        )
    description = _lacking(Description.of(remains.header), lacks, as_positions(lost, encoding.shape), path)
    source = EncodedSource(
        path,
        reader,
        encoding.shape,
        encoding.valid,
        description,
        keeps_chunks=not (lost or reader.rescued),
        files=[SourceFile.at(path)],
    )
    return Salvage(source, as_positions(lost, encoding.shape), tuple(lacks))


def _lacking(description: Description, lacks: list[str], lost: object, path: Path) -> Description:
    if not lacks:
        return description
    record = processing_record(
        "salvage", changes_measurements=True, lost=np.array(lost).tolist(), lacks=lacks
    )
    origin = description.origin
    return replace(
        description,
        scientific=description.scientific | {"processing": [*description.scientific["processing"], record]},
        origin=origin
        and replace(
            origin,
            verified=False,
            left_out=(*origin.left_out, *lacks),
            must_keep=(*origin.must_keep, str(path)),
        ),
    )


class _SalvagingReader(Local, ChunkReader):
    """A chunk that fails its checksum may still have blocks that decode, and agree with their stored sums."""

    def __init__(self, remains: DamagedFile, *, keeps_markers: bool) -> None:
        """A .qem can give a marker pixel no other value than the marker."""
        super().__init__(str(remains.path), remains.header.encoding, remains.header.chunks)
        self._remains, self._unsound = remains, set[int]()
        self._blank = self.encoding.markers() if keeps_markers else None
        self.lost: list[range] = []
        self.rescued: list[range] = []

    def statistics(self, index: int) -> None:
        chunk = self.chunks[index]
        data, is_valid = self._remains.chunk_bytes(chunk)
        if is_valid:
            return
        self._unsound.add(index)
        blocks = split_range(chunk.frame_range, self.encoding.codec.block_frames(chunk.frames))
        proven = [block for block in blocks if self._proven(chunk, data, block) is not None]
        if proven == blocks and self._remains.header.extension and not self.encoding.valid.all():
            proven = []  # the damage is in this chunk, and where the sums do not reach
        self.rescued += proven
        self.lost += [block for block in blocks if block not in proven]

    def read_chunk(self, index: int, allocate: Allocator) -> tuple[Bytes, str]:
        data, is_valid = self._remains.chunk_bytes(self.chunks[index])
        if not is_valid:
            raise self._worse(self.chunks[index].frame_range)
        (held := allocate(data.size))[:] = data
        return held, checksum(held)

    def read(self, positions: Indices | range, allocate: Allocator) -> Frames:  # type: ignore[override]
        if self._is_sound(positions):
            return super().read(positions, allocate)
        wanted, frames = as_indices(positions), np.zeros((len(positions), self.pixels), self.dtype)
        for share in self.cut(wanted):
            if self._is_sound(wanted[share]):
                frames[share] = frames_at(self, get_backend("cpu"), wanted[share])
            else:
                self._fill(frames[share], wanted[share])
        return RawFrames(positions, self.pixels, self.dtype, frames)

    def read_in_batches(self, frames: range, length: int, allocate: Allocator) -> Iterator[Frames]:  # type: ignore[override]
        kind = ChunkReader if self._is_sound(frames) else Reader
        return kind.read_in_batches(self, frames, length, allocate)

    def stored_chunk(self, frames: range, encoding: Encoding, allocate: Allocator) -> EncodedChunk | None:
        return super().stored_chunk(frames, encoding, allocate) if self._is_sound(frames) else None

    def _is_sound(self, positions: Indices | range) -> bool:
        return self._unsound.isdisjoint(self._chunks_holding(positions))

    def _fill(self, frames: HostArray, positions: Indices) -> None:
        """Of one unsound chunk."""
        chunk = self.chunks[self.chunk_holding(int(positions[0]))]
        if self._blank is not None:
            frames[:] = self._blank
        data, _ = self._remains.chunk_bytes(chunk)
        for block in self.rescued:
            if (rows := (positions >= block.start) & (positions < block.stop)).any():
                if (counts := self._proven(chunk, data, block)) is None:
                    raise self._worse(block)
                frames[rows] = counts[positions[rows] - block.start]

    def _proven(self, chunk: Chunk, data: Bytes, block: range) -> HostArray | None:
        encoding = self.encoding
        with suppress(DamagedFileError), self.naming_faults(chunk):
            if encoding.codec.has_sums:
                stored = StoredChunk(chunk, data, encoding.codec.tables(encoding, chunk, data))
                frames = CodedFrames(block, encoding, [stored], self.damage, strict=True)
                _, counts = get_backend("cpu").compare(frames, None, np.arange(len(block)))
                # Tables that were wiped agree with each other too.
                return counts if counts.max(axis=0)[encoding.valid.ravel()].any() else None
        return None

    def _worse(self, frames: range) -> DamagedFileError:
        return self.loss(frames, "they were sound a moment ago, so its disk may be failing")

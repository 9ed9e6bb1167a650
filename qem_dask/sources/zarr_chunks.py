"""Finding which files of a Zarr store are an array's chunks and which frames have none, and reading them.

Zarr reads an absent chunk as the fill value, and by default writes no chunk that holds nothing else. So a
store that was aborted or half copied reads without an error.
"""

import itertools
import math
import operator
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.metadata.axes import Arrangement
from qem_dask.sources import filters
from qem_dask.sources.filters import ChunkFormat, Filter, UnreadableChunkError
from qem_dask.sources.stored import Box, IndexedArray, Stored
from qem_dask.sources.zarr_zip import StoreFile, opened
from qem_dask.storage.files import SourceFile, reading
from qem_dask.util.fields import Json
from qem_dask.util.memory import GIB, KIB, MIB, HostArray, Indices, Mask

_NUMBER = "(0|[1-9][0-9]{0,17})"
_INDEX_ENTRY_BYTES, _CHECKSUM_BYTES, _ABSENT = 16, 4, 2**64 - 1  # in the index of a shard
_USUAL_INDEX_CODECS = [{"name": "bytes"}, {"name": "crc32c"}]
_COMPRESSORS = {
    "blosc": filters.BLOSC,
    "zstd": filters.ZSTD,
    "zlib": filters.GZIP,
    "gzip": filters.GZIP_FILE,
    "bz2": filters.BZIP2,
}
_LARGEST_CHUNK, _READ_AHEAD = 4 * GIB, 256 * KIB
# A few small files must not be able to claim hours of work: absent chunks take time, and no room.
_MOST_ABSENT_FOR_EACH_PRESENT, _FEW_CHUNKS, _FEW_BYTES = 100, 10_000, 1024 * MIB


class MissingFrames(NamedTuple):
    """The frames whose chunks are absent."""

    mask: Mask  # by frame number
    is_aborted: bool  # all chunks were written in order, up to one after which there is none


class StoreChunks(NamedTuple):
    """The chunks of a Zarr array that are present in its store."""

    path: Path
    shape: tuple[int, ...]
    lengths: tuple[int, ...]  # of a chunk; in a sharded array, of an inner one
    itemsize: int
    cells: Indices  # chunks x axes: the place of each in the grid
    files: dict[str, list[int]]  # that hold them: each path within the store, and its place among them
    file_shape: tuple[int, ...]  # of a shard, or else of a chunk
    has_fill_value: bool  # without one, no chunk is ever left out on purpose

    @classmethod
    def of(
        cls, store: Path, name: str, metadata: Json, array: Any, files: Mapping[str, StoreFile]
    ) -> "StoreChunks":
        """Find an array's chunks among a store's files. `array` is `name`, as zarr has opened it."""
        shards, lengths = getattr(array, "shards", None), tuple(array.chunks)
        if min(shards or lengths) < 1 or min(lengths) < 1:
            raise SourceError(
                f"{store / name} has chunks of no size. Copy it again from where it was written."
            )
        grid = chunk_counts(array.shape, shards or lengths)
        key = _key_pattern(name, metadata)
        places = {found[0]: list(map(int, found.groups())) for found in map(key.fullmatch, files) if found}
        places = {inner: place for inner, place in places.items() if all(map(operator.lt, place, grid))}
        if not places:
            raise IncompleteSourceError(
                f"{store / name} has no chunks where its metadata says, so it holds no counts. "
                "Unless it is blank, copy it again from where it was written. If an old zarr nested its "
                'chunks in folders, add "dimension_separator": "/" to its .zarray.'
            )
        if empty := next((files[inner] for inner in places if not files[inner].size), None):
            raise _truncated(empty)
        cells = np.array(list(places.values()), np.int64)
        if shards:
            inner_grid = chunk_counts(shards, lengths)
            inner_cells = [_cells_in_shard(files[inner], inner_grid, metadata) for inner in places]
            cells = np.concatenate(
                [shard * inner_grid + own for shard, own in zip(cells, inner_cells, strict=True)]
            )
            cells = cells[(cells < chunk_counts(array.shape, lengths)).all(axis=1)]
        has_fill = metadata.get("fill_value") is not None
        itemsize, file_shape = array.dtype.itemsize, tuple(shards or lengths)
        return cls(store / name, array.shape, lengths, itemsize, cells, places, file_shape, has_fill)

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape of Zarr's chunk grid."""
        return chunk_counts(self.shape, self.lengths)

    @property
    def shortfall_text(self) -> str:
        needed = math.prod(self.grid)
        return f"{self.path} lacks {needed - len(self.cells):,} of its {needed:,} chunks"

    def missing_frames(self, arrangement: Arrangement) -> MissingFrames:
        """Find the frames that have no chunk, or that lack one which cannot be blank.

        An absent chunk cannot be blank if the array has no fill value, or if it has all its chunks up to one
        and none after it.
        """
        cells, scan_axes = self.cells, list(arrangement.axes[:-2])
        if "channel" in arrangement.roles:
            axis = arrangement.roles.index("channel")
            cells = cells[cells[:, axis] == arrangement.channel // self.lengths[axis]]
        present = np.zeros([self.grid[axis] for axis in scan_axes], bool)
        tiles, counts = np.unique(np.ravel_multi_index(cells.T[scan_axes], present.shape), return_counts=True)
        # The chunks that are there are the first ones, without a gap.
        stops_short = np.ravel_multi_index(self.cells.T, self.grid).max(initial=-1) == len(self.cells) - 1
        may_be_blank = self.has_fill_value and not stops_short
        needed = 1 if may_be_blank else math.prod(self.grid[axis] for axis in arrangement.axes[-2:])
        present.flat[tiles[counts >= needed]] = True
        is_aborted = not self.has_fill_value or not present.ravel()[present.argmin() :].any()
        missing = ~present
        for index, axis in enumerate(scan_axes):
            if (length := min(self.lengths[axis], self.shape[axis])) > 1:
                missing = missing.repeat(length, index)[(*[slice(None)] * index, slice(self.shape[axis]))]
        return MissingFrames(missing[arrangement.flips[:-2]].ravel(), is_aborted)

    def check_proportion(self, share: float) -> None:
        """Refuse to read a `share` of the array that is large and nearly all absent."""
        absent = math.prod(self.grid) * share - len(self.cells)
        is_large = absent > _FEW_CHUNKS or absent * math.prod(self.lengths) * self.itemsize > _FEW_BYTES
        if is_large and absent > _MOST_ABSENT_FOR_EACH_PRESENT * len(self.cells):
            raise IncompleteSourceError(
                f"{self.shortfall_text}, which is too many to take for blank. Copy it again from where it "
                "was written, or open it with zarr in Python and convert that array."
            )


class ChunkFiles:
    """Finds the files that hold a run of a channel's frames, without going through the others."""

    def __init__(self, chunks: StoreChunks, arrangement: Arrangement) -> None:
        slow_axis, roles = arrangement.axes[0], arrangement.roles
        channel_axis = roles.index("channel") if "channel" in roles else None
        self._height = chunks.file_shape[slow_axis]
        self._channels = 1 if channel_axis is None else chunks.file_shape[channel_axis]
        self._names = defaultdict[tuple[int, int], list[str]](list)
        for name, place in chunks.files.items():
            self._names[0 if channel_axis is None else place[channel_axis], place[slow_axis]].append(name)

    def holding(self, arrangement: Arrangement, frames: range) -> list[str]:
        """List the paths, within the store, of the files with these frames of the arrangement's channel."""
        length = arrangement.shape[0]
        width = arrangement.frames // length
        rows = range(length)[arrangement.flips[0]][frames.start // width : -(-frames.stop // width)]
        first, last = sorted(row // self._height for row in (rows[0], rows[-1]))
        channel = arrangement.channel // self._channels
        return [name for layer in range(first, last + 1) for name in self._names.get((channel, layer), ())]


def chunk_counts(shape: tuple[int, ...], lengths: tuple[int, ...]) -> tuple[int, ...]:
    """Count the chunks along each axis."""
    return tuple(-(-size // length) for size, length in zip(shape, lengths, strict=True))


def _key_pattern(name: str, metadata: Json) -> re.Pattern[str]:
    """Match the paths that zarr reads as chunks, and no other: in Zarr 3, `0.0.0.0` is as a rule none."""
    start, separator = _key_form(name, metadata)
    return re.compile(re.escape(start) + re.escape(separator).join([_NUMBER] * len(metadata["shape"])))


def _key_form(name: str, metadata: Json) -> tuple[str, str]:
    """Return what comes before the numbers in a chunk's path, and what comes between them."""
    folder, encoding = f"{name}/" if name else "", metadata.get("chunk_key_encoding")
    if encoding is None:
        return folder, metadata.get("dimension_separator") or "."
    encoding = encoding if isinstance(encoding, dict) else {"name": encoding}
    is_old = encoding.get("name") == "v2"
    separator = encoding.get("configuration", {}).get("separator", "." if is_old else "/")
    return folder if is_old else f"{folder}c{separator}", separator


def _cells_in_shard(file: StoreFile, grid: tuple[int, ...], metadata: Json) -> Indices:
    return np.argwhere((_shard_index(file, grid, metadata) != _ABSENT).any(axis=-1))


def _shard_index(file: StoreFile, grid: tuple[int, ...], metadata: Json) -> HostArray:
    """Read and check a shard's index, which has an offset and a size for each inner chunk."""
    settings = {"index_codecs": _USUAL_INDEX_CODECS} | metadata["codecs"][0]["configuration"]
    codecs = {codec["name"]: codec.get("configuration") or {} for codec in settings["index_codecs"]}
    size = math.prod(grid) * _INDEX_ENTRY_BYTES
    stored_size = size + (_CHECKSUM_BYTES if "crc32c" in codecs else 0)
    if not codecs.keys() <= {"bytes", "crc32c"}:
        raise SourceError(
            f"{file.path} has an index with unusual codecs, so absent chunks cannot be found. "
            "Open the store with zarr in Python, and convert that array."
        )
    if file.size < stored_size:
        raise _truncated(file)
    with opened(file) as stream:
        if settings.get("index_location", "end") == "end":
            stream.seek(-stored_size, os.SEEK_END)
        content = stream.read(stored_size)
    file.check_unchanged()
    order = ">" if codecs.get("bytes", {}).get("endian") == "big" else "<"
    index = np.frombuffer(content[:size], f"{order}u8").reshape(*grid, 2)
    is_present = (index != _ABSENT).any(axis=-1)
    if (index[is_present].sum(axis=-1, dtype=np.float64) > file.size).any():
        raise _truncated(file)
    if "crc32c" in codecs:
        from numcodecs import get_codec  # which comes with zarr

        try:
            get_codec({"id": "crc32c"}).decode(content)
        except RuntimeError:
            raise _damaged(file.path, "its index fails its checksum") from None
    return index


def _is_absent(path: Path) -> bool:
    """Tell whether a file is missing. Any other failure raises, or its counts would be taken for blank."""
    with reading(path), suppress(FileNotFoundError):
        path.stat()
        return False
    return True


def _truncated(file: StoreFile) -> IncompleteSourceError:
    return IncompleteSourceError(f"{file.path} is truncated. Copy it again from where it was written.")


def _damaged(path: Path, cause: object) -> SourceError:
    return SourceError(f"{path} is damaged ({cause}). Copy it again from where it was written.")


# Reading chunks


def stored_array(store: Path, name: str, metadata: Json, array: Any) -> Stored:
    """Return a reader of the array that zarr has opened: our own, for a folder with known codecs."""
    format = _chunk_format(metadata, array)
    if format is None or format.chunk_bytes > _LARGEST_CHUNK or not store.is_dir():
        return IndexedArray(array, name=str(store))
    file_shape = tuple(getattr(array, "shards", None) or array.chunks)
    is_sharded = getattr(array, "shards", None) is not None
    fill = np.array(0 if array.fill_value is None else array.fill_value, array.dtype)
    return _ZarrArray(store, name, metadata, tuple(array.shape), format, file_shape, is_sharded, fill)


def _chunk_format(metadata: Json, array: Any) -> ChunkFormat | None:
    """Translate an array's codecs, if they are at most one compressor, of values in C order."""
    if "codecs" in metadata:
        codecs = metadata["codecs"]
        if getattr(array, "shards", None) and len(codecs) == 1:
            codecs = codecs[0]["configuration"]["codecs"]
        first, *others = [each if isinstance(each, dict) else {"name": each} for each in codecs]
        is_plain = first["name"] == "bytes" and not metadata.get("storage_transformers")
        is_big_endian = (first.get("configuration") or {}).get("endian") == "big"
        dtype = np.dtype(array.dtype).newbyteorder(">" if is_big_endian else "<")
        # Blosc may be told any size of item, but the kernel unshuffles the bits only of a number's.
        item_sizes = {(each.get("configuration") or {}).get("typesize", 1) for each in others}
        is_plain &= item_sizes <= {1, 2, 4, 8}
        names = [each["name"] for each in others]
    else:
        is_plain = metadata.get("order") == "C" and not metadata.get("filters")
        dtype = np.dtype(metadata["dtype"])
        names = [metadata["compressor"]["id"]] if metadata.get("compressor") else []
    if not is_plain or len(names) > 1 or not set(names) <= set(_COMPRESSORS):
        return None
    return ChunkFormat(tuple(array.chunks), dtype, tuple(Filter(_COMPRESSORS[name]) for name in names))


@dataclass(frozen=True, eq=False)
class _ZarrArray:
    """Reads boxes of an array from its files. zarr itself would do much of that on one thread."""

    store: Path
    name: str
    metadata: Json
    shape: tuple[int, ...]
    format: ChunkFormat
    file_shape: tuple[int, ...]  # of a shard, or else of a chunk
    is_sharded: bool
    fill: HostArray

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.format.dtype

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.format.shape

    def read(self, box: Box, into: HostArray) -> None:
        chunks = self._sharded_chunks(box) if self.is_sharded else self._plain_chunks(box)
        try:
            self.format.decode_each(self._present(chunks, box, into), box, into)
        except UnreadableChunkError as error:
            path = self._path_of(map(operator.floordiv, error.origin, self.file_shape))
            raise _damaged(Path(path), error) from None

    def write(self, box: Box, values: HostArray) -> None:
        raise NotImplementedError("A source is only read.")

    def _present(
        self, chunks: Iterator[tuple[int, bytes | None]], box: Box, into: HostArray
    ) -> Iterator[tuple[int, int, bytes]]:
        """Yield the chunks that are there, and fill the places of the others."""
        for number, content in chunks:
            if content is None:
                corners = zip(self.format.origin_of(box, number), self.chunks, box, strict=True)
                starts = [(at - part.start, length) for at, length, part in corners]
                into[tuple(slice(max(start, 0), start + length) for start, length in starts)] = self.fill
            else:
                yield number, 0, content

    def _plain_chunks(self, box: Box) -> Iterator[tuple[int, bytes | None]]:
        with reading(self.store):
            for number, place in enumerate(itertools.product(*self.format.touched_by(box))):
                content = None
                with suppress(FileNotFoundError), open(self._path_of(place), "rb", buffering=0) as stream:
                    content = stream.readall()
                yield number, content

    def _sharded_chunks(self, box: Box) -> Iterator[tuple[int, bytes | None]]:
        grid, by_shard = chunk_counts(self.file_shape, self.chunks), defaultdict(list)
        for number, place in enumerate(itertools.product(*self.format.touched_by(box))):
            shard, inner = zip(*map(divmod, place, grid), strict=True)
            by_shard[shard].append((number, inner))
        for shard, wanted in by_shard.items():
            path = Path(self._path_of(shard))
            if _is_absent(path):
                yield from ((number, None) for number, _ in wanted)
                continue
            index = _shard_index(SourceFile.at(path), grid, self.metadata)
            with reading(path), path.open("rb", buffering=_READ_AHEAD) as stream:
                for number, inner in wanted:
                    offset, size = index[inner].tolist()
                    if offset != _ABSENT:
                        stream.seek(offset)
                    yield number, None if offset == _ABSENT else stream.read(size)

    def _path_of(self, place: Iterable[int]) -> str:
        start, separator = _key_form(self.name, self.metadata)
        return f"{self.store}/{start}{separator.join(map(str, place))}"

"""Finding which files of a Zarr store are an array's chunks, and which frames have none.

Zarr reads an absent chunk as the fill value, and by default writes no chunk that holds nothing else. So a
store that was aborted or half copied reads without an error.
"""

import math
import operator
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.metadata.axes import Arrangement
from qem_dask.sources.zarr_zip import StoreFile, opened
from qem_dask.util.fields import Json
from qem_dask.util.memory import MIB, Indices, Mask

_NUMBER = "(0|[1-9][0-9]{0,17})"
_INDEX_ENTRY_BYTES, _CHECKSUM_BYTES, _ABSENT = 16, 4, 2**64 - 1  # in the index of a shard
_USUAL_INDEX_CODECS = [{"name": "bytes"}, {"name": "crc32c"}]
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
    files: set[str]  # that hold them, by their paths within the store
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
        return cls(store / name, array.shape, lengths, array.dtype.itemsize, cells, set(places), has_fill)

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


def chunk_counts(shape: tuple[int, ...], lengths: tuple[int, ...]) -> tuple[int, ...]:
    """Count the chunks along each axis."""
    return tuple(-(-size // length) for size, length in zip(shape, lengths, strict=True))


def _key_pattern(name: str, metadata: Json) -> re.Pattern[str]:
    """Match the paths that zarr reads as chunks, and no other: in Zarr 3, `0.0.0.0` is as a rule none."""
    encoding = metadata.get("chunk_key_encoding")
    if encoding is None:
        start, separator = [], metadata.get("dimension_separator") or "."
    else:
        encoding = encoding if isinstance(encoding, dict) else {"name": encoding}
        start = [] if encoding.get("name") == "v2" else ["c"]
        separator = encoding.get("configuration", {}).get("separator", "/" if start else ".")
    key = re.escape(separator).join([*start, *[_NUMBER] * len(metadata["shape"])])
    return re.compile(f"{re.escape(name)}/{key}" if name else key)


def _cells_in_shard(file: StoreFile, grid: tuple[int, ...], metadata: Json) -> Indices:
    """Read a shard's index, which has an offset and a size for each inner chunk."""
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
        content = stream.read(size)
    file.check_unchanged()
    order = ">" if codecs.get("bytes", {}).get("endian") == "big" else "<"
    index = np.frombuffer(content, f"{order}u8").reshape(*grid, 2)
    is_present = (index != _ABSENT).any(axis=-1)
    if (index[is_present].sum(axis=-1, dtype=np.float64) > file.size).any():
        raise _truncated(file)
    return np.argwhere(is_present)


def _truncated(file: StoreFile) -> IncompleteSourceError:
    return IncompleteSourceError(f"{file.path} is truncated. Copy it again from where it was written.")

"""A source that is one array, in memory or in a file, with its axes in any order."""

import copy
import math
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qem_dask.backends.frames import RawFrames, differences
from qem_dask.errors import SourceError, UsageError
from qem_dask.metadata.axes import Arrangement, Axis, Labels, arrange
from qem_dask.metadata.conventions import axis_along, own_calibration, settings_in
from qem_dask.metadata.packing import packing_in
from qem_dask.metadata.selection import (
    GUESSED,
    Selection,
    check_frames,
    check_type,
    refuse_unusual,
    settle_scan_shape,
)
from qem_dask.sources.chunk_layers import LayerCache, held_bytes, layer_bytes
from qem_dask.sources.guessed_shape import with_guess_checked
from qem_dask.sources.raw import RawSource
from qem_dask.sources.series import chosen_scan
from qem_dask.sources.source import (
    Disagreement,
    ProcessLocal,
    Reader,
    ReferenceReader,
    TileCheck,
    counts_type,
    serpentine_order,
)
from qem_dask.sources.staging import copy_tile, has_deep_chunks, is_scattered, scratch_tiles, tile_places
from qem_dask.sources.stored import (
    Arranged,
    IndexedArray,
    Mosaic,
    Piece,
    Stored,
    read_slots,
    refuse_masked,
    value_type,
)
from qem_dask.util.memory import Allocator, HostArray, Indices, as_indices, new_table
from qem_dask.util.threads import within_memory

_Opener = Callable[[], AbstractContextManager[Any]]  # opens an array with another library


def open_array(array: Any, selection: Selection, compute: Callable[[Any], Any]) -> RawSource:
    """Open a user's NumPy, Zarr, xarray or Dask array. `compute` evaluates a slice of a Dask array."""
    if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")):
        raise UsageError(f"A source is a path or an array of 3 to 5 axes, not {type(array).__name__}.")
    shape = tuple(array.shape)
    has_channels = len(shape) > 4 or "channel" in (selection.axes or "") or selection.scan_shape
    if selection.dataset is not None or (selection.channel is not None and not has_channels):
        raise UsageError("An array has no data sets or channels to choose from. Index it instead.")
    refuse_masked(array)
    if len(shape) < 3 or not all(size >= 1 for size in shape):  # NaN, from Dask, fails too
        raise SourceError(
            f"The array has shape {shape}. Pass one with 3 to 5 axes, the last two the detector's."
        )
    labels = _xarray_labels(array) if hasattr(array, "coords") else Labels()
    open_whole = partial(_open_whole_array, _OwnArray(array, compute), labels)
    whole = open_whole(selection)
    return chosen_scan(open_whole, whole, selection)


def _open_whole_array(array: Stored, labels: Labels, selection: Selection) -> RawSource:
    source = array_source(None, array, labels, replace(selection, allow_incomplete=False))
    return with_guess_checked(source, selection) if source.scan_shape_from == GUESSED else source


def array_source(
    path: Path | None,
    stored: Stored,
    labels: Labels,
    selection: Selection,
    second_reader: _Opener | None = None,
    *,
    planned: int | None = None,
    gap: str | None = None,
) -> RawSource:
    """Make a source of a stored array, deciding its axes and its scan shape.

    `second_reader` opens the array with another library, for verifying. `gap` says why its last frames are
    missing.
    """
    name = str(path or "The array")
    check_type(name, stored.dtype)
    arrangement = arrange(name, stored.shape, labels, selection)
    frames, detector = arrangement.frames, arrangement.detector
    check_frames(name, frames, detector)
    own = arrangement.declared or labels.scan
    declared = selection.declared_shape(own)
    if labels.unusual_scan and declared is own:
        refuse_unusual(name, labels.unusual_scan, frames, own and own.raster)
    settled = settle_scan_shape(
        name,
        frames,
        declared,
        planned,
        aborted=bool(gap),
        allow_incomplete=selection.allow_incomplete if path else None,
        may_repeat=selection.may_repeat(own, frames) and not labels.unusual_scan,
        plans_repeats=own is not None and (declared is own or selection.allow_incomplete),
    )
    declared, raster, is_cut = settled
    source = RawSource(
        path,
        ArrayReader(Arranged(stored, arrangement), second_reader),
        (*raster, *detector),
        np.ones(detector, bool),
        scan_shape_from=declared.origin,
        own_raster=own and own.raster,
        repeats=settled.repeats,
        open_reference=second_reader and partial(array_reference, second_reader, arrangement, "NumPy"),
    ).with_labels(arrangement, labels, selection)
    if gap or is_cut:
        source = source.as_aborted(declared.raster, [gap] if gap else [])
    return source.with_added_flags(selection.mask)


class _OwnArray(IndexedArray, ProcessLocal):
    """An array that the user holds in this process."""


def _xarray_labels(array: Any) -> Labels:
    axes = []
    for name in array.dims:
        along = array[name] if name in array.coords else None
        if along is not None and along.dtype.kind in "Mm":
            seconds = (along.values - along.values[0]) / np.timedelta64(1, "s")
            axes.append(axis_along(str(name), "s", seconds))
        elif along is None or along.dtype.kind not in "iuf":
            axes.append(Axis(str(name)))
        else:
            axes.append(axis_along(str(name), str(along.attrs.get("units", "")), along.values))
    attributes = {key: np.asarray(value).tolist() for key, value in array.attrs.items()}
    settings = {f"@{key}": value for key, value in attributes.items()}
    valid = array.coords.get("valid")
    has_mask = valid is not None and valid.ndim == 2 and valid.dtype.kind in "bui"
    return Labels(
        axes,
        recorded=settings_in(settings) | own_calibration(attributes),
        packing=packing_in(attributes),
        valid=valid.transpose(*array.dims, missing_dims="ignore").values != 0 if has_mask else None,
    )


_gathered: "weakref.WeakValueDictionary[str, Mosaic]" = weakref.WeakValueDictionary()


class ArrayReader(Reader):
    """Reads the frames of a stored array, or of its rearranged copy while `staged` lasts."""

    def __init__(
        self, array: Arranged, second_reader: _Opener | None, serpentine_columns: int | None = None
    ) -> None:
        self.array, self._second_reader = array, second_reader
        self._serpentine_columns = serpentine_columns
        self._token = uuid.uuid4().hex
        self.dtype = array.dtype
        self.pixels = math.prod(array.shape[-2:])
        self.frames_per_chunk = math.prod(array.chunks[:-2])
        self.is_scattered = is_scattered(array)
        self._from_layers = array if self.is_scattered else LayerCache().around(array)
        self.is_local = self.is_scattered or isinstance(array.stored, ProcessLocal)

    def read(self, positions: Indices | range, allocate: Allocator) -> RawFrames:
        frames = new_table(allocate, len(positions), self.pixels, self.dtype)
        array = _gathered.get(self._token) or self._from_layers
        read_slots(array, self.recorded_order(as_indices(positions)), frames)
        return RawFrames(positions, self.pixels, self.dtype, frames)

    def recorded_order(self, positions: Indices) -> Indices:
        return serpentine_order(positions, self._serpentine_columns)

    def with_shared_layers(self, layers: LayerCache) -> Reader:
        stored, roles = self.array.stored, self.array.arrangement.roles
        spans_scans = roles[0] == "channel" and min((stored.chunks or [1])[0], stored.shape[0]) > 1
        has_plain_frames = set(roles[-2:]) == {"ky", "kx"} and stored.dtype == counts_type(stored.dtype)
        if self.is_scattered or not (spans_scans and has_plain_frames and layer_bytes(stored)):
            return self
        reader = copy.copy(self)
        reader._from_layers = replace(self.array, stored=layers.around(stored))
        return reader

    def stored_bytes(self, frames: int) -> int:
        dense = frames * self.pixels * self.dtype.itemsize
        if not self.array.stored.chunks:
            return dense
        return dense + max(dense, 0 if self.is_scattered else held_bytes(self.array))

    @contextmanager
    def staged(
        self, folder: Path | None, advance: Callable[[int], None], warn: Callable[[str], None]
    ) -> Iterator[None]:
        def rearrange(tile: Piece) -> None:
            assert tiles
            advance(copy_tile(self.array, tiles, tile) // self.pixels)

        tiles = scratch_tiles(self.array, folder, warn) if self.is_scattered else None
        try:
            if tiles:
                tile_bytes = math.prod(tiles.pieces[0].array.shape) * self.dtype.itemsize
                within_memory([partial(rearrange, tile) for tile in tiles.pieces], 2 * tile_bytes)
                _gathered[self._token] = tiles
            yield
        finally:
            tiles = None  # or a traceback would keep the scratch file

    def tile_checks(self) -> list[TileCheck]:
        if not (self._second_reader and has_deep_chunks(self.array)):
            return []
        return [partial(self._check_tile, self._second_reader, place) for place in tile_places(self.array)]

    def _check_tile(self, opened: _Opener, place: tuple[range, ...]) -> Disagreement | None:
        """Compare the values that `read` takes from one tile with the other library's."""
        box = tuple(slice(each.start, each.stop) for each in place)
        ours, theirs = np.empty((2, *map(len, place)), self.dtype)
        (_gathered.get(self._token) or self._from_layers).read(box, ours)
        with opened() as array:
            arrangement = self.array.arrangement
            Arranged(IndexedArray(array, name=arrangement.name), arrangement).read(box, theirs)
        for _, index, *values in differences(range(1), ours.reshape(1, -1), theirs.reshape(1, -1)).first:
            within = np.unravel_index(index, ours.shape)
            return Disagreement(tuple(each[at] for each, at in zip(place, within, strict=True)), *values)
        return None


def array_reference(
    opened: _Opener,
    arrangement: Arrangement,
    library: str,
    serpentine: int | None = None,
) -> ReferenceReader:
    """Make a reference reader that leaves finding the values to the `library` that `opened` uses.

    Only the order of the axes is shared with our own reader.
    """
    with opened() as array:
        sizes = dict(zip(arrangement.roles, array.shape, strict=True))
        dtype = value_type(array.dtype, arrangement)
    raster = (sizes["y"], sizes["x"]) if "y" in sizes else None
    read = partial(_frames_by_indexing, opened, arrangement, serpentine)
    return ReferenceReader(
        math.prod(raster or [sizes["frame"]]), (sizes["ky"], sizes["kx"]), dtype, raster, read, library
    )


def _frames_by_indexing(
    opened: _Opener,
    arrangement: Arrangement,
    serpentine: int | None,
    positions: Indices,
) -> HostArray:
    """Read frames x pixels by plain indexing, one run within a scan row at a time."""
    roles = ["x" if role == "frame" else role for role in arrangement.roles]
    parts = []
    left = [role for role in roles if role in ("x", "ky", "kx")]
    reversed_axes, packing = arrangement.reading
    with opened() as array:
        rows, columns = np.divmod(serpentine_order(positions, serpentine), array.shape[roles.index("x")])
        if "y" in reversed_axes:
            rows = array.shape[roles.index("y")] - 1 - rows
        if "x" in reversed_axes:
            columns = array.shape[roles.index("x")] - 1 - columns
        ends = np.flatnonzero((np.diff(rows) != 0) | (np.diff(columns) != 1)) + 1
        for row, run in zip(rows[np.append(0, ends)].tolist(), np.split(columns, ends), strict=True):
            index = {"y": row, "x": slice(run[0], run[-1] + 1), "channel": arrangement.channel, "": 0}
            values = np.asarray(array[tuple(index.get(role, slice(None)) for role in roles)])
            parts.append(values.transpose([left.index(role) for role in ("x", "ky", "kx")]))
        frames = np.concatenate(parts).astype(counts_type(array.dtype))
    frames = np.flip(frames, tuple(axis for axis, role in ((1, "ky"), (2, "kx")) if role in reversed_axes))
    if packing:
        frames = packing.unpack(frames, arrangement.name)
    return np.ascontiguousarray(frames).reshape(positions.size, -1)

"""Reading a sample of a source's frames, to check a scan shape that was guessed."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.errors import SourceError
from qem_dask.metadata.row_length import FrameSummaries, better_row_length
from qem_dask.metadata.selection import Selection
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import Reader
from qem_dask.util.memory import GIB, MIB, HostArray, Indices, Mask, split_range
from qem_dask.util.text import shape_text
from qem_dask.util.threads import within_memory

_TILES = 4  # a frame is summed up in so many tiles along each axis
_BATCH_BYTES = 4 * MIB
# Where a chunk holds more frames than this, the sample is one run from the middle of the scan.
_FEW_FRAMES = 4
_RUN_FRAMES, _RUN_ROWS, _RUN_BYTES = 4096, 16, GIB


def with_guess_checked(source: RawSource, selection: Selection) -> RawSource:
    """Return the source, with a warning if its shape was guessed just now.

    Raises SourceError if its counts show rows of another length.
    """
    if selection.scan_shape:  # a copy's header handed the guess on
        return source
    name = source.path or "The array"
    square = shape_text(source.shape[:2])
    if length := _row_length_shown(source, selection):
        raise SourceError(
            f"{name} records no scan shape, and its counts show rows of {length:,} frames, not a square. "
            f"Give --scan-shape {_shape_with(source, length)}, or --scan-shape {square} if you know better."
        )
    warning = f"{name} records no scan shape, so {square} is a guess. --scan-shape sets another."
    return replace(source, warnings=[warning, *source.warnings])


def check_repeats(source: RawSource, selection: Selection) -> None:
    """Refuse to cut frames into a series if their counts show one scan with longer rows."""
    assert source.repeats
    length, columns = _row_length_shown(source, selection), source.shape[1]
    # Frames that are whole scans apart are alike in a true series.
    is_row = length and length > columns and length % (source.repeats.rows * columns)
    if length and is_row and not source.frames % length:
        raise SourceError(
            f"{source.path} records no scan shape, and its counts show rows of {length:,} frames. Convert it "
            f"alone with --scan-shape {shape_text((source.frames // length, length))}, or with "
            f"--scan-shape {shape_text((source.repeats.rows, columns))} if it is a series."
        )


def _row_length_shown(source: RawSource, selection: Selection) -> int | None:
    """Return a row length that fits the counts clearly better than the source's, if they are to be read."""
    if selection.checks_guess:
        with suppress(SourceError):  # damage is reported where those frames are needed
            return better_row_length(_sample_of(source), source.shape[1])
    return None


def _shape_with(source: RawSource, length: int) -> str:
    """Return the planned shape with rows of this length. An aborted scan has fewer frames than it."""
    return shape_text((source.shape[1] ** 2 // length, length))


def _sample_of(source: RawSource) -> FrameSummaries:
    """Choose the frames to judge by: any, or one run from the middle if frames share large chunks."""
    reader, summarise = source.reader, partial(_summaries, source.reader, source.valid)
    if reader.frames_per_chunk <= _FEW_FRAMES:
        return FrameSummaries(summarise, range(source.frames))
    room = (_RUN_BYTES // 4 if reader.is_scattered else _RUN_BYTES) // (reader.pixels * reader.dtype.itemsize)
    length = min(source.frames, max(_RUN_FRAMES, _RUN_ROWS * source.shape[1]), room)
    sample = FrameSummaries(summarise, range(source.frames)[(source.frames - length) // 2 :][:length])
    sample.fetch(np.array(sample.span))
    return sample


def _summaries(reader: Reader, valid: Mask, positions: Indices) -> HostArray:
    """Return the square root of each tile's total, which has the same noise at any dose."""
    backend, flagged = get_backend("cpu"), np.flatnonzero(~valid)
    row_edges, column_edges = (np.unique(np.arange(_TILES) * size // _TILES) for size in valid.shape)
    total_type = (
        np.int32
        if reader.dtype.kind in "ui" and reader.dtype.itemsize <= 2 and len(valid) < 2**15
        else np.float64
    )

    def summarise(part: Indices) -> HostArray:
        frames = np.empty((part.size, reader.pixels), reader.dtype)
        backend.decode(reader.read(part, backend.host_buffer), None, frames, np.arange(part.size))
        frames[:, flagged] = 0
        if frames.dtype.kind == "f":
            frames[~np.isfinite(frames)] = 0
        bands = np.split(frames.reshape(-1, *valid.shape), row_edges[1:], axis=1)
        totals = np.stack([band.sum(axis=1, dtype=total_type) for band in bands], axis=1)
        tiles = np.add.reduceat(totals, column_edges, axis=2, dtype=np.float64).reshape(part.size, -1)
        return np.asarray(np.sign(tiles) * np.sqrt(np.abs(tiles)))

    frame_bytes = reader.pixels * reader.dtype.itemsize
    length = max(_BATCH_BYTES // frame_bytes, min(reader.frames_per_chunk, _RUN_BYTES // 4 // frame_bytes), 1)
    parts = [positions[part.start : part.stop] for part in split_range(range(positions.size), length)]
    return np.concatenate(
        within_memory([partial(summarise, part) for part in parts], 2 * length * frame_bytes)
    )

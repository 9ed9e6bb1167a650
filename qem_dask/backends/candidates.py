"""Choosing how a source's counts are stored."""

from dataclasses import replace
from typing import Any

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.backends.encoder import dense_frames
from qem_dask.format.codecs import COMPACT, codec_for
from qem_dask.format.encoding import Encoding
from qem_dask.memory import HostArray, plain_bytes
from qem_dask.sources.source import Source
from qem_dask.sources.stored import FrameReader, positions_of


def first_frame(reader: FrameReader) -> HostArray:
    frames: HostArray = dense_frames(
        get_backend("cpu"), reader, reader.read(positions_of(range(1)), plain_bytes)
    )
    return np.array(frames[0])


def candidate_encodings(source: Source, first_frame: HostArray, codec: str = "standard") -> list[Encoding]:
    """The encodings to try, in order. Only the last is sure to hold every count."""
    exact = Encoding(
        codec_for(codec, source.dtype.name), source.shape, source.dtype, source.dtype, source.valid
    )
    if source.dtype != np.uint32:
        return [exact]
    # A pixel that holds the marker throughout holds it in the first frame.
    markers = ~source.valid.ravel() & (first_frame == 0xFFFFFFFF)
    if first_frame[~markers].max(initial=0) > 0xFFFF:
        return [exact]
    narrow: dict[str, Any] = {"stored_dtype": np.dtype(np.uint16), "marker_pixels": np.flatnonzero(markers)}
    return [replace(exact, codec=codec_for(codec, "uint16"), **narrow), exact]


def estimate_frame_bytes(encoding: Encoding, frame: HostArray) -> int:
    """Roughly what a frame like this one takes when encoded, for sizing tasks before any has run."""
    lanes = frame.view(np.uint16) if encoding.lanes_per_pixel > 1 or frame.itemsize == 2 else frame
    values = lanes.view(f"u{lanes.itemsize}").astype(np.float32)
    if encoding.is_narrowed:
        values[encoding.marker_pixels] = 0
    if encoding.codec is COMPACT:
        return int((0.05 + 1.7 * np.log2(1 + values) ** 0.7).sum()) // 8 + 1
    return int(np.where(values < 32, 0.25 + 2 * np.log2(1 + values) ** 0.7, 16).sum()) // 8 + 1

"""Applying to a source the changes that its copy declares, such as a derivation or filled pixels."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from qem_dask.analysis.derived import derived_again
from qem_dask.analysis.filling import FILL_METHODS, donors_of
from qem_dask.backends.choice import get_backend
from qem_dask.backends.frames import RawFrames
from qem_dask.format.envelope import Description, unpack_mask
from qem_dask.format.header import Header
from qem_dask.format.scientific import OLD_CORRECTION_SCHEMA
from qem_dask.metadata.provenance import Omission
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import DERIVATION_KEY, Reader, ReferenceReader, Source, frames_at
from qem_dask.util.memory import Allocator, HostArray, Indices, Mask, as_indices
from qem_dask.util.text import counted

_MARKERS = "markers"
_Change = Callable[[HostArray], HostArray]  # of frames x pixels


def as_stored_in(header: Header, source: Source) -> Source:
    """Return the source with the changes that the header declares, or `source` itself if there are none that
    we know.
    """
    if header.origin and DERIVATION_KEY in header.origin.selection:
        return derived_again(header, source)
    records = {record["operation"]: record for record in header.scientific["processing"]}
    if isinstance(source, RawSource) and "detector_transpose" in records:
        source = _changed(source, partial(_transposed, source.shape[2:]), source.valid.T.copy())
    source = _with_amended_mask(header, source)
    if not isinstance(source, RawSource) or source.valid.all() or source.dtype.kind != "u":
        return source
    method, valid = records.get("flagged_pixel_replacement", {}).get("method"), np.ones_like(source.valid)
    if method not in FILL_METHODS or not source.valid.any():
        if "flagged_marker_zeroing" not in records or header.encoding.marker_pixels.size:
            return source
        method, valid = _MARKERS, source.valid
    flagged = np.flatnonzero(~source.valid)
    donors = [donors_of(source.valid, pixel) for pixel in flagged.tolist()] if method == "median" else []
    correction = header.metadata.get("hot_pixel_correction")
    rounds_down = isinstance(correction, dict) and correction.get("schema") == OLD_CORRECTION_SCHEMA
    lost = Omission(
        f"the original values of {counted(flagged.size, 'flagged pixel')}",
        source.listed_paths,
    )
    filled = _changed(source, _Replacement(method, flagged, donors, rounds_down).applied_to, valid)
    return replace(filled, omissions=[lost, *source.omissions])


def _changed(source: RawSource, change: _Change, valid: Mask) -> RawSource:
    """Return a source with the detector `valid`, whose frames go through `change` in both its readers."""
    reference, is_turned = source.open_reference, valid.shape != source.valid.shape
    return replace(
        source,
        reader=_ReplacingReader(source.reader, change),
        shape=(*source.shape[:2], valid.shape[0], valid.shape[1]),
        valid=valid,
        open_reference=reference and partial(_open_replacing_reference, reference, change, is_turned),
    )


def _transposed(detector: tuple[int, ...], frames: HostArray) -> HostArray:
    return np.ascontiguousarray(frames.reshape(-1, *detector).swapaxes(1, 2)).reshape(frames.shape)


def _with_amended_mask(header: Header, source: Source) -> Source:
    """Give the source the flags that `amend` has changed. The header keeps the earlier masks."""
    valid = header.encoding.valid
    if not isinstance(source, RawSource) or source.valid.shape != valid.shape:
        return source
    amended = np.zeros_like(valid)
    for earlier in Description.of(header).earlier("valid"):
        with suppress(TypeError, ValueError):  # then the masks are found to differ
            amended |= unpack_mask(earlier, valid.shape) != valid
    return replace(source, valid=np.where(amended, valid, source.valid)) if amended.any() else source


class _Replacement(NamedTuple):
    """The values that another program has put on flagged pixels."""

    method: str
    flagged: Indices
    donors: list[Indices]
    rounds_down: bool  # a median that ends in a half; otherwise that goes to the even number

    def applied_to(self, frames: HostArray) -> HostArray:
        values = frames[:, self.flagged]
        frames[:, self.flagged] = (
            np.where(values == np.iinfo(values.dtype).max, 0, values) if self.method == _MARKERS else 0
        )
        for pixel, donors in zip(self.flagged.tolist(), self.donors, strict=False):
            median = np.median(frames[:, donors], axis=1)
            frames[:, pixel] = np.floor(median) if self.rounds_down else np.rint(median)
        return frames


def _read_changed(read: Callable[[Indices], HostArray], change: _Change, positions: Indices) -> HostArray:
    return change(read(positions))


def _open_replacing_reference(
    open_reference: Callable[[], ReferenceReader], change: _Change, is_turned: bool
) -> ReferenceReader:
    reference = open_reference()
    detector = reference.detector[::-1] if is_turned else reference.detector
    return reference._replace(detector=detector, read=partial(_read_changed, reference.read, change))


class _ReplacingReader(Reader):
    def __init__(self, reader: Reader, change: _Change) -> None:
        self._reader, self._change = reader, change
        self.dtype, self.pixels, self.is_local = reader.dtype, reader.pixels, reader.is_local

    def read(self, positions: Indices | range, allocate: Allocator) -> RawFrames:
        frames = frames_at(self._reader, get_backend("cpu"), as_indices(positions))
        return RawFrames(positions, self.pixels, self.dtype, self._change(frames))

    def part(self, frames: range) -> "_ReplacingReader":
        return _ReplacingReader(self._reader.part(frames), self._change)

    def check_unchanged(self) -> None:
        self._reader.check_unchanged()

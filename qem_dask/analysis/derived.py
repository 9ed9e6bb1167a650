"""A scan that is computed from another as it is read, and what a copy of it records."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.analysis.derivation import CropLike, Derivation, Descan
from qem_dask.analysis.derived_metadata import changes_of, derived_scientific, fill_entries, losses
from qem_dask.analysis.indexing import cut_between_blocks, gpu_batch_frames
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import get_backend
from qem_dask.backends.frames import Frames, RawFrames
from qem_dask.codecs.base import Encoding
from qem_dask.errors import OutputError, UsageError
from qem_dask.format.calibration import Quantities
from qem_dask.format.envelope import (
    DATE_KEY,
    LATEST_BODY_OFFSET,
    Description,
    Origin,
    body_offset_bound,
    pack_mask,
    unpack_mask,
)
from qem_dask.format.header import Header
from qem_dask.sources.raw import DenseSource
from qem_dask.sources.source import DERIVATION_KEY, UNIT_COUNTS, ProcessLocal, Reader, Source
from qem_dask.storage.files import FileStamp
from qem_dask.util.fields import Json
from qem_dask.util.memory import (
    MIB,
    Allocator,
    HostArray,
    Indices,
    as_indices,
    as_range,
    new_table,
    split_range,
)
from qem_dask.util.text import warn_user

_PARTITION_BYTES = 80 * MIB
_COUNTS_AT_ONCE = 2**20  # what NumPy works on stays in the processor's cache


class _Decoder(NamedTuple):
    """The backend that decodes the original's frames, and whether they are then derived on the host."""

    backend: Backend
    on_host: bool


class _Table:
    """Gathers derived frames in one array of their own kind. Frame i goes to row `order[i]`, if given."""

    def __init__(self, length: int, order: Indices | None, allocate: Allocator) -> None:
        self._length, self._order, self._allocate = length, order, allocate
        self.frames: Any = None

    def put(self, first: int, derived: Any) -> None:
        if self._order is None and len(derived) == self._length:
            self.frames = np.ascontiguousarray(derived, like=derived)
            return
        if self.frames is None and isinstance(derived, np.ndarray):
            self.frames = new_table(self._allocate, self._length, derived.shape[1], derived.dtype)
        elif self.frames is None:
            self.frames = np.empty_like(derived, shape=(self._length, derived.shape[1]), order="C")
        rows = slice(first, first + len(derived))
        self.frames[rows if self._order is None else self._order[rows]] = derived


class _DerivedReader(Reader):
    """A reader that decodes the original's frames, and derives its own from them where they lie."""

    def __init__(self, original: Reader, derivation: Derivation, decoder: _Decoder | None = None) -> None:
        self.original, self.derivation, self._decoder = original, derivation, decoder
        self.dtype, self.pixels = derivation.dtype, derivation.shape[2] * derivation.shape[3]
        self.name, self.is_scattered = original.name, original.is_scattered

    @property
    def decoder(self) -> _Decoder:
        return self._decoder or _Decoder(get_backend("cpu"), on_host=True)

    def decoded_by(self, backend: Backend, *, bit_for_bit: bool = True) -> Reader:
        could_differ = bit_for_bit and self.derivation.computes_floats
        on_host = could_differ or not (backend.has_arrays and self.derivation.suits_a_gpu)
        original = self.original.decoded_by(backend, bit_for_bit=bit_for_bit)
        return _reader(original, self.derivation, _Decoder(backend, on_host))

    def read(self, positions: Indices | range, allocate: Allocator) -> RawFrames:
        backend, on_host = self.decoder
        wanted = self._original_positions(positions)
        order = np.argsort(wanted, kind="stable") if self._is_flipped else None  # its positions fall
        rising = wanted if order is None else as_indices(wanted)[order]
        partitions = cut_between_blocks(self.original, rising, self._frames_at_once)
        original = self.original.with_cache(1, backend) if len(partitions) > 1 else self.original
        table = _Table(len(positions), order, allocate)

        def derive_partition(first_row: int, own: Indices | range, counts: Any) -> None:
            step = _COUNTS_AT_ONCE // counts.shape[1] + 1 if on_host else len(counts)
            for start in range(0, len(counts), step):
                some = slice(start, start + step)
                table.put(
                    first_row + start, self.derivation.applied_to(counts[some], own[some], backend.binned)
                )

        for partition in partitions:
            own, needed = as_range(rising[partition]), self.derivation.filler.needed
            stored = original.read(own, backend.host_buffer)
            backend.apply(stored, needed, partial(derive_partition, partition.start, own), on_host=on_host)
        return RawFrames(positions, self.pixels, self.dtype, table.frames)

    def read_in_batches(self, frames: range, length: int, allocate: Allocator) -> Iterator[Frames]:
        reader = self.with_cache(1, self.decoder.backend) if len(frames) > length else self
        return Reader.read_in_batches(reader, frames, length, allocate)

    def cut(self, positions: Indices | range) -> list[slice]:
        most = self._frames_at_once
        if self.decoder.on_host:
            most = _PARTITION_BYTES // (self.pixels * self.dtype.itemsize)
        if self._is_flipped:
            return [slice(part.start, part.stop) for part in split_range(range(len(positions)), max(most, 1))]
        return cut_between_blocks(self.original, self._original_positions(positions), most)

    def block_of(self, frame: int) -> range:
        if self._is_flipped:
            return super().block_of(frame)
        place = self.derivation.original_positions
        rows, columns, *_ = self.derivation.shape
        block = self.original.block_of(place(frame))
        return range(
            *(bisect_left(range(rows * columns), end, key=place) for end in (block.start, block.stop))
        )

    def part(self, frames: range) -> Reader:
        wanted = self._original_positions(frames if self._is_flipped else np.array([frames[0], frames[-1]]))
        part = self.original.part(range(np.min(wanted), np.max(wanted) + 1))
        return _reader(part, self.derivation, self._decoder)

    def with_cache(self, chunks: int, decoder: Backend) -> Reader:
        # This reader decodes for itself. Each of its chunks may lie across two of the original's.
        original = self.original.with_cache(2 * chunks, self.decoder.backend)
        return _reader(original, self.derivation, self._decoder)

    def batch_frames(self, most: int, block: int) -> int:
        return super().batch_frames(most, block) if self.decoder.on_host else most

    def stored_bytes(self, frames: int) -> int:
        if not self.decoder.on_host:
            return frames * self._largest_frame_bytes + self.original.stored_bytes(frames)
        decoded = min(frames, max(self._frames_at_once, self.original.block_frames))
        dense = frames * self.pixels * self.dtype.itemsize
        scratch = 2 * decoded * self.original.pixels * self.original.dtype.itemsize
        return dense + self.original.stored_bytes(decoded) + scratch

    def staged(
        self, folder: Path | None, advance: Callable[[int], None], warn: Callable[[str], None]
    ) -> AbstractContextManager[None]:
        return self.original.staged(folder, advance, warn)

    def check_unchanged(self) -> None:
        self.original.check_unchanged()

    @property
    def _frames_at_once(self) -> int:
        """How many of the original's frames are decoded together."""
        backend, on_host = self.decoder
        if on_host:
            return UNIT_COUNTS // self.original.pixels
        return gpu_batch_frames(backend, self._largest_frame_bytes)

    @property
    def _largest_frame_bytes(self) -> int:
        return max(each.pixels * each.dtype.itemsize for each in (self, self.original))

    @property
    def _is_flipped(self) -> bool:
        return any(self.derivation.flips[:2])

    def _original_positions(self, positions: Indices | range) -> Indices | range:
        rows, columns = self.derivation.crop[:2]
        if (
            isinstance(positions, range)
            and rows.step == 1
            and columns == range(self.derivation.original_shape[1])
        ):
            first = self.derivation.original_positions(positions.start)  # whole rows need no NumPy
            return range(first, first + len(positions))
        return np.asarray(self.derivation.original_positions(as_indices(positions)))


class _LocalDerivedReader(ProcessLocal, _DerivedReader):
    """A derived reader whose original exists only in this process."""

    def part(self, frames: range) -> Reader:
        """Return the whole reader. Tasks find it by a weak reference, which a temporary part would lose."""
        return self


def _reader(original: Reader, derivation: Derivation, decoder: _Decoder | None = None) -> Reader:
    return (_LocalDerivedReader if original.is_local else _DerivedReader)(original, derivation, decoder)


@dataclass(frozen=True, eq=False, kw_only=True)
class DerivedSource(DenseSource):
    """A source whose frames are derived from those of `original` as they are read."""

    original: Source
    derivation: Derivation

    _NARROWED_TYPES = ("uint32", "uint64")  # binning widens the type far more than it does the counts

    @property
    def name(self) -> str:
        return self.original.name

    @property
    def size(self) -> int:
        return self.original.size

    def was_converted_from(self, path: Path) -> bool:
        return self.original.was_converted_from(path)

    @cached_property
    def dark_frame(self) -> HostArray | None:
        if (dark := self.original.dark_frame) is None:
            return None
        needed = self.derivation.filler.needed
        pixels = dark.flatten() if needed is None else dark.ravel()[needed]
        return np.reshape(self.derivation.applied_to(pixels[None], range(1)), self.shape[2:])

    @property
    def file_stamps(self) -> list[FileStamp]:
        return self.original.file_stamps

    def check_unchanged(self) -> None:
        self.original.check_unchanged()

    def was_touched(self) -> bool:
        return self.original.was_touched()

    def reopened(self) -> Source:
        return _with_original(self, self.original.reopened())

    @cached_property
    def scientific(self) -> Json:
        return derived_scientific(self.original.scientific, self.derivation)

    def facts(self) -> Json:
        return self.original.facts() | {
            "kind": "source",
            "storage": "derived",
            "files": [self.relative_name(path) for path in self.listed_paths],
            "complete": False,
            "left_out": list(self._origin.left_out),
        }

    def paths_of(self, relative_names: Sequence[str]) -> tuple[Path, ...]:
        return self.original.paths_of(relative_names)

    def describe(
        self, encoding: Encoding, overrides: Quantities, *, source_hashes: bool = False
    ) -> tuple[Description, int]:
        """Describe a saved copy. The copy embeds none of the source's files, which describe other frames."""
        metadata = {"derived_from": self.name, "file_counts_exact": False} | fill_entries(self.derivation)
        if date := self._inherited.metadata.get(DATE_KEY):
            metadata[DATE_KEY] = date
        notes = [{"date": note["date"], "note": note["text"]} for note in self._inherited.notes]
        description = Description(self.scientific, metadata, self._origin, amendments=notes)
        if (body_offset := body_offset_bound(description, encoding)) > LATEST_BODY_OFFSET:
            raise OutputError(
                f"Cannot save what is derived from {self.name}: its records would outgrow the 16 MiB header. "
                "Crop it further, or leave out fill."
            )
        return description, body_offset

    def width_warning(self, path: Path, stored_dtype: str) -> str | None:
        """Return a warning if binning has put a saved copy beyond the standard codec."""
        is_wide = self.derivation.bin > 1 and stored_dtype in self._NARROWED_TYPES
        if not (is_wide and self.original.encodings()[0].lanes_are_counts):
            return None
        advice = "bin by less" if self.valid.all() else "fill the flagged pixels, or bin by less"
        return (
            f"{path} holds sums above 65,535, so it is slower to work with, and quantem.gpu opens it only "
            f"from Python. To avoid that, {advice}."
        )

    def _omissions_in(self, header: Header, name: object) -> Origin:
        return self._origin

    @cached_property
    def _inherited(self) -> Description:
        return self.original.description_of_copy()

    @cached_property
    def _origin(self) -> Origin:
        """The copy's origin, whose selection reopens the first source and lists every step since."""
        origin, derivation = self._inherited.origin or Origin(), self.derivation
        step = {"shape": list(self.original.shape), "crop": derivation.crop_text, "bin": derivation.bin}
        if derivation.fill:
            step |= {"fill": derivation.fill, "flags": pack_mask(~derivation.original_valid)}
        if derivation.descan:
            step["descan"] = derivation.descan._asdict()
        selection = {"planned_scan_shape": list(self.original.shape[:2])} | origin.selection
        selection.pop("flags", None)  # of a detector that it no longer has
        selection[DERIVATION_KEY] = [*_steps(origin), step]
        lost = losses(derivation)
        if self._inherited.embedded(self.name):
            lost.append("the source's embedded files")
        if self.dark_frame is not None:
            lost.append("the dark frame")
        return replace(
            origin,
            selection=selection,
            fingerprint="",
            part=origin.part and replace(origin.part, series_id=""),
            verified=None,
            left_out=(*origin.left_out, *lost),
            must_keep=tuple(dict.fromkeys([*origin.must_keep, *self._names_to_keep])),
        )

    @property
    def _names_to_keep(self) -> list[str]:
        return [self.relative_name(path) for path in self.listed_paths] or [Path(self.name).name]


def derive(source: Source, crop: CropLike | None, bin: int, fill: str | None) -> Source:
    """Return the source filled, cropped and binned, or the source itself if nothing would change."""
    derivation = Derivation.of(source, crop, bin, fill)
    if fill and source.valid.all():
        warn_user(
            f"{source.name} flags no pixel, so there is nothing to fill. "
            "Flag bad pixels first: with mask= when you open it, or with amend --mask."
        )
    return _derived(source, derivation)


def aligned(source: Source, descan: Descan, fill: str | None) -> Source:
    """Return the source with its descan taken out. Flags cannot move with the frames, so those are filled."""
    if source.dark_frame is not None:
        raise UsageError(
            f"Cannot align {source.name}: it records a dark frame, which would have to move with each frame. "
            "Leave out align; integrated_dpc takes out descan by itself."
        )
    return _derived(source, Derivation.of(source, None, 1, fill or "zero", descan))


def _derived(source: Source, derivation: Derivation) -> Source:
    if not derivation.changes_anything:
        return source
    return DerivedSource(
        *(source.path, _reader(source.reader, derivation), derivation.shape, derivation.valid),
        files=source.files,
        folders=source.folders,
        warnings=source.warnings,
        original=source,
        derivation=derivation,
    )


def rebased(source: Source, in_memory: Source) -> Source:
    """Return `source`, with the file beneath its derivations replaced by the same counts in memory."""
    if isinstance(source, DerivedSource):
        return _with_original(source, rebased(source.original, in_memory))
    return in_memory.with_added_flags(~source.valid)


def reader_over(reader: Reader, in_memory: Reader) -> Reader:
    """Return `reader`, with the file beneath its derivations replaced by the same counts in memory."""
    if isinstance(reader, _DerivedReader):
        return _reader(reader_over(reader.original, in_memory), reader.derivation)
    return in_memory


def _with_original(source: DerivedSource, original: Source) -> DerivedSource:
    return replace(source, original=original, reader=_reader(original.reader, source.derivation))


def derived_again(header: Header, source: Source) -> Source:
    """Apply the steps that a header lists and `source` has not been through, if they fit that source."""
    done = _steps(source.description_of_copy().origin) if changes_of(source.scientific) else []
    derived = source
    try:
        for step in _steps(header.origin)[len(done) :]:
            if tuple(step["shape"]) != derived.shape:
                return source
            flags = unpack_mask(step["flags"], derived.shape[2:]) if "flags" in step else None
            derived = derived.with_added_flags(flags)
            if "descan" in step:
                derived = aligned(derived, Descan(**step["descan"]), step.get("fill"))
            else:
                derived = derive(derived, step["crop"], step["bin"], step.get("fill"))
    except (UsageError, KeyError, TypeError, ValueError):  # then the comparison finds them unequal
        return source
    encoding = header.encoding
    return derived.with_added_flags(~encoding.valid if derived.shape == encoding.shape else None)


def _steps(origin: Origin | None) -> list[Json]:
    """Return the derivations that an origin records, the earliest first."""
    steps = origin.selection.get(DERIVATION_KEY) if origin else None
    return steps if isinstance(steps, list) else []

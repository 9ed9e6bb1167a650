"""Planning a conversion: all that is decided before any task runs."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask._version import VERSION
from qem_dask.analysis.derived import DerivedSource
from qem_dask.backends.choice import get_backend
from qem_dask.backends.frames import RawFrames
from qem_dask.codecs.base import AUTO, CountStatistics, Encoding, check_choice, codec_for
from qem_dask.codecs.compact import COMPACT
from qem_dask.codecs.kernels import DoesNotFitError
from qem_dask.codecs.standard import STANDARD
from qem_dask.errors import UsageError
from qem_dask.execution.workers import Worker, chunks_per_span, cut_spans, joined
from qem_dask.format.calibration import Quantities, known_json, nominal_step
from qem_dask.format.envelope import Description, Origin, pack_mask
from qem_dask.metadata.selection import GUESSED
from qem_dask.reports.converting import ConversionReport
from qem_dask.sources import family_of
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.qem import was_verified
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import Reader, Source, frames_at
from qem_dask.storage.files import SourceFile
from qem_dask.storage.output import Output
from qem_dask.util.fields import Json, serialise
from qem_dask.util.memory import KIB, HostArray, split_range
from qem_dask.util.text import size_text
from qem_dask.util.threads import in_parallel


class _SampleSize(NamedTuple):
    """About how many counts a sample has, and in how many runs of frames."""

    counts: int
    runs: int


# The samples that choose the codec. The small one takes 3 ms, and settles most scans.
_SMALL_SAMPLE, _LARGE_SAMPLE = _SampleSize(8 * 192 * 192, 8), _SampleSize(512 * 256 * 256, 32)
_COSTLY_RUNS = 4  # the most, if a frame cannot be read alone
_LONGEST_FOLD = 8  # the side of the most pixels that share a stream of the sample
_FEW_CHUNKS = 2048  # their entries take less than a tenth of the largest header
_HEADER_BYTES = 8 * KIB  # about what a header takes besides its mask and the files that it embeds


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user has asked of a conversion."""

    # These shape the file.
    overrides: Quantities = field(default_factory=dict)
    codec: str = AUTO
    narrow: bool = False
    source_hashes: bool = False
    # These leave its bytes alone.
    verify: bool = False
    via_hdf5: bool = False
    dry: bool = False
    overwrite: bool = False
    keep_both: bool = False  # if the output is another scan's copy, take a name beside it
    parity: bool = False
    skip_larger: bool = False
    profile: bool = False
    protected: Sequence[Path] = ()  # other inputs, which the output must not replace

    def __post_init__(self) -> None:
        check_choice(self.codec)
        if self.dry and self.verify:
            raise UsageError("--dry writes nothing, so there is nothing to verify. Choose one of them.")


class Span(NamedTuple):
    """The work of one encoding task."""

    reader: Reader
    encoding: Encoding
    chunks: Sequence[range]
    hashed: Sequence[SourceFile] = ()  # hashed while the page cache still holds them
    is_stored: bool = True  # otherwise, as in a dry run, its chunks need no checksums


class Plan:
    """One way to store a source, with the header that goes with it."""

    def __init__(
        self,
        source: Source,
        encodings: Sequence[Encoding],
        options: Options,
        original: Source | None = None,
        *,
        stays_here: bool = False,
    ) -> None:
        """Plan for the first of `encodings`. A loaded source is verified against its `original`.

        If the plan `stays_here`, in this process, an original's files are described only when the sink needs
        them. The first spans are encoded meanwhile.
        """
        self.source, self.original, self.options = source, original or source, options
        (self.encoding, *self.wider_encodings), self.standard_bytes = choose_codec(
            source, encodings, options, original
        )
        self.chunks = source.chunk_ranges(self.encoding)
        self.hashed = source.files if options.source_hashes else []
        self.identity = _identity(source, options)
        self._described: tuple[Description, int] | None = None
        # A header that may run out of room is refused at once, and a busy sink could not be interrupted.
        is_quick = isinstance(source, RawSource) and source.is_quick_to_describe
        if not (stays_here and is_quick and len(self.chunks) <= _FEW_CHUNKS):
            self.describe()

    def describe(self) -> tuple[Description, int]:
        """Return what the header says of the source, and where the body starts. The first call finds out."""
        if self._described is None:
            options = self.options
            self._described = self.source.describe(
                self.encoding, options.overrides, source_hashes=options.source_hashes
            )
        return self._described

    @cached_property
    def body_offset(self) -> int:
        return self.describe()[1]

    @cached_property
    def frame_bytes(self) -> int:
        """An estimate of a frame's encoded size. It reads a frame, which must wait for any rearranging."""
        return self.source.frame_bytes(self.encoding)

    def spans(self, workers: Sequence[Worker]) -> list[Span]:
        """Cut the scan into the work of the `encode` tasks, to suit these workers."""
        reader, length = self.source.reader, len(self.chunks[0])
        chunk_bytes = length * self.frame_bytes
        longest = chunks_per_span(workers, len(self.chunks), length * self.encoding.lanes, chunk_bytes)
        middles = reader.middle_frames()  # the span that reads a shard's middle reads the most of it
        spans = []
        for chunks in cut_spans(self.chunks, longest, reader.boundaries()):
            frames = joined(chunks)
            hashed = [file for file in self.hashed if middles.get(file.path, 0) in frames]
            spans.append(Span(reader.part(frames), self.encoding, chunks, hashed, not self.options.dry))
        return spans

    def result_bytes(self, span: Span) -> int:
        """Estimate a span's encoded size. The first frame may be blank, so the source's size counts too."""
        return len(joined(span.chunks)) * max(self.frame_bytes, self.source.size // self.source.frames)

    def scratch_bytes(self, span: Span) -> int:
        """Estimate the memory in which a core encodes a span."""
        block = self.encoding.codec.block_frames(len(span.chunks[0]))
        dense_frame = self.encoding.pixels * max(self.encoding.dtype.itemsize, 2)
        return 2 * block * dense_frame + span.reader.stored_bytes(block)

    def concluded(
        self, statistics: CountStatistics, digests: dict[Path, str], *, is_verified: bool
    ) -> tuple[Description, Encoding]:
        """Complete the header and the encoding with what only the counts could tell.

        The stored type can still be narrowed, since uint8 and uint16 have the same body. The header may say
        beforehand that the file `is_verified`, since a file that fails is never published.
        """
        description, encoding = self.describe()[0], self.encoding
        if self.options.narrow and encoding.stored_dtype == np.uint16 and statistics.highest_lane <= 0xFF:
            encoding = replace(encoding, stored_dtype=np.dtype(np.uint8))
        if digests:
            listed = self.source.listed_digests([digests[file.path] for file in self.source.files])
            files = zip(description.metadata["source_files"], listed, strict=True)
            entries = [entry | {"sha256": digest} for entry, digest in files]
            description = replace(description, metadata=description.metadata | {"source_files": entries})
        if description.origin:
            verdict: bool | None = is_verified
            # The verdict is about the first original: a copy of a .qem cannot be surer than that file was.
            if isinstance(self.original, EncodedSource) and (
                is_verified or is_copy(self.source, self.encoding)
            ):
                verdict = was_verified(self.original)
            description = replace(description, origin=replace(description.origin, verified=verdict))
        return description, encoding


class CodecChoice(NamedTuple):
    """The encodings to try in turn, and why `auto` has taken the compact codec for the first."""

    encodings: Sequence[Encoding]
    standard_bytes: int | None = None  # about what the standard codec would take, if that is too much


def choose_codec(
    source: Source, encodings: Sequence[Encoding], options: Options, original: Source | None = None
) -> CodecChoice:
    """Under `auto`, replace the standard codec by the compact one if its file would outgrow the source.

    Only the counts and the source's size decide, in integers, so every machine makes the same choice.
    """
    encoding, *wider = encodings
    root = original = original or source
    while isinstance(root, DerivedSource):
        root = root.original
    # What is made of a standard .qem stays standard. Its size is often a tie with its source's.
    was_standard = isinstance(root, EncodedSource) and root.encoding.codec.choice == STANDARD.choice
    if options.codec != AUTO or encoding.codec.choice != STANDARD.choice or was_standard:
        return CodecChoice(encodings)
    header = _HEADER_BYTES + encoding.pixels // 4
    try:
        body = _standard_body_bytes(source, encoding, original.size - header)
    except DoesNotFitError:
        return choose_codec(source, wider, options, original)
    # No codec helps a file that is mostly header. A hundredth is for the sample's error.
    if body <= header or header + body + body // 100 <= original.size:
        return CodecChoice(encodings)
    compact = codec_for(COMPACT.choice, encoding.stored_dtype, encoding.pixels)
    return CodecChoice([replace(encoding, codec=compact), *wider], header + body)


def _standard_body_bytes(source: Source, encoding: Encoding, limit: int) -> int:
    """Estimate the size of a body, as closely as it takes to tell whether that is below `limit`."""
    if isinstance(source, EncodedSource):  # a loaded scan
        return source.reader.chunks[-1].stop
    if source.frames * encoding.pixels > _SMALL_SAMPLE.counts:
        rough = _sampled_bytes(source, encoding, _SMALL_SAMPLE)
        if rough + rough // 4 <= limit:
            return rough
    return _sampled_bytes(source, encoding, _LARGE_SAMPLE)


def _sampled_bytes(source: Source, encoding: Encoding, sample: _SampleSize) -> int:
    """Estimate the size of a body, by encoding one block that is made of frames from all over the scan.

    Where a block has too many counts, fewer frames are read, and each square of neighbouring pixels is
    folded into one stream. Streams then keep their length, and so their overhead. Unlike pixels that share a
    stream cost more than they would apart, so the estimate errs upwards.
    """
    blocks = -(-source.frames // encoding.codec.block_frames(encoding.chunk_frames))
    length, side = source.frames // blocks, 1
    longest_side = min(_LONGEST_FOLD, *source.shape[2:], math.isqrt(length))
    while length * encoding.pixels > sample.counts * side**2 and 2 * side <= longest_side:
        side *= 2
    frames = _spread_frames(source, length // side**2, sample.runs)
    # A flagged pixel mostly holds one value throughout, which costs nothing.
    frames[:, np.flatnonzero(~source.valid) if side > 1 else encoding.marker_pixels] = 0
    rows, columns = (size // side for size in source.shape[2:])
    squares = frames.reshape(-1, *source.shape[2:])[:, : rows * side, : columns * side]
    folded = (
        squares.reshape(-1, rows, side, columns, side).transpose(0, 2, 4, 1, 3).reshape(-1, rows * columns)
    )
    shape, valid = (1, len(folded), rows, columns), np.ones((rows, columns), bool)
    size = get_backend("cpu").encoded_bytes(
        Encoding(encoding.codec, shape, encoding.dtype, encoding.stored_dtype, valid),
        RawFrames(range(len(folded)), rows * columns, encoding.dtype, folded),
    )
    return size * source.frames * encoding.pixels // folded.size


def _spread_frames(source: Source, count: int, runs: int) -> HostArray:
    """Read `count` frames: one run from each equal part of the scan."""
    if not isinstance(source, RawSource) or source.reader.frames_per_chunk > 1 or source.reader.is_scattered:
        runs = min(runs, _COSTLY_RUNS)
    parts = split_range(range(source.frames), -(-source.frames // min(runs, count)))
    jobs = []
    for index, part in enumerate(parts):
        length = count * part.stop // source.frames - count * part.start // source.frames
        # The golden ratio keeps the runs from lying in one column of the scan.
        start = part.start + (len(part) - length) * ((index + 1) * 618 % 1000) // 1000
        if length:
            jobs.append(partial(frames_at, source.reader, get_backend("cpu"), range(start, start + length)))
    return np.concatenate(in_parallel(jobs))


def is_copy(source: Source, encoding: Encoding) -> bool:
    """Tell whether the source holds the very chunks that the encoding would make."""
    return isinstance(source, EncodedSource) and source.is_copied_by(encoding)


def default_output(source: Path, folder: Path | None) -> Path:
    """Name a source's .qem: in `folder`, or else beside the source."""
    return (folder or source.parent) / f"{family_of(source).stem(source)}.qem"


def checked_output(source: Source, path: Path, options: Options) -> Output:
    """Make the `Output` for a copy of a source, or raise if it may not be written there."""
    inputs = [*(file.path for file in source.files), *options.protected]
    output = Output(path, options.overwrite or options.keep_both).made_from(inputs)
    output.check_as_qem([*source.originals, *options.protected, *filter(source.was_converted_from, [path])])
    return output


def plan_warnings(source: Source, options: Options) -> list[str]:
    """List what the user should know before a conversion starts."""
    warnings = list(source.warnings)
    if options.overrides and isinstance(source, RawSource):
        displaced = source.sidecar.displaced_by(options.overrides)
        warnings += [f"For {source.name}, {warning}" for warning in displaced]
    return warnings


def _identity(source: Source, options: Options) -> str | None:
    """Return two digests that tell whether a run can be resumed, or None if it never can.

    The first is equal for two runs only if they give the same file. The second differs if the source was
    touched in between, which may or may not have changed its bytes.
    """
    if not (source.path and isinstance(source, RawSource)):
        return None
    shaping = [options.overrides, options.codec, options.narrow, options.source_hashes]
    shaping += [source.axes, dict(source.sidecar.overrides), source.sidecar.sample]
    facts = [VERSION, source.file_stamps, source.shape, source.selection, pack_mask(source.valid), shaping]
    facts.append(source.fingerprint)  # a part of a series has the stamps of only its own files
    stamps = [(file.changed_ns, file.inode) for file in source.files]
    return " ".join(hashlib.sha256(serialise(part)).hexdigest() for part in (facts, stamps))


def conversion_report(
    source: Source, encoding: Encoding, origin: Origin, scientific: Json, path: Path | None
) -> ConversionReport:
    """Start a report with all that is known without the body."""
    is_later_part = origin.part and origin.part.series_id and origin.part.index
    return ConversionReport(
        source=source.path,
        source_files=() if is_later_part else tuple(source.listed_paths),
        output=path,
        status="converted",
        shape=source.shape,
        dtype=source.dtype.name,
        stored_dtype=encoding.stored_dtype.name,
        codec=encoding.codec.label,
        source_bytes=source.size,
        output_bytes=0,
        backend="",
        complete=origin.complete,
        left_out=origin.left_out,
        must_keep=source.paths_of(origin.must_keep),
        scan_shape_guessed=origin.scan_shape_from == GUESSED,
        body_sha256=(),
        axes=origin.axes or None,
        axes_from=origin.axes_from or None,
        calibration=known_json(scientific),
        nominal_scan_step_a=nominal_step(scientific),
    )


def larger_warning(report: ConversionReport, *, declined: bool) -> str:
    sizes = f"{size_text(report.output_bytes)} against {size_text(report.source_bytes)}"
    outcome = "It was not kept." if declined else "--skip-larger declines such a result."
    advice = " --codec compact makes smaller files." if report.codec != COMPACT.label else ""
    return f"{report.output or 'The result'} is larger than its source: {sizes}. {outcome}{advice}"

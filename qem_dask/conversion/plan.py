"""Planning a conversion: all that is decided before any task runs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask._version import VERSION
from qem_dask.codecs.base import CountStatistics, Encoding, chosen_codec
from qem_dask.codecs.standard import STANDARD
from qem_dask.errors import UsageError
from qem_dask.execution.workers import Worker, chunks_per_span, cut_spans, joined
from qem_dask.format.calibration import Quantities, known_json, nominal_step
from qem_dask.format.envelope import Description, Origin, pack_mask
from qem_dask.metadata.selection import GUESSED
from qem_dask.reports import ConversionReport
from qem_dask.sources import family_of
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.qem import was_verified
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import Reader, Source
from qem_dask.storage.files import SourceFile
from qem_dask.storage.output import Output
from qem_dask.util.fields import Json, serialise
from qem_dask.util.text import size_text


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user has asked of a conversion."""

    # These shape the file.
    overrides: Quantities = field(default_factory=dict)
    codec: str | None = None  # by default the source's own, or the standard one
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
        if self.codec is not None:
            chosen_codec(self.codec)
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
        self, source: Source, encodings: Sequence[Encoding], options: Options, original: Source | None = None
    ) -> None:
        """Plan for the first of `encodings`. A loaded source is verified against its `original`."""
        self.source, self.original, self.options = source, original or source, options
        self.encoding, *self.wider_encodings = encodings
        self.description, self.body_offset = source.describe(
            self.encoding, options.overrides, source_hashes=options.source_hashes
        )
        self.chunks = source.chunk_ranges(self.encoding)
        self.hashed = source.files if options.source_hashes else []
        self.identity = _identity(source, options)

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
        description, encoding = self.description, self.encoding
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
    if options.codec not in (None, source.encodings(options.codec)[0].codec.choice):
        warnings.append(
            f"{source.name} holds {source.dtype}, which {options.codec} does not take. "
            "Storing it as --codec standard would."
        )
    return warnings


def _identity(source: Source, options: Options) -> str | None:
    """Return two digests that tell whether a run can be resumed, or None if it never can.

    The first is equal for two runs only if they give the same file. The second differs if the source was
    touched in between, which may or may not have changed its bytes.
    """
    if not (source.path and isinstance(source, RawSource)):
        return None
    shaping = [options.overrides, options.codec or STANDARD.choice, options.narrow, options.source_hashes]
    shaping += [source.axes, dict(source.sidecar.overrides), source.sidecar.sample]
    facts = [VERSION, source.file_stamps, source.shape, source.selection, pack_mask(source.valid), shaping]
    stamps = [(file.changed_ns, file.inode) for file in source.files]
    return " ".join(hashlib.sha256(serialise(part)).hexdigest() for part in (facts, stamps))


def conversion_report(
    source: Source, encoding: Encoding, origin: Origin, scientific: Json, path: Path | None
) -> ConversionReport:
    """Start a report with all that is known without the body."""
    return ConversionReport(
        source=source.path,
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
    advice = " --codec compact makes smaller files." if report.codec == STANDARD.label else ""
    return f"{report.output or 'The result'} is larger than its source: {sizes}. {outcome}{advice}"

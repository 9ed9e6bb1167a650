"""Writing a .qem from any source: plan, encode in tasks, hand the chunks to the sink, verify, publish."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from qem_dask.backends.backend import Backend
from qem_dask.cluster.run import Run, joined, label
from qem_dask.cluster.window import Call, Window
from qem_dask.cluster.worker import run_jobs
from qem_dask.codecs.base import EncodedChunk, Encoding, checksum
from qem_dask.codecs.kernels import DoesNotFitError
from qem_dask.codecs.standard import STANDARD
from qem_dask.errors import DamagedFileError, MismatchError, OutputError
from qem_dask.format.calibration import known_json, nominal_step
from qem_dask.format.document import Body, Description
from qem_dask.format.header import Origin
from qem_dask.pipeline import every_host
from qem_dask.pipeline.behind import ReadBehind, can_read_behind
from qem_dask.pipeline.output import Output, remove
from qem_dask.pipeline.partial import can_read_storage
from qem_dask.pipeline.plan import EncodedSpan, Options, Plan, Span, identity_of, plan_warnings
from qem_dask.pipeline.replacing import make_way, place_beside
from qem_dask.pipeline.resume import Contents
from qem_dask.pipeline.sink import Sink
from qem_dask.pipeline.verify import verify_file
from qem_dask.reports import ConversionReport
from qem_dask.sources.derived import DerivedSource
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.options import GUESSED
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import Source, SourceFile, changed
from qem_dask.sources.verdict import verdict_path, was_verified
from qem_dask.support.fields import Json
from qem_dask.support.text import listed, size_text
from qem_dask.support.timeline import recording, stage, summarise


class _StaleWorkError(Exception):
    """What an earlier run wrote is not what the source holds now."""


def convert_source(
    run: Run,
    source: Source,
    path: Path | None,
    options: Options,
    begun: Contents | None = None,
    original: Source | None = None,
) -> ConversionReport:
    """Write a source as a .qem. `path` may be None for a dry run.

    `begun` lists the chunks that a static graph has written. If the source was loaded, it is verified
    against the `original` that it was loaded from.
    """
    try:
        return _convert(run, source, path, options, begun, original or source)
    except _StaleWorkError:
        run.warn(f"The source or the options changed since {path} was begun. Starting afresh.")
    return _convert(run, source.reopened(), path, options, None, source.reopened())


def _convert(
    run: Run, source: Source, path: Path | None, options: Options, begun: Contents | None, original: Source
) -> ConversionReport:
    started = time.perf_counter()
    output = None
    if path and not options.dry:
        inputs = [*(file.path for file in source.files), *options.protected]
        output = Output(path, options.overwrite or options.keep_both).made_from(inputs)
        output.check_for_qem(
            [*source.originals, *options.protected, *filter(source.was_converted_from, [path])]
        )
        if isinstance(source, RawSource) and output.path.suffix.lower() != ".qem":
            run.warn(
                f"{output.path} does not end in .qem, so catalog and validate will not find it in its "
                "folder. If you meant a folder, end --out with a /."
            )
    with recording() as timeline:
        with stage("plan"):
            encodings = source.encodings(options.codec)
            for warning in plan_warnings(source, options):
                run.warn(warning)
        is_encoded = isinstance(source, EncodedSource)
        # Copying chunks is not worth starting a GPU for.
        is_copy = isinstance(source, EncodedSource) and source.is_copied_by(encodings[0])
        encoders = replace(
            run, backend="cpu" if is_copy else run.backend, scratch=output.path.parent if output else None
        )

        reads_behind, behind = original is source and can_read_behind(run, source, options), None
        # What is verified afterwards must leave the page cache, which costs no time behind the writer.
        keep_cached = reads_behind or not options.verify
        with (
            Sink(
                output, identity_of(source, options), options, run.warn, begun, keep_cached=keep_cached
            ) as sink,
            ExitStack() as following,
        ):
            with encoders.window([source], sink.expectations, or_here=is_encoded) as window:
                for encoding in sink.remaining(encodings):
                    with stage("plan"):
                        plan = Plan(source, encoding, options)
                    with suppress(DoesNotFitError):  # the next is wider
                        following.close()
                        if reads_behind:
                            behind = following.enter_context(
                                closing(ReadBehind(run, plan, sink, via_hdf5=options.via_hdf5))
                            )
                        body, digests = _write_body(run, window, plan, sink, behind)
                        break
            source.check_unchanged()
            plan.conclude(sink.survey, digests)
            # The header may speak beforehand, since a file that fails verification is never published.
            will_verify = options.verify and output is not None and can_read_storage(sink.target)
            plan.description = _with_verdict(plan.description, original, will_verify, is_copy=is_copy)
            report = replace(
                conversion_report(
                    source,
                    plan.encoding,
                    plan.description.origin or Origin(),
                    plan.description.scientific,
                    path,
                ),
                output_bytes=plan.body_offset + body.size,
                backend=window.backend,
                saturated_counts=sink.survey.saturated,
                resumed_frames=0 if begun else sink.resumed_frames,
                body_sha256=tuple(body.digests),
                source_sha256={source.relative_name(file.path): digests[file.path] for file in plan.hashed},
            )
            is_larger = report.output_bytes > source.size and isinstance(source, RawSource)
            if is_larger:
                run.warn(_larger_warning(report, declined=options.skip_larger and output is not None))
            if output is None:
                report = replace(report, status="dry")
            elif is_larger and options.skip_larger:
                everything = tuple(source.listed_paths)
                report = replace(report, status="declined", complete=False, must_keep=everything)
            else:
                sealed = sink.seal(plan.envelope(body))
                if options.verify or sink.is_doubtful or source.was_touched():
                    report = _verified(
                        run, report, sealed, original, options, behind, resumed_in_doubt=sink.is_doubtful
                    )
                    if will_verify and not report.verified:
                        raise OutputError(
                            f"{path} could not be read back from its disk, so it was not kept. Run again."
                        )
                report = _published(run, report, sink, source, options)
    if options.profile:
        threads = sum(member.threads for member in window.crew.members)
        writers = threads if sink.is_shared else 1
        report = replace(
            report, profile=summarise(timeline, threads, on_gpu=window.crew.has_gpus, writers=writers)
        )
    return replace(report, seconds=time.perf_counter() - started, warnings=tuple(run.warnings))


def _with_verdict(
    description: Description, source: Source, is_verified: bool, *, is_copy: bool
) -> Description:
    """The verdict is about the original: a copy of a .qem cannot be surer than that file was."""
    if description.origin is None:
        return description
    verdict: bool | None = is_verified
    if isinstance(source, EncodedSource) and (is_verified or is_copy):
        verdict = was_verified(source)
    return replace(description, origin=replace(description.origin, verified=verdict))


def _published(
    run: Run, report: ConversionReport, sink: Sink, source: Source, options: Options
) -> ConversionReport:
    """Give the sealed file a name, losing no .qem that has that name already."""
    output, sealed, _ = sink.target
    aside = None
    if options.keep_both:
        output = place_beside(run, output, sealed)
    elif output.path not in (file.path for file in source.files):  # amend has compared it with its own source
        aside = make_way(run, output, sealed)
    if output.overwrite or not output.path.exists():
        remove(verdict_path(output.path))
    sink.publish(output)
    return replace(report, output=output.path, moved_aside=aside)


def save_source(
    run: Run, source: Source, path: Path, options: Options, original: Source | None = None
) -> ConversionReport:
    """For a source that has been opened, and whose report nobody will see."""
    run.warnings += source.warnings
    report = convert_source(run, source, path, options, original=original)
    if isinstance(source, DerivedSource) and (warning := source.width_warning(path, report.stored_dtype)):
        run.warn(warning)
    if report.left_out:
        run.warn(
            f"{path} is not complete: it lacks {listed(report.left_out)}. Keep {listed(report.must_keep)}."
        )
    return report


def _write_body(
    run: Run, window: Window, plan: Plan, sink: Sink, behind: ReadBehind | None
) -> tuple[Body, dict[Path, str]]:
    """Also returns the digests of the source's files."""
    digests: dict[Path, str] = {}
    with run.progress.task("Converting", Path(plan.source.name).name, plan.encoding) as advance:
        for frames in sink.begin(plan):
            run.cluster.check_running()
            advance(frames)
        calls = (_encode_call(plan, span) for span in plan.spans(window.crew, len(sink.chunks)))
        for chunks, hashed in (
            every_host.written(window, sink, calls) if sink.is_shared else window.in_order(calls)
        ):
            digests |= hashed
            while chunks:  # so that each is freed once it is written
                advance(chunks[0].frames)
                (sink.record if sink.is_shared else sink.append)(chunks.pop(0))
                if behind:
                    behind.follow()
        body = sink.finish(every_host.digests(window, sink) if sink.is_shared else None)
    skipped = [file for file in plan.hashed if file.path not in digests]  # an earlier run did their spans
    hashes = window.in_order(Call("hash-source", file.path.name, _hash_source, (file,)) for file in skipped)
    return body, digests | {file.path: digest for file, digest in zip(skipped, hashes, strict=True)}


def _verified(
    run: Run,
    report: ConversionReport,
    sealed: Path,
    source: Source,
    options: Options,
    behind: ReadBehind | None,
    *,
    resumed_in_doubt: bool,
) -> ConversionReport:
    """A source that was touched is compared as it is now, even unasked: its bytes may have changed."""
    touched = source.was_touched()
    if behind:
        behind.finish()
    try:
        verdict = verify_file(
            run,
            sealed,
            source.reopened() if touched else source,
            via_hdf5=options.via_hdf5,
            name=report.output,
            found_earlier=partial(behind.findings_for, run) if behind and not touched else None,
        )
    except MismatchError:
        if resumed_in_doubt:
            raise _StaleWorkError from None
        if source.was_touched():
            raise changed(source.name) from None
        raise
    except DamagedFileError as error:
        if error.file != str(report.output):
            raise
        raise DamagedFileError(
            f"The new {error.file} is damaged: {error.cause}. It was not kept. Keep the source, check the "
            "disk, then run again."
        ) from None
    completeness: Json = {name: getattr(verdict, name) for name in ("complete", "left_out", "must_keep")}
    return replace(report, verified=verdict.verified, counts_compared=verdict.counts_compared, **completeness)


def _encode_call(plan: Plan, span: Span) -> Call:
    frames, dense = joined(span.chunks), plan.encoding.pixels * max(plan.encoding.dtype.itemsize, 2)
    block = plan.encoding.codec.block_frames(len(span.chunks[0]))
    scratch_bytes = 2 * block * dense + span.reader.stored_bytes(block)  # on a core
    return Call("encode", label(frames), encode_span, (span,), len(frames) * plan.frame_bytes, scratch_bytes)


# The tasks. Each may run twice.


def encode_span(backend: Backend, span: Span) -> EncodedSpan:
    reader, encoding, longest = span.reader, span.encoding, len(span.chunks[0])
    block = encoding.codec.block_frames(encoding.chunk_frames)
    length = reader.batch_frames(backend.batch_frames(encoding.lanes, block, reader.block_frames), block)
    jobs: list[Callable[[], Any]] = [partial(_hash_source, backend, file) for file in span.hashed]
    jobs += [partial(_encode_chunk, backend, span, frames, length) for frames in span.chunks]
    results = run_jobs(backend, jobs, reader.stored_bytes(min(length, longest)))
    reader.check_unchanged()
    digests = {file.path: digest for file, digest in zip(span.hashed, results, strict=False)}
    return EncodedSpan(results[len(span.hashed) :], digests)


def _encode_chunk(backend: Backend, span: Span, frames: range, length: int) -> EncodedChunk:
    reader, encoding, allocate = span.reader, span.encoding, backend.host_buffer
    if stored := reader.stored_chunk(frames, encoding, allocate):
        return stored
    parts = list(map(partial(backend.encode, encoding), reader.read_in_batches(frames, length, allocate)))
    chunk = encoding.codec.join(parts, allocate)
    return chunk._replace(checksum=checksum(chunk.data))


def _hash_source(backend: Backend, file: SourceFile) -> str:
    with stage("hash source"):
        return file.sha256()


# The report


def conversion_report(
    source: Source, encoding: Encoding, origin: Origin, scientific: Json, path: Path | None
) -> ConversionReport:
    """As far as it is known without the body."""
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


def _larger_warning(report: ConversionReport, *, declined: bool) -> str:
    sizes = f"{size_text(report.output_bytes)} against {size_text(report.source_bytes)}"
    outcome = "It was not kept." if declined else "--skip-larger declines such a result."
    advice = " --codec compact makes smaller files." if report.codec == STANDARD.label else ""
    return f"{report.output or 'The result'} is larger than its source: {sizes}. {outcome}{advice}"

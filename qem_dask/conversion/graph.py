"""A conversion, from top to bottom. It is one Dask graph, whatever the source and wherever it runs.

    encode[0]   encode[1]  ...  encode[W]        read, unpack and encode a span, on any worker
        |           |               |            encode[i] waits for sink[i - W], which bounds memory
     sink[0] --> sink[1] -> ... -> sink[W] --> seal --> verify[j] --> publish

The tasks of the sink, `seal` and `publish` run on one worker, the graph's home. They share a `Sink` there,
which one more task makes before them.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from qem_dask.analysis.derived import DerivedSource
from qem_dask.backends import name_for_checks
from qem_dask.backends.backend import Backend
from qem_dask.backends.bands import LARGE_DETECTOR, allocator_for_blocks, encode_in_bands, is_banded
from qem_dask.codecs.base import EncodedChunk, Encoding, checksum
from qem_dask.codecs.kernels import DoesNotFitError
from qem_dask.conversion.draft import BodyWriter, Draft
from qem_dask.conversion.plan import (
    Options,
    Plan,
    Span,
    checked_output,
    choose_codec,
    conversion_report,
    is_copy,
    larger_warning,
    plan_warnings,
)
from qem_dask.conversion.replacing import make_way, place_beside
from qem_dask.errors import DamagedFileError, MismatchError, OutputError, SourceError, WorkerError
from qem_dask.execution.graph import Graph, Handle, Key, Marker, Outcome, Place, Step, close_here
from qem_dask.execution.run import Run
from qem_dask.execution.workers import Workers, run_jobs, spread_jobs
from qem_dask.format.envelope import Origin, compose_document, pack_envelope
from qem_dask.reports.converting import ConversionReport
from qem_dask.reports.verifying import VerificationReport
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.parts import part_at
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import Source
from qem_dask.storage.files import SourceFile, changed
from qem_dask.storage.output import Output, remove, verdict_path
from qem_dask.storage.readback import can_read_storage
from qem_dask.util.memory import Allocator
from qem_dask.util.profile import summarise
from qem_dask.util.progress import Interval, record, recording, stage
from qem_dask.util.text import listed
from qem_dask.util.threads import Background
from qem_dask.verification.comparison import CheckedSpan, Checks, Verification, joined_results, verify_file

_SINK_WAS_LOST = "The worker that was writing was lost. Run the same command again."


class StaleWorkError(MismatchError):
    """The chunks that an earlier run wrote differ from what the source holds now."""


class LostWorkError(WorkerError):
    """Dask counts as done what only a sink that is lost had done, since another worker holds that result."""


def convert_source(
    run: Run, source: Source, path: Path | None, options: Options, original: Source | None = None
) -> ConversionReport:
    """Write a source as a .qem. `path` may be None for a dry run.

    A source that was loaded into memory is verified against the `original` that it was loaded from.
    """
    try:
        return _convert(run, source, path, options, original)
    except StaleWorkError:
        run.warn(f"The source or the options changed since {path} was begun. Starting afresh.")
    return _convert(run, source.reopened(), path, options, None)


def save_source(
    run: Run, source: Source, path: Path, options: Options, original: Source | None = None
) -> ConversionReport:
    """Convert a source that the user has opened, and warn of anything that the copy lacks."""
    run.warnings += source.warnings
    report = convert_source(run, source, path, options, original)
    if isinstance(source, DerivedSource) and (warning := source.width_warning(path, report.stored_dtype)):
        run.warn(warning)
    # The copy of a part can take that part's place, so it does not lack the other parts.
    is_part = isinstance(source, EncodedSource) and part_at(path)
    if left_out := report.left_out[1 if is_part else 0 :]:
        run.warn(f"{path} is not complete: it lacks {listed(left_out)}. Keep {listed(report.must_keep)}.")
    return report


def _convert(
    run: Run, source: Source, path: Path | None, options: Options, original: Source | None
) -> ConversionReport:
    """Plan, gather the workers and compute. If the counts do not fit an encoding, try the next, wider one."""
    started = time.perf_counter()
    output = checked_output(source, path, options) if path and not options.dry else None
    if output and isinstance(source, RawSource) and output.path.suffix.lower() != ".qem":
        run.warn(
            f"{output.path} does not end in .qem, so catalog and validate will not find it in its "
            "folder. If you meant a folder, end --out with a /."
        )
    with recording() as timeline:
        with stage("plan"):
            encodings = source.encodings(options.codec)
            for warning in plan_warnings(source, options):
                run.warn(warning)
        # Copying chunks is not worth starting a GPU for, unless they are to be compared too.
        is_encoded = isinstance(source, EncodedSource)
        first = (
            choose_codec(source, encodings, options, original).encodings[0] if is_encoded else encodings[0]
        )
        backend = "cpu" if is_copy(source, first) and not options.verify else run.backend
        run = replace(run, backend=backend, scratch=output.path.parent if output else None)
        sources = [source, original] if original and options.verify else [source]
        # Starting a GPU and probing a cluster are mostly waiting, so the plan is made meanwhile. But it
        # samples the frames, and scattered ones are quick to read only once the workers have gathered them.
        planner = Background("plan")
        planned = partial(_plan, run, source, encodings, options, original)
        if not source.reader.is_scattered:
            planned = partial(planner.start(planned).result)
        with (
            closing(planner),
            run.workers(sources, output.path if output else None, or_here=is_encoded) as workers,
        ):
            plan = planned()
            while True:
                with suppress(DoesNotFitError):  # the next is wider
                    report = _compute(run, workers, plan, output)
                    break
                plan = _plan(run, source, plan.wider_encodings, options, original)
            members = workers.members
    if options.profile:
        threads, on_gpu = sum(each.threads for each in members), any(each.gpus for each in members)
        report = replace(report, profile=summarise(timeline, threads, on_gpu=on_gpu))
    report = replace(report, output=report.output or path)
    return replace(report, seconds=time.perf_counter() - started, warnings=tuple(run.warnings))


def _plan(
    run: Run, source: Source, encodings: Sequence[Encoding], options: Options, original: Source | None
) -> Plan:
    with stage("plan"):
        return Plan(source, encodings, options, original, stays_here=not run.cluster)


def _compute(run: Run, workers: Workers, plan: Plan, output: Output | None) -> ConversionReport:
    """Build and compute the graph, showing its progress and explaining its errors."""
    checker = name_for_checks(workers.backend) if run.cluster else run.checker(workers.backend)
    graph = build_graph(plan, output, workers, workers.backend, checker)
    try:
        with closing(_Progress(run, plan)) as progress:
            workers.compute(graph, progress.take)
    except MismatchError as error:
        if progress.receipt.is_doubtful:
            raise StaleWorkError(*error.args) from None
        if plan.original.was_touched():
            raise changed(plan.original.name) from None
        raise
    except DamagedFileError as error:
        if not output or error.file != str(output.path) or output.path == plan.source.path:
            raise
        raise DamagedFileError(
            f"The new {error.file} is damaged: {error.cause}. It was not kept. Keep the source, check the "
            "disk, then run again."
        ) from None
    return progress.report


class _Progress:
    """Shows a bar for converting and then one for verifying, as the outcomes of the graph's tasks arrive."""

    report: ConversionReport

    def __init__(self, run: Run, plan: Plan) -> None:
        self._bar = partial(run.progress.task, name=Path(plan.source.name).name, scan=plan.encoding)
        self._pixels = plan.encoding.pixels
        self._bars = ExitStack()
        self._is_verifying = False
        self._advance = self._bars.enter_context(self._bar("Converting"))
        self.receipt = Receipt(0, is_doubtful=False)

    def take(self, key: Key, outcome: Outcome) -> None:
        record(outcome.intervals)
        if key[0] == "publish":
            self.report = outcome.value
        elif key[0] == "verify":
            if not self._is_verifying:
                self._bars.close()
                self._advance = self._bars.enter_context(self._bar("Verifying"))
                self._is_verifying = True
            self._advance(outcome.value.compared // self._pixels)
        elif outcome.value.frames > self.receipt.frames and not self._is_verifying:
            self._advance(outcome.value.frames - self.receipt.frames)
            self.receipt = outcome.value

    def close(self) -> None:
        self._bars.close()


def build_graph(
    plan: Plan,
    output: Output | None,
    workers: Workers,
    backend: str,
    checker: str,
    before_opening: Callable[[], None] | None = None,
) -> Graph:
    """Build the graph, cut to suit these workers. `backend` encodes, and `checker` compares.

    `before_opening` is called on the worker that is about to open the sink.
    """
    graph, token = Graph(), uuid.uuid4().hex
    graph.clean_up = partial(close_here, token)
    is_free = output is not None and not output.path.exists()
    opening = (token, plan, output, checker, before_opening, is_free, Marker.HOME_HAS_MOVED)
    sink = graph.add("sink", Step(_open_sink, opening, place=Place.HOME))

    def at_sink(name: str, method: str, needs: list[Key], *arguments: object, is_wanted: bool = True) -> Key:
        call = partial(_call_sink, method, arguments)
        return graph.add(name, Step(call, (), [sink, *needs], Place.HOME, is_wanted=is_wanted))

    spans, receipts = plan.spans(workers.members), list[Key]()
    is_wide = plan.encoding.pixels > LARGE_DETECTOR and is_banded(plan.encoding)
    window = workers.window(max(map(plan.result_bytes, spans)), is_wide)
    for index, span in enumerate(spans):
        gate = [receipts[index - window]] if index >= window else []
        step = Step(encode_span, (span,), gate, backend=backend, scratch_bytes=plan.scratch_bytes(span))
        step = step._replace(is_wide=is_wide)
        receipts.append(at_sink("sink", "append", [graph.add("encode", step), *receipts[-1:]]))

    checks = None
    if plan.options.verify:
        on_cpu = checker == "cpu"
        checkers = [each._replace(gpus=0 if on_cpu else each.checking_gpus) for each in workers.members]
        chunk_bytes = plan.frame_bytes * len(plan.chunks[0])
        checks = Checks.for_conversion(plan.source, plan.encoding, chunk_bytes, checkers)
    # `seal` needs every receipt, so that Dask forgets none, and never repeats the chain for a worker's loss.
    sealed = at_sink("seal", "seal", receipts, checks, is_wanted=False)
    verified = checks.add_to(graph, "verify", sealed, checker) if checks else []
    at_sink("publish", "publish", [sealed, *verified])
    return graph


# The tasks that run on any worker


class EncodedSpan(NamedTuple):
    """The result of an `encode` task."""

    chunks: list[EncodedChunk]
    digests: dict[Path, str]  # of source files


class Receipt(NamedTuple):
    """The result of a `sink` task."""

    frames: int  # how many the sink has: more than it was given, if it resumes an earlier run
    is_doubtful: bool  # the sink resumes a run, although the source was touched in between


def encode_span(backend: Backend, span: Span, *gate: Outcome) -> EncodedSpan:
    """Read and encode a span's chunks.

    `gate` holds the receipt of an earlier `sink` task. Chunks that the sink had by then, from an interrupted
    run, are skipped.
    """
    reader, encoding = span.reader.decoded_by(backend), span.encoding
    span = span._replace(reader=reader)
    done = gate[0].value.frames if gate else 0
    block = encoding.codec.block_frames(encoding.chunk_frames)
    length = reader.batch_frames(backend.batch_frames(encoding.lanes, block, reader.block_frames), block)
    jobs: list[Callable[[], Any]] = [partial(_hash_source, file) for file in span.hashed]
    jobs += [
        partial(_encode_chunk, backend, span, each, length) for each in span.chunks if each.start >= done
    ]
    size = reader.stored_bytes(min(length, len(span.chunks[0])))
    results = run_jobs(backend, jobs, size, small=len(span.hashed))
    reader.check_unchanged()
    digests = {file.path: digest for file, digest in zip(span.hashed, results, strict=False)}
    return EncodedSpan(results[len(span.hashed) :], digests)


def _encode_chunk(backend: Backend, span: Span, frames: range, length: int) -> EncodedChunk:
    reader, encoding = span.reader, span.encoding
    allocate: Allocator = backend.host_buffer
    if stored := reader.stored_chunk(frames, encoding, allocate):
        return stored
    encode = partial(backend.encode, encoding)
    if encoding.pixels > LARGE_DETECTOR:
        encode = partial(encode_in_bands, backend, spread_jobs, encoding)
        allocate = allocator_for_blocks(backend)
    parts = list(map(encode, reader.read_in_batches(frames, length, allocate)))
    chunk = encoding.codec.join(parts, allocate)
    return chunk._replace(checksum=checksum(chunk.data)) if span.is_stored else chunk


def _hash_source(file: SourceFile) -> str:
    with stage("hash source"):
        return file.sha256()


# The tasks that run at home


def _open_sink(
    token: str,
    plan: Plan,
    output: Output | None,
    checker: str,
    before_opening: Callable[[], None] | None,
    was_free: bool,
    has_moved: bool,
) -> Handle:
    """Make the sink on this worker, or find the one that an earlier attempt made."""
    if before_opening:
        before_opening()
    if output and was_free and has_moved:  # a file that is there now is the lost home's
        output = replace(output, overwrite=True)
    handle = Handle.to(token, partial(Sink, plan, output, checker, takes_over=has_moved))
    handle.call("begin")
    return handle


def _call_sink(method: str, arguments: tuple[object, ...], sink: Outcome, *needed: Outcome) -> Any:
    return sink.value.call(method, *arguments, *needed)


class Sink:
    """Takes the encoded chunks in order, then seals and publishes. Without an `output` it only hashes.

    Dask may repeat a task, so a method that is called again changes nothing.
    """

    def __init__(self, plan: Plan, output: Output | None, checker: str, *, takes_over: bool) -> None:
        self._plan, self._output = plan, output
        self._run = Run(checker, is_quiet=True)  # for comparisons that no task of the graph makes
        self._lock = threading.RLock()
        self._is_closed = False
        self._result: Outcome | None = None  # of `publish`
        self._note: str | None = None
        self._timeline: list[Interval] = []
        self._backends: set[str] = set()
        self._digests: dict[Path, str] = {}
        self._report: ConversionReport | None = None  # once it is sealed
        self._verification: Verification | None = None
        self._will_verify = False
        self._draft = None
        if output:
            output.check_as_qem([])  # it may be long since the graph was built
            self._draft = Draft(plan, output, self._run.warn, takes_over=takes_over)
        self._body = self._draft.body if self._draft else BodyWriter(plan.encoding.codec)
        self._has_begun = False

    @property
    def is_given_up(self) -> bool:
        """Whether the sink was closed before it had published."""
        return self._is_closed and self._result is None

    def begin(self) -> None:
        """Describe the source, and make the file with whatever an earlier run has written."""
        with self._working():
            self._plan.describe()
            if self._draft and not self._has_begun:
                self._draft.begin(self._run.check_running)
            self._has_begun = True

    def append(self, encoded: Outcome, *previous: Outcome) -> Outcome:
        """Queue the chunks of a span to be hashed and written."""
        self._check_has(previous)
        with self._working():
            for chunk in encoded.value.chunks:
                if chunk.first >= self._body.frames:
                    self._body.append(chunk)
            self._digests |= encoded.value.digests
            self._backends.add(encoded.backend)
            self._timeline += encoded.intervals
            for warning in encoded.warnings:
                self._run.warn(warning)
            return self._outcome(Receipt(self._body.frames, bool(self._draft and self._draft.is_doubtful)))

    def seal(self, checks: Checks | None, *receipts: Outcome) -> list[CheckedSpan]:
        """Write the header and sync the file. Returns the spans that the `verify` tasks are to compare."""
        self._check_has(receipts)
        with self._working():
            self._report = self._report or self._sealed()
            is_to_publish = self._report.status == "converted" and self._result is None
            if not (checks and self._draft and self._output and is_to_publish):
                return []
            via_hdf5 = self._plan.options.via_hdf5
            self._verification = Verification(
                self._draft.path, self._plan.original, self._output.path, via_hdf5=via_hdf5
            )
            return checks.spans(self._verification.comparison)

    def publish(self, sealed: Outcome, *verified: Outcome) -> Outcome:
        """Give the file a name, unless it has failed its verification, and close. Returns the report."""
        if not self._report:
            raise LostWorkError(_SINK_WAS_LOST)
        with self._working():
            if self._result:
                return self._result
            report = self._report
            if report.status == "converted":
                if verdict := self._verdict(verified):
                    fields = ("verified", "counts_compared", "complete", "left_out", "must_keep")
                    report = replace(report, **{name: getattr(verdict, name) for name in fields})
                report = self._published(report)
            outcome = self._outcome(replace(report, warnings=tuple(self._run.warnings)))
            self._result = outcome._replace(intervals=self._timeline)
            self.close(None)
            return self._result

    def close(self, cause: type[BaseException] | None) -> str | None:
        """Unlock and close the output.

        If the error `cause` leaves work that can be resumed, return a note that says how.
        """
        self._run.stopping.set()
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._body.close()
                self._note = self._draft.close(cause) if self._draft else None
            return self._note

    def _check_has(self, receipts: Sequence[Outcome]) -> None:
        """Refuse to go on from a receipt for frames that this sink lacks. It stays open for earlier spans."""
        if any(each.value.frames > self._body.frames for each in receipts):
            raise LostWorkError(_SINK_WAS_LOST)

    def _sealed(self) -> ConversionReport:
        """Finish the body, write the header and sync. Returns the report as far as it is known."""
        plan, source, draft = self._plan, self._plan.source, self._draft
        # The last chunks are still being hashed and written, so there is time for what is needed next.
        if plan.options.verify:
            with suppress(SourceError):  # which the verification will meet again
                _ = plan.original.reference
        body = self._body.finish()
        source.check_unchanged()
        if draft and plan.options.verify:
            self._will_verify = can_read_storage(draft.path, plan.body_offset)
        description, encoding = plan.concluded(
            self._body.statistics, self._digests, is_verified=self._will_verify
        )
        path = self._output.path if self._output else None
        report = replace(
            conversion_report(source, encoding, description.origin or Origin(), description.scientific, path),
            output_bytes=plan.body_offset + body.size,
            standard_bytes=plan.standard_bytes,
            backend="+".join(sorted(self._backends)),
            saturated_counts=self._body.statistics.saturated,
            resumed_frames=draft.resumed_frames if draft else 0,
            body_sha256=tuple(body.digests),
            source_sha256={source.relative_name(file.path): self._digests[file.path] for file in plan.hashed},
        )
        is_whole = isinstance(source, RawSource) and not (source.part and source.part.series_id)
        is_larger = is_whole and report.output_bytes > source.size  # a series is judged as a whole
        if is_larger:
            self._run.warn(larger_warning(report, declined=plan.options.skip_larger and draft is not None))
        if draft is None:
            return replace(report, status="dry")
        if is_larger and plan.options.skip_larger:
            return replace(report, status="declined", complete=False, must_keep=tuple(source.listed_paths))
        draft.seal(pack_envelope(compose_document(description, encoding, body), plan.body_offset))
        return report

    def _verdict(self, verified: tuple[Outcome, ...]) -> VerificationReport | None:
        """Judge the results of the `verify` tasks. Returns None if nothing was compared.

        A source that was touched meanwhile is compared again, even without --verify, since its bytes may have
        changed.
        """
        assert self._draft
        assert self._output
        original = self._plan.original if self._verification else self._plan.source
        verdict = None
        if original.was_touched() or (self._draft.is_doubtful and not self._verification):
            via_hdf5, name = self._plan.options.via_hdf5, self._output.path
            verdict = verify_file(
                self._run, self._draft.path, original.reopened(), via_hdf5=via_hdf5, name=name
            )
        elif self._verification:
            verdict = self._verification.verdict(*joined_results(verified), self._run.warn)
        if self._will_verify and not (verdict and verdict.verified):  # as its header claims
            raise OutputError(
                f"{self._output.path} could not be read back from its disk, so it was not kept. Run again."
            )
        return verdict

    def _published(self, report: ConversionReport) -> ConversionReport:
        """Give the sealed file a name, losing no .qem that has that name already."""
        assert self._draft
        assert self._output
        output, aside = self._output, None
        self._draft.check_not_taken_over()
        # Only amend replaces its own source, and it has compared the two.
        is_amended = output.path in (file.path for file in self._plan.source.files)
        if self._plan.options.keep_both:
            output = place_beside(self._run, output, self._draft.path)
        elif output.overwrite and not is_amended:
            aside = make_way(self._run, output, self._draft.path)
        if output.overwrite or not output.path.exists():
            remove(verdict_path(output.path))
        self._draft.publish(output)
        return replace(report, output=output.path, moved_aside=aside)

    def _outcome(self, value: object) -> Outcome:
        return Outcome(value, warnings=tuple(self._run.warnings))

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Run one task at a time, and none after a failure."""
        with self._lock, recording(self._timeline):
            if self.is_given_up:
                raise WorkerError("The conversion was given up. Run the same command again.")
            try:
                yield
            except BaseException as error:
                self.close(type(error))
                raise

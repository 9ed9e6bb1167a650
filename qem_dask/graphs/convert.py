"""Converting one source: plan, encode, write, verify, publish."""

import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from qem_dask.backends.base import DoesNotFitError
from qem_dask.format.codecs import STANDARD
from qem_dask.graphs.body import Written, write_from_every_host, write_through_driver
from qem_dask.graphs.crew import Crew
from qem_dask.graphs.plan import Attempt, Plan, Recipe
from qem_dask.graphs.run import Run
from qem_dask.graphs.verify import verify_file
from qem_dask.profiling import summarise
from qem_dask.reports import ConversionReport
from qem_dask.sink.draft import Draft
from qem_dask.sink.output import Output
from qem_dask.sources.scan_shape import GUESSED
from qem_dask.sources.source import Source
from qem_dask.text import size_text


@dataclass(frozen=True)
class Handling:
    """The options that leave the file's bytes alone."""

    verify: bool = False
    via_hdf5: bool = False
    dry: bool = False
    overwrite: bool = False
    skip_larger: bool = False
    every_host_writes: bool = False
    profile: bool = False
    protected: Sequence[Path] = ()  # other inputs, which the output must not replace


def convert_source(
    run: Run, source: Source, path: Path | None, recipe: Recipe, handling: Handling
) -> ConversionReport:
    """`path` may be None for a dry run."""
    started = time.perf_counter()
    output = None if handling.dry or path is None else Output(path, handling.overwrite)
    if output:
        output.check_for_qem([*(file.path for file in source.files), *handling.protected])
    with run.timeline.stage("plan"):
        plan = Plan(source, recipe)
    for warning in plan.warnings:
        run.warn(warning)

    shared = handling.every_host_writes and output is not None
    with (
        Draft(output, plan.identity, run.warn, shared=shared, to_verify=handling.verify)
        if output
        else nullcontext() as draft
    ):
        # The journal has just been made, so a worker that sees it sees this very folder.
        crew = run.crew(
            source.files, [(os.fspath(draft.journal_path), None, None)] if draft and shared else []
        )
        attempt, written = _write_body(run, crew, plan, draft, shared=shared)
        source.check_unchanged()
        backends = crew.backends_used or {member.backend for member in crew.members}
        report = conversion_report(source, attempt, written, path, "+".join(sorted(backends)))
        envelope = attempt.envelope(written.body)
        if report.output_bytes > source.size:
            run.warn(_larger_warning(report, attempt, declined=handling.skip_larger and draft is not None))
        if draft is None:
            report = replace(report, status="dry")
        elif handling.skip_larger and report.output_bytes > source.size:
            everything = tuple(file.path for file in source.files)
            report = replace(report, status="declined", complete=False, must_keep=everything)
        else:
            with run.timeline.stage("sync"):
                draft.seal(envelope)
            if handling.verify:
                verdict = verify_file(run, draft.file.path, source, via_hdf5=handling.via_hdf5, name=path)
                report = replace(report, verified=True, counts_compared=verdict.counts_compared)
            draft.publish()
    if handling.profile:
        threads = sum(member.threads for member in crew.members)
        report = replace(
            report,
            profile=summarise(run.timeline, threads, on_gpu=crew.has_gpus, writers=threads if shared else 1),
        )
    return replace(report, seconds=time.perf_counter() - started, warnings=tuple(run.warnings))


def _write_body(
    run: Run, crew: Crew, plan: Plan, draft: Draft | None, *, shared: bool
) -> tuple[Attempt, Written]:
    source = plan.source
    for encoding in draft.remaining(plan.encodings) if draft else plan.encodings:
        attempt = plan.attempt(encoding)
        if draft:
            # The estimate is rough, so only what surely cannot fit is refused.
            likely = min(attempt.frame_bytes * encoding.frames, source.size)
            draft.output.check_space(attempt.body_offset + likely // 2 - draft.bytes_kept())
        with run.progress.task("Converting", Path(source.name).name, encoding) as advance:
            try:
                if draft and shared:
                    written = write_from_every_host(run, crew, attempt, draft, advance)
                else:
                    written = write_through_driver(run, crew, attempt, draft, advance)
            except DoesNotFitError:
                continue
        return plan.concluded(attempt, written.survey, written.digests), written
    raise AssertionError("the last encoding holds any count")


def conversion_report(
    source: Source, attempt: Attempt, written: Written, path: Path | None, backend: str
) -> ConversionReport:
    origin, encoding = attempt.description.origin, attempt.encoding
    assert origin
    return ConversionReport(
        source=source.path,
        output=path,
        status="converted",
        shape=source.shape,
        dtype=source.dtype.name,
        stored_dtype=encoding.stored_dtype.name,
        codec=encoding.codec.label,
        source_bytes=source.size,
        output_bytes=attempt.body_offset + written.body.size,
        backend=backend,
        complete=origin.complete,
        left_out=origin.left_out,
        must_keep=source.paths_of(origin.must_keep),
        scan_shape_guessed=source.scan_shape_from == GUESSED,
        saturated_counts=written.survey.saturated,
        resumed_frames=written.resumed_frames,
        body_sha256=tuple(written.body.digests),
        source_sha256={
            source.relative_name(f.path): written.digests[f.path]
            for f in source.files
            if f.path in written.digests
        },
    )


def _larger_warning(report: ConversionReport, attempt: Attempt, *, declined: bool) -> str:
    sizes = f"{size_text(report.output_bytes)} against {size_text(report.source_bytes)}"
    outcome = "It was not kept." if declined else "--skip-larger declines such a result."
    advice = " --codec compact makes smaller files." if attempt.encoding.codec is STANDARD else ""
    return f"{report.output or 'The result'} is larger than its source: {sizes}. {outcome}{advice}"

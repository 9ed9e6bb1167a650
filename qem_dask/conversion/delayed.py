"""A conversion or a verification as a `dask.delayed` value, for a user to look at, compose and compute.

They are the graphs that `convert` and `verify` compute. No loop of ours is around them, so their last task
does what that loop would: it raises the error that has reached it, or starts again with a better plan.
"""

import platform
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dask.callbacks import Callback
from dask.delayed import Delayed

from qem_dask.backends import name_for_checks
from qem_dask.codecs.kernels import DoesNotFitError
from qem_dask.conversion.existing import remember
from qem_dask.conversion.graph import LostWorkError, build_graph, convert_source
from qem_dask.conversion.plan import Options, Plan, checked_output, plan_warnings
from qem_dask.errors import MismatchError, OtherFilesError, OutputError, SourceError, UsageError
from qem_dask.execution.graph import Attempt, Graph, Handle, Outcome, Place, Step, worker_address
from qem_dask.execution.run import Run, start_run
from qem_dask.execution.workers import LocalWorkers, Workers
from qem_dask.reports.converting import ConversionReport
from qem_dask.reports.verifying import VerificationReport
from qem_dask.sources.source import Source
from qem_dask.storage.files import SourceFile, as_location
from qem_dask.storage.urls import Url
from qem_dask.util.text import warn_user
from qem_dask.verification.comparison import CheckedSpan, Checks, Verification, joined_results, verify_file

# For a file that does not exist yet: 64 tasks, each of which takes a share of its chunks.
_CHECKS_OF_AN_UNKNOWN_FILE = Checks(tasks=64, scratch_bytes=0)


def _close_sinks(tasks: object, state: Mapping[str, Any], has_failed: bool) -> None:
    """Close the sinks of a graph that one of Dask's local schedulers has given up, as after Ctrl-C.

    Otherwise their outputs would stay locked for as long as a notebook keeps the traceback.
    """
    for outcome in list(state.get("cache", {}).values()) if has_failed else ():
        if isinstance(outcome, Outcome) and isinstance(outcome.value, Handle):
            with suppress(UsageError):  # the sink is in another process of a pool
                outcome.value.call("close", KeyboardInterrupt)


_CLOSE_AFTER_FAILURE = Callback(finish=_close_sinks)


def conversion_graph(source: Source, path: Path, options: Options, backend: str) -> Delayed:
    """Build the graph that converts a source, cut for the workers that are expected to compute it."""
    output, warnings = checked_output(source, path, options), plan_warnings(source, options)
    for warning in warnings:
        warn_user(warning)
    plan = Plan(source, source.encodings(options.codec), options)
    _CLOSE_AFTER_FAILURE.register()
    with _expected_workers(backend, [source], path) as workers:
        writers = {worker.address for worker in workers.members if worker.sees_output}
        check = partial(_check_same_folder, output.path, writers, _folder_identity(output.path.parent))
        graph = build_graph(plan, output, workers, backend, name_for_checks(backend), check)
        conclude = partial(_conclude_conversion, source, path, options, backend, warnings)
        return _attempt(graph, workers, source.files).delayed(workers.placement(graph), conclude)


def _check_same_folder(path: Path, writers: set[str], folder: object) -> None:
    """Let a sink open here only if this is one of the probed `writers`, or sees the very same `folder`."""
    address = worker_address()
    if address and address not in writers and _folder_identity(path.parent) != folder:
        raise OtherFilesError(
            f"Worker {address} may see another folder at {path.parent} than this graph was built for. "
            "Build it again while that cluster's client is the default, or call convert."
        )


def _folder_identity(folder: Path) -> object:
    with suppress(OSError):
        status = folder.stat()
        return platform.node(), status.st_dev, status.st_ino
    return None


def _conclude_conversion(
    source: Source,
    path: Path,
    options: Options,
    backend: str,
    warnings: list[str],
    publish: Callable[[], Outcome],
    needed: Sequence[Outcome],
) -> ConversionReport:
    """Run `publish` as the last task. Returns its report, or converts again if that can help, or raises."""
    sink, outcome = needed[0].value, publish()
    if outcome.error is None:
        report: ConversionReport = outcome.value
        for warning in report.warnings:
            warn_user(warning)
        began = min((interval.start for interval in outcome.intervals), default=time.time())
        return replace(report, seconds=time.time() - began, warnings=(*warnings, *report.warnings))
    if note := sink and sink.call("close", type(outcome.error)):
        outcome.error.add_note(note)
    is_mendable = isinstance(outcome.error, DoesNotFitError | LostWorkError | MismatchError)
    if is_mendable or _has_changed(source, outcome.error):
        return convert_source(Run(backend, is_quiet=True), source.reopened(), path, options)
    raise outcome.error


def _has_changed(source: Source, error: Exception) -> bool:
    """Tell whether an error may come of a source that was changed, or repaired, after the graph was built."""
    with suppress(SourceError):
        return isinstance(error, SourceError) and source.was_touched()
    return False


def verification_graph(
    qem: Path | Url | Delayed,
    open_source: Callable[[Path | Url], Source],
    source_files: Sequence[SourceFile],
    backend: str,
    *,
    via_hdf5: bool,
) -> Delayed:
    """Build the graph that compares a .qem with its source.

    `open_source` opens the source as the header of a given .qem says. `source_files` are the files that are
    named like the source.
    """
    graph, checker = Graph(), name_for_checks(backend)
    open_both = partial(_open_both, open_source, via_hdf5)
    known = None if isinstance(qem, Delayed) else open_both(Outcome(qem)).comparison
    sources = [known.copy, known.original] if known and known.original else []
    with _expected_workers(checker, sources, None) as workers:
        checks = Checks.for_comparison(known, workers.members) if known else _CHECKS_OF_AN_UNKNOWN_FILE
        opened = graph.add("open", Step(open_both, (Outcome(qem),) if known else (), place=Place.HOME))
        spans = graph.add("plan", Step(_spans, (checks,), [opened], Place.HOME))
        verified = checks.add_to(graph, "verify", spans, checker)
        graph.add("verdict", Step(_verdict, (checker,), [opened, *verified], Place.HOME))
        files = [file for source in sources for file in source.files] or source_files
        attempt = _attempt(graph, workers, files, are_probed=bool(known))
        return attempt.delayed(workers.placement(graph), _raising, qem if isinstance(qem, Delayed) else None)


def _open_both(open_source: Callable[[Path | Url], Source], via_hdf5: bool, qem: Outcome) -> Verification:
    path = as_location(getattr(qem.value, "output", qem.value))
    return Verification(path, open_source(path), None, via_hdf5=via_hdf5)


def _spans(checks: Checks, opened: Outcome) -> list[CheckedSpan]:
    return checks.spans(opened.value.comparison)


def _verdict(checker: str, opened: Outcome, *verified: Outcome) -> VerificationReport:
    verification: Verification = opened.value
    run, source = Run(checker), verification.source
    report = verification.verdict(*joined_results(verified), run.warn)
    if source.was_touched():
        report = verify_file(
            run, verification.path, source.reopened(), via_hdf5=verification.comparison.all_twice
        )
    remember(run, report, verification.header, source)
    return report


def _raising(last_task: Callable[[], Outcome], needed: Sequence[Outcome]) -> Any:
    if error := (outcome := last_task()).error:
        raise error
    return outcome.value


@contextmanager
def _expected_workers(backend: str, sources: Sequence[Source], output: Path | None) -> Iterator[Workers]:
    """Gather the workers of the notebook's client, or else cut the graph for this host's cores."""
    is_local = any(source.reader.is_local for source in sources)
    with start_run(backend=backend, progress=False, local=is_local) as run:
        here = LocalWorkers("cpu", threading.Event(), run.warn)
        quiet = replace(run, warnings=[], is_quiet=True)
        with quiet.workers(sources, output) if run.cluster else here as workers:
            if run.cluster and not workers.home:
                raise OutputError(
                    f"No worker of the cluster can write {output}. Choose a folder that the workers see, or "
                    "call convert, which then does the work on this host."
                )
            for warning in quiet.warnings:
                run.warn(warning)
            yield workers


def _attempt(
    graph: Graph, workers: Workers, files: Sequence[SourceFile], *, are_probed: bool = True
) -> Attempt:
    probed = {worker.address for worker in workers.members if are_probed}
    return Attempt(graph, workers.home, guard=partial(_check_same_files, probed, files))


def _check_same_files(probed: set[str], files: Sequence[SourceFile]) -> None:
    """Refuse to work on a worker that was not probed, unless it sees the very files that the graph is of."""
    if (address := worker_address()) and address not in probed:
        for file in files:
            if SourceFile.at(file.path) != file:
                raise OtherFilesError(
                    f"Worker {address} may see other bytes in {file.path} than this graph was built from. "
                    "Build it again while that cluster's client is the default, or call convert or verify."
                )

"""A conversion or a verification as one static Dask graph, for looking at and composing with.

It has no window. Workers write what they can, and the last task hands their file to the sink, which takes it
as it takes an interrupted run's: under the lock, reading every chunk back, and encoding what is missing.
"""

import os
import platform
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dask.delayed import Delayed, delayed

from qem_dask.backends import name_for_checks
from qem_dask.backends.frames import Findings
from qem_dask.cluster import worker
from qem_dask.cluster.run import start_run
from qem_dask.cluster.window import Call
from qem_dask.cluster.worker import Outcome
from qem_dask.codecs.base import Chunk
from qem_dask.errors import QemError
from qem_dask.pipeline.convert import convert_source, encode_span
from qem_dask.pipeline.every_host import write_chunks
from qem_dask.pipeline.existing import remember
from qem_dask.pipeline.output import Output, new_token, remove
from qem_dask.pipeline.partial import FromStorage, Target
from qem_dask.pipeline.plan import Options, Plan, Span, plan_warnings
from qem_dask.pipeline.resume import Contents, Heading, Journal, encoding_name
from qem_dask.pipeline.verify import Verification, check_calls, verify_file
from qem_dask.reports import ConversionReport, VerificationReport
from qem_dask.sources.options import as_path
from qem_dask.sources.source import Expectation, Source
from qem_dask.support.text import warn_user
from qem_dask.support.threads import Result

# How many tasks compare a file that does not exist yet.
_VERIFY_SHARES = 64


class _Begun(NamedTuple):
    spans: list[Span]
    target: Target
    heading: Heading
    fingerprint: list[Expectation]
    started: float


class _Placed(NamedTuple):
    end: int | None  # of the body so far; None after a task that could not encode
    places: list[Chunk]


def conversion_graph(
    open_source: Callable[[], Source], path: Path, options: Options, backend: str
) -> Delayed:
    """Each computation opens the source again, so that one that failed can be mended and repeated."""
    source, task = open_source(), _Tasks()
    output = Output(path, options.overwrite).made_from(file.path for file in source.files)
    output.check_for_qem(file.path for file in source.files)
    for warning in plan_warnings(source, options):
        warn_user(warning)
    shares = len(list(Plan(source, source.encodings(options.codec)[0], options).spans(None)))
    # Named now, since Dask repeats any task whose worker dies, and all must meet in one file.
    begun = task("begin", partial(_begin, open_source, output, options, new_token()))
    placed, written = None, []
    for index in range(shares):
        encoded = task("encode", partial(_encode, backend, index, shares), begun)
        placed = task("order", _place, begun, placed, encoded)
        written.append(task("write", _write, begun, encoded, placed))
    return task("publish", partial(_publish, open_source, options, backend), begun, *written)


def verification_graph(
    qem: Path | Delayed, open_source: Callable[[Path], Source], backend: str, *, via_hdf5: bool
) -> Delayed:
    prepare, task = partial(_prepare, open_source, via_hdf5), _Tasks()
    checker = name_for_checks(backend)
    shares = _VERIFY_SHARES if isinstance(qem, Delayed) else len(prepare(qem)[1])
    prepared = task("open", prepare, qem)
    parts = [task("verify", partial(_check, checker, index, shares), prepared) for index in range(shares)]
    return task("verdict", _verdict, prepared, *parts)


class _Tasks:
    def __init__(self) -> None:
        self._token, self._counts = uuid.uuid4().hex, Counter[str]()

    def __call__(self, name: str, function: Callable[..., Any], *needs: object) -> Delayed:
        self._counts[name] += 1
        key = (f"qem-{name}-{self._token}", self._counts[name] - 1)
        result: Delayed = delayed(function, name=name, traverse=False)(*needs, dask_key_name=key)
        return result


def _share(items: Sequence[Result], index: int, shares: int) -> Sequence[Result]:
    return items[len(items) * index // shares : len(items) * (index + 1) // shares]


def _begin(open_source: Callable[[], Source], output: Output, options: Options, token: str) -> _Begun:
    started, source = time.time(), open_source()
    output.check_for_qem(file.path for file in source.files)
    plan = Plan(source, source.encodings(options.codec)[0], options)
    journal = Journal(output)  # refused while another run has the lock
    try:
        with output.writing():
            os.close(output.create(output.partial_path(token), os.O_WRONLY))
    finally:
        journal.close(keep=bool(journal.path.stat().st_size))
    target = Target(output, output.partial_path(token), plan.body_offset)
    heading = Heading("", encoding_name(plan.encoding), token, shared=False)
    return _Begun(list(plan.spans(None)), target, heading, source.expectations, started)


def _encode(backend: str, index: int, shares: int, begun: _Begun) -> Outcome:
    """An expected error is left for the sink to meet again, and to clean up after."""
    chunks = []
    for span in _share(begun.spans, index, shares):
        if (outcome := worker.run_task(encode_span, backend, (span,))).error:
            return Outcome()
        chunks += outcome.value.chunks
    return outcome._replace(value=chunks) if chunks else Outcome([])


def _place(begun: _Begun, before: _Placed | None, encoded: Outcome) -> _Placed:
    end, places = before.end if before else 0, []
    if end is None or encoded.value is None:
        return _Placed(None, [])
    for chunk in encoded.value:
        places.append(begun.spans[0].encoding.codec.place(chunk, end))
        end = places[-1].stop
    return _Placed(end, places)


def _write(begun: _Begun, encoded: Outcome, placed: _Placed) -> Outcome:
    if not placed.places:
        return Outcome([])
    try:
        write_chunks(begun.target, encoded.value, placed.places)
    except QemError:
        remove(begun.target.path)
        raise
    return encoded._replace(value=[chunk._replace(data=None) for chunk in encoded.value])


def _publish(
    open_source: Callable[[], Source], options: Options, backend: str, begun: _Begun, *written: Outcome
) -> ConversionReport:
    try:
        source = open_source()
        chunks = (
            [chunk for part in written for chunk in part.value]
            if source.expectations == begun.fingerprint
            else []
        )
        with start_run(backend=backend, progress=False, local=True) as run:
            run.warnings += plan_warnings(source, options)  # given when the graph was made
            report = convert_source(
                run, source, begun.target.output.path, options, Contents(begun.heading, chunks)
            )
    finally:
        remove(begun.target.path)
    backends = "+".join(sorted({part.backend for part in written} - {""})) or report.backend
    return replace(report, backend=backends, seconds=time.time() - begun.started)


def _prepare(
    open_source: Callable[[Path], Source], via_hdf5: bool, qem: Any
) -> tuple[Verification, list[Call]]:
    path = as_path(getattr(qem, "output", qem))
    verification = Verification(path, open_source(path), None, FromStorage([path]), via_hdf5)
    return verification, list(check_calls(verification.comparison, None))


def _check(backend: str, index: int, shares: int, prepared: tuple[Verification, list[Call]]) -> list[Outcome]:
    outcomes = []
    for call in _share(prepared[1], index, shares):
        outcomes.append(worker.run_task(call.function, backend, call.arguments))
        if error := outcomes[-1].error:
            raise error
    return outcomes


def _verdict(prepared: tuple[Verification, list[Call]], *shares: list[Outcome]) -> VerificationReport:
    parts = [outcome for share in shares for outcome in share]
    backends = "+".join(sorted({part.backend for part in parts}))
    report, source = (
        prepared[0].verdict(Findings.of([part.value for part in parts]), backends),
        prepared[0].source,
    )
    with start_run(backend="auto", progress=False, local=True) as run:
        if prepared[0].host == platform.node() and source.was_touched():
            via_hdf5 = prepared[0].comparison.all_twice
            report = verify_file(run, report.output, source.reopened(), via_hdf5=via_hdf5)
        remember(run, report, prepared[0].header, source)
    return report

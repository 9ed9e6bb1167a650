"""The tasks of a conversion or a verification as one static Dask graph.

It has no window and no journal, and every worker writes. It is for looking at and composing with.
"""

import os
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef

from qem_dask import system
from qem_dask.backends.base import DoesNotFitError
from qem_dask.backends.choice import get_backend
from qem_dask.backends.encoder import EncodedChunk
from qem_dask.format.codecs import Chunk
from qem_dask.graphs import read_back, tasks
from qem_dask.graphs.body import Written
from qem_dask.graphs.convert import conversion_report
from qem_dask.graphs.plan import Attempt, Plan
from qem_dask.graphs.tasks import EncodedSpan, Span, Target
from qem_dask.graphs.verify import Verification, check_calls
from qem_dask.reading.comparison import Findings
from qem_dask.reading.fetch import side_by_side
from qem_dask.reports import ConversionReport, VerificationReport
from qem_dask.sink.ledger import Ledger
from qem_dask.sink.output import Output, new_token
from qem_dask.sources.source import Source
from qem_dask.timeline import Timeline


class _Graph:
    def __init__(self) -> None:
        self._tasks: dict[Any, Task] = {}
        self._token = uuid.uuid4().hex

    def add(self, name: str, index: int, function: Callable[..., Any], *needs: Any) -> TaskRef:
        key = (f"qem-{name}-{self._token}", index)
        self._tasks[key] = Task(
            key, function, *(List(*need) if isinstance(need, list) else need for need in needs)
        )
        return TaskRef(key)

    def delayed(self, result: TaskRef) -> Delayed:
        return Delayed(result.key, self._tasks)


def conversion_graph(plan: Plan, output: Output, backend: str) -> Delayed:
    """Tasks take the number of the attempt to use, since uint32 counts may turn out not to fit."""
    graph, attempts = _Graph(), [plan.attempt(encoding) for encoding in plan.encodings]
    spans = [list(attempt.spans(None)) for attempt in attempts]
    count = len(spans[0])
    shares = [
        [each[len(each) * i // count : len(each) * (i + 1) // count] for each in spans] for i in range(count)
    ]
    surveys = [
        graph.add("survey", i, partial(_fits, backend, span))
        for i, span in enumerate(spans[0])
        if len(spans) > 1
    ]
    chosen = graph.add("choose", 0, _choose, surveys)
    # Named now, since Dask repeats any task whose worker dies, and all must meet in one file.
    path = output.partial_path(new_token())
    targets = [Target(output, path, attempt.body_offset) for attempt in attempts]
    target = graph.add("begin", 0, partial(_begin, targets), chosen)

    places, written = None, []
    for i, share in enumerate(shares):
        encoded = graph.add("encode", i, partial(_encode, backend, share), chosen)
        places = graph.add("order", i, _place, places, encoded)
        written.append(graph.add("write", i, _write, target, encoded, places))
    return graph.delayed(
        graph.add("publish", 0, partial(_publish, plan, attempts, backend), chosen, target, written)
    )


def verification_graph(
    verification: Verification, source: Source, backend: str, *, via_hdf5: bool
) -> Delayed:
    graph = _Graph()
    calls = check_calls(verification.body, source, None, via_hdf5=via_hdf5)
    parts = [
        graph.add("verify", i, partial(_run, backend, call.function, *call.arguments))
        for i, (_, call) in enumerate(calls)
    ]
    return graph.delayed(graph.add("verdict", 0, partial(_verdict, verification, backend), parts))


def _run(backend: str, function: Callable[..., Any], *arguments: object) -> Any:
    return function(get_backend(backend, any_gpu=True), Timeline(), *arguments)


def _verdict(verification: Verification, backend: str, parts: list[Findings]) -> VerificationReport:
    return verification.verdict(Findings.of(parts), get_backend(backend).name)


def _fits(backend: str, span: Span) -> bool:
    try:
        _run(backend, tasks.encode_span, span._replace(hashed=()))
    except DoesNotFitError:
        return False
    return True


def _choose(fits: list[bool]) -> int:
    return 0 if all(fits) else 1


def _begin(targets: Sequence[Target], chosen: int) -> tuple[Target, float]:
    target = targets[chosen]
    with target.output.writing():
        os.close(system.open_file(target.path, os.O_WRONLY | os.O_CREAT))
    return target, time.time()


def _encode(backend: str, share: list[list[Span]], chosen: int) -> list[tuple[Span, EncodedSpan]]:
    return [(span, _run(backend, tasks.encode_span, span)) for span in share[chosen]]


def _place(
    before: tuple[int, list[Chunk]] | None, encoded: list[tuple[Span, EncodedSpan]]
) -> tuple[int, list[Chunk]]:
    """Where the body ends after these chunks, and their places."""
    end, places = before[0] if before else 0, []
    for span, (chunks, _) in encoded:
        for chunk in chunks:
            places.append(Chunk(chunk.first, chunk.frames, span.encoding.codec.place(end, chunk.sizes)))
            end = places[-1].stop
    return end, places


def _write(
    begun: tuple[Target, float], encoded: list[tuple[Span, EncodedSpan]], placed: tuple[int, list[Chunk]]
) -> EncodedSpan:
    chunks: list[EncodedChunk] = [chunk for _, part in encoded for chunk in part.chunks]
    tasks.write_chunks(begun[0], chunks, placed[1])
    digests = {path: digest for _, part in encoded for path, digest in part.digests.items()}
    return EncodedSpan([chunk._replace(data=None) for chunk in chunks], digests)


def _publish(
    plan: Plan,
    attempts: list[Attempt],
    backend: str,
    chosen: int,
    begun: tuple[Target, float],
    parts: list[EncodedSpan],
) -> ConversionReport:
    (target, started), ledger = begun, Ledger(attempts[chosen].encoding.codec)
    for part in parts:
        for chunk in part.chunks:
            ledger.add(chunk)
    for source_file in plan.source.files:
        source_file.check_unchanged()
    blocks = read_back.hash_blocks(ledger)
    digests = side_by_side(
        get_backend("cpu"), [partial(_run, "cpu", read_back.checked_digest, target, each) for each in blocks]
    )
    written = Written(
        ledger.body(digests), ledger.survey, {k: v for part in parts for k, v in part.digests.items()}, 0
    )
    attempt = plan.concluded(attempts[chosen], written.survey, written.digests)
    with target.opened() as file:
        file.write(attempt.envelope(written.body), 0)
        file.sync()
        file.drop_cached()
    target.output.publish(target.path)
    report = conversion_report(plan.source, attempt, written, target.output.path, get_backend(backend).name)
    return replace(report, seconds=time.time() - started)

"""Getting a body encoded and written: through the driver, or by every host for itself."""

import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from qem_dask.backends.base import Backend
from qem_dask.backends.encoder import EncodedChunk, Survey
from qem_dask.format.document import Body
from qem_dask.graphs import read_back, tasks
from qem_dask.graphs.crew import Crew
from qem_dask.graphs.driver import Call, run_in_order
from qem_dask.graphs.plan import Attempt
from qem_dask.graphs.run import Run
from qem_dask.graphs.tasks import Span, Target
from qem_dask.sink.draft import Draft
from qem_dask.sink.ledger import Ledger
from qem_dask.sink.pipeline import Sink
from qem_dask.timeline import Timeline

Advance = Callable[[int], None]  # by frames


class Written(NamedTuple):
    body: Body
    survey: Survey
    digests: dict[Path, str]  # of source files
    resumed_frames: int


def write_through_driver(
    run: Run, crew: Crew, attempt: Attempt, draft: Draft | None, advance: Advance
) -> Written:
    """With no draft, everything but the write."""
    digests: dict[Path, str] = {}
    with Sink(Ledger(attempt.encoding.codec), run.timeline) as sink:
        for encoded in draft.begin(attempt.encoding, attempt.body_offset) if draft else ():
            run.cluster.check_running()
            sink.append(encoded, None)
            advance(encoded.frames)
        resumed = sink.ledger.frames
        spans = attempt.spans(crew, len(sink.ledger.chunks), dry=draft is None)
        with closing(
            run_in_order(crew, (_encode_call(attempt, span) for span in spans), run.timeline)
        ) as results:
            for (chunks, hashed), _ in results:
                digests |= hashed
                while chunks:  # so that each is freed once it is written
                    advance(chunks[0].frames)
                    sink.append(chunks.pop(0), draft.store if draft else None)
        return Written(sink.finish(), sink.ledger.survey, _with_skipped(run, crew, attempt, digests), resumed)


def write_from_every_host(run: Run, crew: Crew, attempt: Attempt, draft: Draft, advance: Advance) -> Written:
    """Bytes stay on the worker that encoded them, which writes them once it is told where."""
    ledger, digests = Ledger(attempt.encoding.codec), dict[Path, str]()
    for encoded in draft.begin(attempt.encoding, attempt.body_offset):
        run.cluster.check_running()
        advance(ledger.add(encoded).frames)
    draft.file.sync()  # what this host copied or cut off must be settled before the others write
    resumed, target = ledger.frames, Target(draft.output, draft.file.path, attempt.body_offset)
    spans = [(span, uuid.uuid4().hex) for span in attempt.spans(crew, len(ledger.chunks))]
    encodes = (
        _encode_call(attempt, span)._replace(function=tasks.encode_and_park, arguments=(span, key))
        for span, key in spans
    )
    placed: deque[list[EncodedChunk]] = deque()

    def writes() -> Iterator[Call]:
        for (span, key), ((chunks, hashed), worker) in zip(spans, sized, strict=True):
            digests.update(hashed)
            placed.append(chunks)
            places = [(ledger.add(chunk), chunk.checksum) for chunk in chunks]
            arguments = (span, key, target, places)
            yield Call("write", tasks.label(span.frames), _write_to_storage, arguments, prefer=worker)

    with (
        closing(run_in_order(crew, encodes, run.timeline)) as sized,
        closing(run_in_order(crew, writes(), run.timeline)) as done,
    ):
        for _ in done:
            for chunk in placed.popleft():
                draft.record(chunk)
                advance(chunk.frames)
    hashes = (
        Call("hash", f"bytes from {block.extent.start}", read_back.checked_digest, (target, block))
        for block in read_back.hash_blocks(ledger)
    )
    body = ledger.body([digest for digest, _ in run_in_order(crew, hashes, run.timeline)])
    return Written(body, ledger.survey, _with_skipped(run, crew, attempt, digests), resumed)


def _write_to_storage(
    backend: Backend, timeline: Timeline, span: Span, key: str, target: Target, places: list[Any]
) -> None:
    """This host keeps no copy in its page cache, where a later check would find it intact."""
    tasks.write_parked(backend, timeline, span, key, target, places)
    with target.opened() as file:
        file.drop_cached()


def _encode_call(attempt: Attempt, span: Span) -> Call:
    result_bytes = len(span.frames) * attempt.frame_bytes
    return Call(
        "encode", tasks.label(span.frames), tasks.encode_span, (span,), result_bytes, attempt.task_bytes()
    )


def _with_skipped(run: Run, crew: Crew, attempt: Attempt, digests: dict[Path, str]) -> dict[Path, str]:
    """Hash the source files whose spans an earlier run did."""
    files = [file for _, file in attempt.hashed if file.path not in digests]
    calls = (Call("hash-source", file.path.name, tasks.hash_source_file, (file,)) for file in files)
    found = list(run_in_order(crew, calls, run.timeline))
    return digests | {file.path: digest for file, (digest, _) in zip(files, found, strict=True)}

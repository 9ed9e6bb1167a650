"""Verifying a body while its later chunks are still being written.

A stretch is checked once storage holds it and the page cache does not. The header comes last, so the
checks take the sink's word for it, and count only if the header that is read back says the same.
"""

import queue
import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np

from qem_dask.backends.frames import Findings
from qem_dask.cluster.run import Run
from qem_dask.cluster.window import Call
from qem_dask.codecs.base import Encoding
from qem_dask.format import envelope
from qem_dask.format.document import Body
from qem_dask.format.header import Extension, Header
from qem_dask.pipeline.partial import evict, whole_folios
from qem_dask.pipeline.plan import Options, Plan
from qem_dask.pipeline.sink import Sink
from qem_dask.pipeline.verify import Comparison, check_calls
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.qem import BodyReader
from qem_dask.sources.source import Source
from qem_dask.support.threads import Background


def can_read_behind(run: Run, source: Source, options: Options) -> bool:
    """Another host may not see a growing file truly. `narrow` settles the type only at the end."""
    is_simple = not (options.every_host_writes or options.narrow or source.reader.is_scattered)
    return options.verify and run.cluster.embedded and is_simple


class _UnsealedReader(BodyReader):
    def check_not_replaced(self) -> None:
        """Any header in the file says more than ours, which is no excuse for wrong bytes."""


class ReadBehind:
    def __init__(self, run: Run, plan: Plan, sink: Sink, *, via_hdf5: bool) -> None:
        self._run = replace(run, cluster=replace(run.cluster, stopping=threading.Event()))
        self._plan, self._sink, self._via_hdf5 = plan, sink, via_hdf5
        self._news = queue.SimpleQueue[int | None]()  # chunks handed to the sink; None once it has sealed
        self._checked: Header | None = None
        self._thread = Background("verify")
        self._progress = queue.SimpleQueue[int]()
        self._has_left_cache = False
        self._outcome = self._thread.start(self._follow)
        self._outcome.add_done_callback(lambda _: self._progress.put(0))

    def follow(self) -> None:
        """Call it whenever the sink has been given a chunk."""
        self._news.put(len(self._sink.chunks))

    def finish(self) -> None:
        """Call it once the file is sealed. Then its header too is read from storage."""
        self._has_left_cache = evict(self._path, range(self._plan.body_offset))
        self._news.put(None)

    def findings_for(self, run: Run, header: Header) -> tuple[Findings, str] | None:
        """Also the backends used. None if they do not speak for this header's body."""
        with run.progress.task("Verifying", self._sink.target.output.path.name, header.encoding) as advance:
            while not (self._outcome.done() and self._progress.empty()):
                run.cluster.check_running()
                with suppress(queue.Empty):
                    advance(self._progress.get(timeout=0.1))
        outcome = self._outcome.result()
        is_sound = (
            self._has_left_cache and self._checked and _body_facts(self._checked) == _body_facts(header)
        )
        return outcome if is_sound else None

    def close(self) -> None:
        self._run.cluster.stopping.set()
        self._news.put(None)
        self._thread.stop()

    @property
    def _path(self) -> Path:
        return self._sink.target.path

    def _follow(self) -> tuple[Findings, str]:
        parts = []
        with self._run.window([self._plan.source], is_check=True) as window:
            for findings in window.in_order(self._calls(partial(check_calls, crew=window.crew))):
                parts.append(findings)
                self._progress.put(findings.compared // self._plan.encoding.pixels)
        return Findings.of(parts), window.backend

    def _calls(self, calls_for: "partial[Iterator[Call]]") -> Iterator[Call]:
        """The first chunk waits for the seal, since writing the header may rewrite a part of it."""
        start, segment, done, evicted = self._plan.body_offset, envelope.SEGMENT_BYTES, 1, 0
        while (count := self._latest_count()) is not None:
            body = self._sink.stored(count)
            landed = whole_folios(start + body.size) - start
            # A chunk's task also hashes the segments that begin in it.
            ready = bisect_right(body.chunks, landed - landed % segment, hi=count - 1, key=attrgetter("stop"))
            if ready > done and landed - evicted >= 2 * segment:
                if not evict(self._path, range(start + evicted, start + landed)):
                    return
                frames = range(body.chunks[done].first, body.chunks[ready].first)
                yield from calls_for(self._comparison(self._header_of(body)), frames=frames)
                done, evicted = ready, landed
        self._run.cluster.check_running()
        header = self._header_of(self._sink.stored(len(self._sink.chunks)))
        first, rest = header.chunks[0], header.chunks[done:]
        if all(
            evict(self._path, range(start + low, start + high))
            for low, high in ((0, first.stop), (evicted, header.body_bytes))
        ):
            yield from calls_for(self._comparison(header), frames=first.frame_range)
            if rest:
                yield from calls_for(
                    self._comparison(header), frames=range(rest[0].first, header.encoding.frames)
                )
            self._checked = header

    def _latest_count(self) -> int | None:
        count = self._news.get()
        while count is not None and not self._news.empty():
            count = self._news.get()
        return count

    def _header_of(self, body: Body) -> Header:
        extension, plan = Extension(body.checksums, (), None), self._plan
        return Header(
            {}, plan.encoding, list(body.chunks), list(body.digests), plan.body_offset, body.size, extension
        )

    def _comparison(self, header: Header) -> Comparison:
        encoding, reader = header.encoding, _UnsealedReader(self._path, header, self._sink.target.output.path)
        copy = EncodedSource(
            self._path, reader, encoding.shape, encoding.valid, description=self._plan.description
        )
        return Comparison(copy, self._plan.source, None, self._via_hdf5)


def _body_facts(header: Header) -> list[object]:
    """All that decides which counts a reader finds."""
    checksums = list(header.extension.chunk_checksums) if header.extension else None
    return [header.body_offset, header.chunks, header.digests, checksums, *_encoding_facts(header.encoding)]


def _encoding_facts(encoding: Encoding) -> list[object]:
    arrays = (encoding.valid, encoding.marker_pixels)
    return [
        encoding.codec.name,
        encoding.shape,
        encoding.dtype,
        encoding.stored_dtype,
        *map(np.ndarray.tobytes, arrays),
    ]

"""Writing an opened or loaded scan as a .qem."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qem_dask.errors import UsageError
from qem_dask.format.codecs import COMPACT, FLOAT32_LANES, check_codec_choice, codec_for
from qem_dask.format.document import Description, body_offset_bound
from qem_dask.format.encoding import Encoding
from qem_dask.format.header import Header
from qem_dask.graphs.body import write_through_driver
from qem_dask.graphs.convert import Handling, convert_source
from qem_dask.graphs.plan import Attempt, Recipe
from qem_dask.graphs.run import Run, start_run
from qem_dask.memory import plain_bytes
from qem_dask.reading.file import BodyReader
from qem_dask.reading.opened import Opened
from qem_dask.reading.resident import ResidentStore
from qem_dask.reading.stores import FileStore
from qem_dask.reading.transcoding import StoreReader
from qem_dask.sink.copying import fitting, write_copy
from qem_dask.sink.draft import Draft
from qem_dask.sink.output import Output
from qem_dask.sources.source import Source
from qem_dask.text import listed, warn_user


def save_scan(
    opened: Opened, resident: ResidentStore | None, path: Path, backend: str, *, overwrite: bool
) -> None:
    output = Output(path, overwrite)
    output.check_for_qem(opened.paths)
    if resident:
        description = opened.description(resident.encoding)
        write_copy(output, description, resident.encoding, resident.chunks, resident.chunk_bytes)
        _warn_if_copy_is_incomplete(path, opened, description)
    else:
        with start_run(backend=backend) as run:
            export_qem(run, opened, output, None)


def export_qem(run: Run, opened: Opened, output: Output, codec: str | None) -> None:
    if not isinstance(opened.content, Header):
        recipe, handling = Recipe({}, codec or "standard"), Handling(overwrite=output.overwrite)
        report = convert_source(run, opened.content, output.path, recipe, handling)
        _warn_if_incomplete(output.path, report.left_out, report.must_keep)
        return
    body = BodyReader.of(opened.path, opened.content)
    stored = body.encoding.stored_dtype.name
    if codec is not None:
        check_codec_choice(codec)
        if codec == COMPACT.label and stored not in COMPACT.dtypes:
            raise UsageError(
                f"{opened.path} holds {stored}, and compact takes {', '.join(COMPACT.dtypes)}. "
                "Leave out --codec."
            )
    description = opened.description()
    if codec is None or body.encoding.codec in (codec_for(codec, stored), FLOAT32_LANES):
        write_copy(
            output,
            description,
            body.encoding,
            body.chunks,
            lambda index: body.read_chunk(index, plain_bytes),
        )
    else:
        _transcode(run, opened, body, replace(body.encoding, codec=codec_for(codec, stored)), output)
    _warn_if_copy_is_incomplete(output.path, opened, description)


def _warn_if_copy_is_incomplete(path: Path, opened: Opened, description: Description) -> None:
    if origin := description.origin:
        source = opened.content
        must_keep = source.paths_of(origin.must_keep) if isinstance(source, Source) else origin.must_keep
        _warn_if_incomplete(path, origin.left_out, must_keep)


def _warn_if_incomplete(path: Path, left_out: Sequence[str], must_keep: Sequence[object]) -> None:
    if left_out:
        warn_user(f"{path} is not complete: it lacks {listed(left_out)}. Keep {listed(must_keep)}.")


def _transcode(run: Run, opened: Opened, body: BodyReader, encoding: Encoding, output: Output) -> None:
    """The stored values are carried over as they are, so the header's records of narrowing still hold."""
    as_stored: dict[str, Any] = {"dtype": encoding.stored_dtype, "marker_pixels": np.empty(0, np.int64)}
    reader = StoreReader(FileStore(replace(body, encoding=replace(body.encoding, **as_stored))))
    description = opened.description()
    body_offset = fitting(body_offset_bound(description, encoding), output)
    frame_bytes = body.body_bytes // encoding.frames + 1
    attempt = Attempt(reader, replace(encoding, **as_stored), description, body_offset, frame_bytes)
    output.check_space(body_offset + body.body_bytes // 4)
    with (
        Draft(output, None, run.warn) as draft,
        run.crew_that_reaches(opened.expectations) as crew,
        run.progress.task("Converting", opened.path.name, encoding) as advance,
    ):
        written = write_through_driver(run, crew, attempt, draft, advance)
        draft.seal(replace(attempt, encoding=encoding).envelope(written.body))
        draft.publish()

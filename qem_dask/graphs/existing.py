"""An output that is there already: is it still a copy of its source?"""

import os
import time
from pathlib import Path

from qem_dask.graphs.convert import Handling
from qem_dask.graphs.run import Run
from qem_dask.graphs.verify import verify_file
from qem_dask.reading.file import open_header
from qem_dask.reading.provenance import compare_header
from qem_dask.reports import ConversionReport
from qem_dask.sink.journal import Journal, journal_path
from qem_dask.sink.output import Output
from qem_dask.sink.partial import flush_and_drop
from qem_dask.sources.scan_shape import GUESSED
from qem_dask.sources.source import Source


def was_just_published(path: Path) -> bool:
    """True if a run died between publishing this file and removing its journal."""
    output = Output(path)
    if not (path.is_file() and journal_path(output).is_file()):
        return False
    return all(partial.samefile(path) for partial in output.partials())


def clear_abandoned_claim(path: Path) -> None:
    """Without hard links, publishing first claims the name with an empty file. A run may die there."""
    output = Output(path)
    with output.writing():
        if journal_path(output).is_file() and path.is_file() and not path.stat().st_size:
            journal = Journal(output)  # refused while that run lives
            try:
                if not path.stat().st_size:
                    path.unlink()
            finally:
                journal.close(keep=True)


def existing_report(run: Run, source: Source, path: Path, handling: Handling) -> ConversionReport:
    started, header = time.perf_counter(), open_header(path)
    recorded = header.extension.origin if header.extension else None
    # Times change when a folder is copied, so then only the counts can tell.
    is_same = recorded and (recorded.fingerprint, recorded.selection) == (
        source.fingerprint,
        source.selection,
    )
    origin, verdict = source.origin(compare_header(header, path, source)), None
    if handling.verify or not is_same:
        flush_and_drop(path)
        verdict = verify_file(run, path, source, via_hdf5=handling.via_hdf5)
    if was_just_published(path):
        _finish_publishing(Output(path))
    return ConversionReport(
        source=source.path,
        output=path,
        status="existing",
        shape=source.shape,
        dtype=source.dtype.name,
        stored_dtype=header.encoding.stored_dtype.name,
        codec=header.encoding.codec.label,
        source_bytes=source.size,
        output_bytes=os.path.getsize(path),
        backend=verdict.backend if verdict else "",
        complete=origin.complete,
        left_out=origin.left_out,
        must_keep=source.paths_of(origin.must_keep),
        scan_shape_guessed=recorded is not None and recorded.scan_shape_from == GUESSED,
        body_sha256=tuple(header.digests),
        seconds=time.perf_counter() - started,
        verified=verdict is not None,
        counts_compared=verdict.counts_compared if verdict else 0,
        warnings=tuple(run.warnings),
    )


def _finish_publishing(output: Output) -> None:
    journal = Journal(output)
    try:
        with output.writing():
            output.remove_partials()
        output.sync_folder()
    finally:
        journal.close(keep=False)

"""An output that is there already: is it still a copy of its source?"""

import os
import time
from pathlib import Path

from qem_dask.errors import MismatchError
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


def existing_report(run: Run, source: Source, path: Path, handling: Handling) -> ConversionReport:
    started, header = time.perf_counter(), open_header(path)
    recorded = header.extension.origin if header.extension else None
    # Times change when a folder is copied, so then only the counts can tell.
    must_verify = handling.verify or recorded is None or recorded.fingerprint != source.fingerprint
    try:
        origin, verdict = source.origin(compare_header(header, path, source)), None
        if must_verify:
            flush_and_drop(path)
            verdict = verify_file(run, path, source, via_hdf5=handling.via_hdf5)
    except MismatchError as error:
        error.add_note("This output was there already. --overwrite replaces it.")
        raise
    if was_just_published(path):
        journal = Journal(Output(path))
        Output(path).remove_partials()
        Output(path).sync_folder()
        journal.close(keep=False)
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

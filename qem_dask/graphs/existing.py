"""An output that is there already: is it still a copy of its source?"""

import os
import time
from pathlib import Path

from qem_dask.format.calibration import read_calibration
from qem_dask.format.codecs import COMPACT
from qem_dask.format.header import Header
from qem_dask.graphs.convert import Handling
from qem_dask.graphs.plan import Recipe
from qem_dask.graphs.run import Run
from qem_dask.graphs.verify import verify_file
from qem_dask.reading.file import open_header
from qem_dask.reading.provenance import compare_header
from qem_dask.reports import ConversionReport
from qem_dask.sink.journal import Journal, journal_path
from qem_dask.sink.output import Output
from qem_dask.sink.partial import flush_and_drop
from qem_dask.sources.description import scientific_metadata
from qem_dask.sources.scan_shape import GUESSED
from qem_dask.sources.source import Source
from qem_dask.text import listed


def was_just_published(path: Path) -> bool:
    """True if a run died between publishing this file and removing its journal."""
    output = Output(path)
    if not (os.path.isfile(path) and os.path.isfile(journal_path(output))):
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


def existing_report(
    run: Run, source: Source, path: Path, recipe: Recipe, handling: Handling
) -> ConversionReport:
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
    if unmet := _unmet_options(header, source, recipe):
        run.warn(f"{path} was converted earlier, without {listed(unmet)}. --overwrite converts it again.")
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


def _unmet_options(header: Header, source: Source, recipe: Recipe) -> list[str]:
    codec, files = header.encoding.codec, header.metadata.get("source_files")
    wanted = read_calibration(scientific_metadata(source, recipe.overrides))
    hashed = isinstance(files, list) and all(isinstance(file, dict) and "sha256" in file for file in files)
    wants_compact = recipe.codec == COMPACT.label and source.dtype.name in COMPACT.dtypes
    unmet = {
        "--codec compact": wants_compact and codec is not COMPACT,
        "this calibration": recipe.overrides and wanted != read_calibration(header.scientific),
        "--source-hashes": recipe.source_hashes and not hashed,
    }
    return [option for option, is_unmet in unmet.items() if is_unmet]


def _finish_publishing(output: Output) -> None:
    journal = Journal(output)
    try:
        with output.writing():
            output.remove_partials()
        output.sync_folder()
    finally:
        journal.close(keep=False)

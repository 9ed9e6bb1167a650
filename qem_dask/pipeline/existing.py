"""An output that is there already: is it still a copy of its source?"""

import os
import time
from dataclasses import replace
from pathlib import Path

from qem_dask.cluster.run import Run
from qem_dask.codecs import codec_for
from qem_dask.codecs.standard import STANDARD
from qem_dask.format.calibration import has_overrides, known_json, with_overrides
from qem_dask.format.document import Description
from qem_dask.format.header import Header, Origin
from qem_dask.pipeline.convert import conversion_report
from qem_dask.pipeline.output import Output
from qem_dask.pipeline.parity import protect_file
from qem_dask.pipeline.plan import Options
from qem_dask.pipeline.replacing import came_from, replacing_advice
from qem_dask.pipeline.resume import Journal, journal_files
from qem_dask.pipeline.verify import verify_file
from qem_dask.reports import ConversionReport
from qem_dask.sources.axes import PLAIN_ORDERS
from qem_dask.sources.qem import open_header
from qem_dask.sources.replaced import as_stored_in
from qem_dask.sources.source import Source
from qem_dask.support.fields import Json
from qem_dask.support.text import listed


def was_just_published(path: Path) -> bool:
    """True if a run died between publishing this file and removing its journal."""
    output = Output(path)
    journal, old_partials = journal_files(output)
    if not (os.path.isfile(path) and os.path.isfile(journal)):
        return False
    return all(each.samefile(path) for each in (*old_partials, *output.partials()) if each.exists())


def clear_abandoned_claim(path: Path) -> None:
    """Without hard links, publishing first claims the name with an empty file. A run may die there."""
    output = Output(path)
    with output.writing():
        if journal_files(output).journal.is_file() and path.is_file() and not path.stat().st_size:
            journal = Journal(output)  # refused while that run lives
            try:
                if not path.stat().st_size:
                    path.unlink()
            finally:
                journal.close(keep=True)


def existing_report(run: Run, source: Source, path: Path, options: Options) -> ConversionReport:
    started, header = time.perf_counter(), open_header(path)
    recorded, verdict = header.origin or Origin(), None
    origin = as_stored_in(header, source).compare_header(header, path)
    # Times change when a folder is copied, and another night's may be equal. Then only the counts can tell.
    is_same = (recorded.fingerprint, _choices(recorded)) == (origin.fingerprint, _choices(origin))
    is_same &= origin.axes in (recorded.axes, "", *PLAIN_ORDERS)
    if options.verify or not (is_same and source.path and came_from(path, source.path)):
        verdict = verify_file(run, path, source, via_hdf5=options.via_hdf5)
    if unmet := _unmet_options(header, source, options):
        run.warn(f"{path} was converted earlier, without {listed(unmet)}. {replacing_advice(path)}.")
    if unsaid := _unsaid_facts(Description.of(header), source, options):
        run.warn(f"{path} was converted earlier, without {listed(unsaid)}. amend adds that.")
    if was_just_published(path):
        finish_publishing(Output(path))
    if options.parity:
        protect_file(run.progress, path)
    return replace(
        conversion_report(
            source,
            header.encoding,
            replace(origin, scan_shape_from=recorded.scan_shape_from),
            header.scientific,
            path,
        ),
        status="existing",
        output_bytes=os.path.getsize(path),
        backend=verdict.backend if verdict else "",
        body_sha256=tuple(header.digests),
        seconds=time.perf_counter() - started,
        verified=verdict is not None or bool(recorded.verified),
        counts_compared=verdict.counts_compared if verdict else 0,
        warnings=tuple(run.warnings),
    )


def _choices(origin: Origin) -> Json:
    """But for the flags, which were compared with the mask."""
    return {name: value for name, value in origin.selection.items() if name != "flags"}


def _unmet_options(header: Header, source: Source, options: Options) -> list[str]:
    files = header.metadata.get("source_files")
    codec = codec_for(options.codec or STANDARD.choice, source.dtype, source.valid.size)
    hashed = isinstance(files, list) and all(isinstance(file, dict) and "sha256" in file for file in files)
    unmet = {
        f"--codec {codec.choice}": codec.choice not in (STANDARD.choice, header.encoding.codec.choice),
        "--source-hashes": options.source_hashes and not hashed,
    }
    return [option for option, is_unmet in unmet.items() if is_unmet]


def _unsaid_facts(copy: Description, source: Source, options: Options) -> list[str]:
    """A value that an amendment has corrected is not wanted back."""
    scientific = with_overrides(source.scientific, options.overrides)
    wanted = known_json(scientific) if has_overrides(scientific) else {}
    held = known_json(copy.scientific)
    specimens = [None, copy.scientific.get("sample"), *copy.earlier("sample")]
    unsaid = {
        "this calibration": any(wanted[name] not in (held.get(name), *copy.earlier(name)) for name in wanted),
        "this specimen": _specimen(source.scientific.get("sample")) not in map(_specimen, specimens),
    }
    return [fact for fact, is_unsaid in unsaid.items() if is_unsaid]


def _specimen(sample: object) -> Json:
    return {key: sample[key] for key in sample if key != "evidence"} if isinstance(sample, dict) else {}


def finish_publishing(output: Output) -> None:
    journal = Journal(output)
    try:
        with output.writing():
            output.remove_partials()
        output.sync_folder()
    finally:
        journal.close(keep=False)

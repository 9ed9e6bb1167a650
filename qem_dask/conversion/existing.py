"""Deciding whether an output that exists already is still a copy of its source."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.codecs.base import AUTO
from qem_dask.conversion.journal import finish_publishing, was_just_published
from qem_dask.conversion.parity import protect_file
from qem_dask.conversion.plan import Options, conversion_report
from qem_dask.errors import DamagedFileError, MismatchError, OutputError, SourceError
from qem_dask.execution.run import Run
from qem_dask.format.calibration import has_overrides, known_json, with_overrides
from qem_dask.format.envelope import Description, Origin, body_digest
from qem_dask.format.header import Header, read_header
from qem_dask.metadata.axes import PLAIN_ORDERS
from qem_dask.metadata.verdict import Verdict
from qem_dask.reports.converting import ConversionReport
from qem_dask.reports.verifying import VerificationReport
from qem_dask.sources.qem import known_omissions, open_header, qem_source, was_verified
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import Source, frames_at
from qem_dask.storage.files import SourceFile
from qem_dask.storage.output import Output, verdict_path, write_whole
from qem_dask.storage.urls import Url
from qem_dask.util.fields import FormatError, Json, serialise
from qem_dask.util.text import listed
from qem_dask.verification.as_stored import as_stored_in
from qem_dask.verification.comparison import verify_file

BOTH_ARE_KEPT = (
    "That file was there already. --overwrite converts the source again, and keeps the file under another "
    "name if it holds anything more."
)


def find_copy(
    paths: Sequence[Path], open_as_in: Callable[[Header, Path], Source], changed_ns: int
) -> tuple[Path, Source] | None:
    """Find the file among `paths` that seems to be a source's copy, with the source as it was opened for it.

    That is one made from these very files, or else one whose header and a few frames match. If there is
    none, a header that is too damaged to tell is an error, unless its file is older than the source's last
    change, at `changed_ns`.
    """
    candidates, damage = list[tuple[Path, Header, Source]](), None
    for path in paths:
        try:
            header = _header_even_if_cut(path)
        except DamagedFileError as error:
            damage = error if SourceFile.at(path).modified_ns >= changed_ns else damage
            continue
        with suppress(SourceError, MismatchError):  # then it is no copy of what is there now
            source = open_as_in(header, path)
            if is_unchanged_since(path, header, source):
                return path, source
            was_moved = header.origin and header.origin.fingerprint == getattr(source, "fingerprint", None)
            candidates.insert(0 if was_moved else len(candidates), (path, header, source))
    for path, header, source in candidates:
        with suppress(MismatchError, DamagedFileError):
            if _resembles(path, header, source):
                return path, source
    if damage:
        raise damage
    return None


def _header_even_if_cut(path: Path) -> Header:
    with suppress(OSError, FormatError), path.open("rb") as file:
        return read_header(file, None)
    return open_header(path)  # which says what is wrong


def is_unchanged_since(path: Path, header: Header, source: Source) -> bool:
    """Tell whether the source is the very files that the copy was made from, or later verified against.

    Sizes and times may be equal in another folder, and be set again in this one. The time of the last
    change cannot be.
    """
    if not (isinstance(source, RawSource) and source.path):
        return False
    changed_ns = max(file.changed_ns for file in source.files)
    records = {path: header.origin, verdict_path(path): Verdict.beside(path, header.digests)}
    return any(
        (record.fingerprint, record.location) == (source.fingerprint, source.location)
        and changed_ns <= SourceFile.at(written).modified_ns
        for written, record in records.items()
        if record
    )


def _resembles(path: Path, header: Header, source: Source) -> bool:
    """Compare the header and a few frames. A copy that lacks more than it says is of an earlier state."""
    stored = as_stored_in(header, source)
    origin = stored.compare_header(header, path)
    if header.origin and not set(origin.left_out) <= set(header.origin.left_out):
        return False
    positions = np.unique([0, stored.frames // 2, stored.frames - 1])
    readers = (qem_source(path, header).reader, stored.reader)
    ours, theirs = (frames_at(reader, get_backend("cpu"), positions) for reader in readers)
    return ours.tobytes() == theirs.tobytes()


def existing_report(
    run: Run, source: Source, path: Path, options: Options, *, compare: bool = False
) -> ConversionReport:
    """Report on a copy that was made earlier, raising `MismatchError` if it is not this source's.

    Its counts are compared if `compare` says so, if the source may have changed since, or if the options
    ask for a verification that it has never had.
    """
    started, header = time.perf_counter(), open_header(path)
    recorded, verdict = header.origin or Origin(), None
    origin = as_stored_in(header, source).compare_header(header, path)
    verified_earlier = bool(was_verified(qem_source(path, header)))
    is_same = (
        is_unchanged_since(path, header, source)
        and _choices(recorded) == _choices(origin)
        and origin.axes in (recorded.axes, "", *PLAIN_ORDERS)
    )
    if compare or options.via_hdf5 or not is_same or (options.verify and not verified_earlier):
        verdict = verify_and_remember(run, path, source, via_hdf5=options.via_hdf5)
    if unmet := _unmet_options(header, options):
        run.warn(f"{path} was converted earlier, without {listed(unmet)}. --overwrite converts it again.")
    if missing := _missing_metadata(Description.of(header), source, options):
        run.warn(f"{path} was converted earlier, without {listed(missing)}. amend adds that.")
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
        verified=verdict is not None and verdict.verified,
        verified_earlier=verified_earlier,
        counts_compared=verdict.counts_compared if verdict else 0,
        warnings=tuple(run.warnings),
    )


def verify_and_remember(
    run: Run, path: Path | Url, source: Source, *, via_hdf5: bool = False, from_cache: bool = False
) -> VerificationReport:
    """Compare a file that has its name already with its source, and record beside it that it has passed."""
    header = open_header(path)
    report = verify_file(run, path, source, via_hdf5=via_hdf5, from_cache=from_cache)
    remember(run, report, header, source)
    return report


def remember(run: Run, report: VerificationReport, header: Header, source: Source) -> None:
    """Record beside a file that it has passed a verification, unless that is known, or it is on a server."""
    path, is_original = report.output, isinstance(source, RawSource)
    if not (isinstance(path, Path) and report.verified and (is_original or was_verified(source))):
        return
    copy = qem_source(path, header)
    is_known = was_verified(copy) and set(report.left_out) <= set(known_omissions(copy))
    if is_known and (not (is_original and source.path) or is_unchanged_since(path, header, source)):
        return
    stamp = (source.fingerprint, source.location) if isinstance(source, RawSource) else ("", "")
    date = datetime.now().astimezone().isoformat(timespec="seconds")
    verdict = Verdict(body_digest(header.digests), date, *stamp, list(report.left_out))
    try:
        write_whole(
            Output(verdict_path(path), overwrite=True).made_from([path]), serialise(verdict._asdict())
        )
    except OutputError as error:
        if not is_known:
            run.warn(f"{path} is verified, but catalog will not know that. {error.args[0]}")


def _choices(origin: Origin) -> Json:
    """Return the choices with which a source was opened, except the flagged pixels, which the masks show."""
    return {name: value for name, value in origin.selection.items() if name != "flags"}


def _unmet_options(header: Header, options: Options) -> list[str]:
    """List the options that were asked for now, and that the existing file was made without."""
    files = header.metadata.get("source_files")
    hashed = isinstance(files, list) and all(isinstance(file, dict) and "sha256" in file for file in files)
    unmet = {
        f"--codec {options.codec}": options.codec not in (AUTO, header.encoding.codec.choice),
        "--source-hashes": options.source_hashes and not hashed,
    }
    return [option for option, is_unmet in unmet.items() if is_unmet]


def _missing_metadata(copy: Description, source: Source, options: Options) -> list[str]:
    """List the calibration and specimen details that were given now and that the copy lacks.

    A value that an amendment has corrected does not count as lacking.
    """
    scientific = with_overrides(source.scientific, options.overrides)
    wanted = known_json(scientific) if has_overrides(scientific) else {}
    recorded = known_json(copy.scientific)
    specimens = [None, copy.scientific.get("sample"), *copy.earlier("sample")]
    missing = {
        "this calibration": any(
            wanted[name] not in (recorded.get(name), *copy.earlier(name)) for name in wanted
        ),
        "this specimen": _specimen(source.scientific.get("sample")) not in map(_specimen, specimens),
    }
    return [fact for fact, is_missing in missing.items() if is_missing]


def _specimen(sample: object) -> Json:
    return {key: sample[key] for key in sample if key != "evidence"} if isinstance(sample, dict) else {}

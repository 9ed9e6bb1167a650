"""Converting and verifying a source that holds several scans, with a .qem for each.

Each part is converted as any scan is. What this module adds is their names, and one verdict for them all.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from qem_dask.conversion.existing import BOTH_ARE_KEPT, existing_report, verify_and_remember
from qem_dask.conversion.graph import convert_source
from qem_dask.conversion.journal import clear_abandoned_claim
from qem_dask.conversion.plan import Options, checked_output, larger_warning
from qem_dask.errors import DamagedFileError, MismatchError, OutputError
from qem_dask.execution.batch import several_at_once
from qem_dask.execution.run import Run
from qem_dask.format.calibration import Quantities, overrides_in
from qem_dask.format.envelope import Description
from qem_dask.metadata.selection import recorded_selection
from qem_dask.reports.converting import ConversionReport
from qem_dask.reports.verifying import VerificationReport
from qem_dask.sources.chunk_layers import LayerCache
from qem_dask.sources.parts import Parts, part_at, part_path, parts_beside, parts_named_like
from qem_dask.sources.qem import open_header
from qem_dask.sources.raw import RawSource
from qem_dask.sources.series import SourceSeries
from qem_dask.sources.source import Source
from qem_dask.storage.files import changed

_Report = TypeVar("_Report", ConversionReport, VerificationReport)
_KEPT = ("converted", "existing")


def convert_series(
    run: Run, series: SourceSeries, output: Path | None, options: Options, *, compare: bool = False
) -> ConversionReport:
    """Write the parts of a series that are not there yet, in place of `output`, and report on them all.

    With `compare`, parts that are there already are compared again. With `options.keep_both`, a series whose
    names are taken gets a number, as in NAME~2_0000.qem.
    """
    scans = series.parts()
    if options.dry or not output:
        paths = [output and part_path(output, index) for index in range(len(scans))]
        return _convert_parts(run, series, scans, paths, options, {}, compare=False)
    assert scans[0].part
    own = parts_named_like(output, scans[0].part)
    if options.keep_both and not own.found:
        output = _unused_name(output, len(scans))
    places = [_place_of(own, index, output) for index in range(len(scans))]
    existing = {} if options.overwrite else own.found
    for index, place in enumerate(places):
        if index not in existing and os.path.lexists(place):
            _check_place(scans[index], place, options)
    compare = compare or (options.verify and len(existing) < len(scans))  # so that one run has seen them all
    report = _convert_parts(run, series, scans, places, options, existing, compare=compare)
    written = (part_at(each.output) for each in report.parts if each.output and each.status != "declined")
    if not all(part and part.series_id == series.identity for part in written):
        raise changed(scans[0].name)  # a part was begun afresh, from files that are no longer these
    return report


def existing_series(
    run: Run, series: SourceSeries, first: Path, options: Options, *, compare: bool = False
) -> ConversionReport | None:
    """Report on the earlier series that begins with `first`. Returns None unless it has all its parts.

    Its source may have been moved since. No part may then be added to it, but it can still be compared with
    this source, and raises `MismatchError` if it is another's.
    """
    part = part_at(first)
    if options.dry or options.overwrite or not part or (parts := parts_beside(first, part)).missing:
        return None
    if len(scans := series.parts()) != parts.count:
        return None
    return _convert_parts(run, series, scans, parts.files, options, parts.found, compare=compare)


def verify_series(
    run: Run, series: SourceSeries, parts: Parts[Path], *, via_hdf5: bool = False, from_cache: bool = False
) -> VerificationReport:
    """Compare the parts of a series with their source. It is not verified while any of them is missing."""
    started = time.perf_counter()
    compare = partial(_compare_parts, run, parts=parts, via_hdf5=via_hdf5, from_cache=from_cache)
    report = compare(series)
    report = _again_if_touched(series, compare) or report
    return replace(report, seconds=time.perf_counter() - started)


def _again_if_touched(
    series: SourceSeries, compare: Callable[[SourceSeries], VerificationReport]
) -> VerificationReport | None:
    """Check all the source's files after the last part, since a part checks only its own, and only then.

    This raises if one has changed. If one was only touched, as by a chmod, the parts are compared again.
    """
    if not series.whole.was_touched():
        return None
    series.whole.check_unchanged()
    now = series.scan(series.whole, 0).reopened().series
    if now and now.whole.fingerprint == series.whole.fingerprint:
        report = compare(now)
        if not now.whole.was_touched():
            return report
    raise changed(series.whole.name)


def _compare_parts(
    run: Run, series: SourceSeries, parts: Parts[Path], *, via_hdf5: bool = False, from_cache: bool = False
) -> VerificationReport:
    scans = _sharing_chunks(run, series.parts())
    if len(scans) != parts.count:
        raise scans[0].mismatch(parts.files[0], f"its series has {parts.count:,} scans, not {len(scans):,}.")

    def verify_part(index: int, path: Path) -> VerificationReport:
        source = _as_recorded(series, scans[index], path)
        return verify_and_remember(run, path, source, via_hdf5=via_hdf5, from_cache=from_cache)

    reports = several_at_once(run, [partial(verify_part, *each) for each in sorted(parts.found.items())])
    report = _together(reports, parts.omissions, scans[0].listed_paths)
    return replace(
        report,
        verified=report.verified and not parts.missing,
        frames_via_hdf5=sum(each.frames_via_hdf5 for each in reports),
    )


def series_report(reports: Sequence[ConversionReport], missing: Sequence[str] = ()) -> ConversionReport:
    """Join the reports of a series' parts. `missing` says which parts have none."""
    statuses = {each.status for each in reports}
    status = next(each for each in ("declined", "dry", "converted", "existing") if each in statuses)
    declined = [f"{each.output}, which was declined" for each in reports if each.status == "declined"]
    report = _together(reports, [*missing, *declined])
    standard_sizes = (each.standard_bytes or each.output_bytes for each in reports)
    were_all_compared = all(each.counts_compared for each in reports)
    return replace(
        report,
        status=status,
        stored_dtype=max((each.stored_dtype for each in reports), key=lambda name: np.dtype(name).itemsize),
        codec="+".join(sorted({each.codec for each in reports})),
        standard_bytes=sum(standard_sizes) if any(each.standard_bytes for each in reports) else None,
        source_bytes=sum(each.source_bytes for each in reports),
        output_bytes=sum(each.output_bytes for each in reports),
        counts_compared=report.counts_compared if were_all_compared else 0,
        verified_earlier=not report.verified
        and all(each.verified or each.verified_earlier for each in reports),
        resumed_frames=sum(each.resumed_frames for each in reports),
        saturated_counts=sum(each.saturated_counts or 0 for each in reports)
        if status != "existing"
        else None,
        body_sha256=tuple(digest for each in reports for digest in each.body_sha256),
    )


def _together(
    reports: Sequence[_Report], missing: Sequence[str], source_files: Sequence[Path] = ()
) -> _Report:
    """Give the parts one verdict. Each part lacks the others, which it says first; together they do not."""
    left_out = tuple(dict.fromkeys([*missing, *(what for each in reports for what in each.left_out[1:])]))
    kept = [*source_files, *(path for each in reports for path in each.must_keep)] if left_out else []
    parts = tuple(
        replace(each, complete=not left_out, left_out=left_out, must_keep=tuple(dict.fromkeys(kept)))
        for each in reports
    )
    return replace(
        parts[0],
        parts=parts,
        verified=all(each.verified for each in parts),
        counts_compared=sum(each.counts_compared for each in parts),
        backend="+".join(sorted({name for each in parts for name in each.backend.split("+") if name})),
    )


def _convert_parts(
    run: Run,
    series: SourceSeries,
    scans: Sequence[RawSource],
    places: Sequence[Path | None],
    options: Options,
    existing: dict[int, Path],
    *,
    compare: bool,
) -> ConversionReport:
    started = time.perf_counter()
    were_amended, overrides = _choices_in(existing.values())
    source_bytes = series.whole.size if series.whole.files else sum(scan.size for scan in scans)
    reports: dict[int, ConversionReport] = {}
    # Verifying takes no values that were decoded for converting.
    to_convert, to_compare = _sharing_chunks(run, scans), _sharing_chunks(run, scans)

    def report_on(index: int, options: Options) -> None:
        scan, place = to_compare[index], places[index]
        own = replace(
            options,
            source_hashes=options.source_hashes and index == 0,  # the files are hashed once
            keep_both=options.keep_both and place is not None and os.path.lexists(place),
        )
        if index not in existing:
            own = replace(own, overrides=overrides | own.overrides)
            original = None if scan is to_convert[index] else scan
            reports[index] = convert_source(run, to_convert[index], place, own, original)
            return
        source = _as_recorded(series, scan, existing[index]) if were_amended else scan
        try:
            reports[index] = existing_report(run, source, existing[index], own, compare=compare)
        except (MismatchError, DamagedFileError) as error:
            error.add_note(BOTH_ARE_KEPT)
            raise

    def report_with(indices: Iterable[int], options: Options) -> None:
        several_at_once(run, [partial(report_on, index, options) for index in indices])

    def is_larger() -> bool:
        return sum(each.output_bytes for each in reports.values()) > source_bytes

    # No part is added until the earlier ones are known to have this run's shape and mask.
    report_with(existing, options)
    new = [index for index in range(len(scans)) if index not in existing]
    is_declined = False
    if options.skip_larger and not options.dry:  # only the whole can be compared with the source
        report_with(new, replace(options, dry=True, verify=False, via_hdf5=False, source_hashes=False))
        is_declined = is_larger()
    if is_declined:
        reports |= {index: replace(reports[index], status="declined") for index in new}
    else:
        report_with(new, options)
    kept = {index: each.output for index, each in reports.items() if each.output and each.status in _KEPT}
    if kept:
        _again_if_touched(series, partial(_compare_parts, run, parts=Parts(len(scans), kept)))
    report = replace(series_report([reports[index] for index in sorted(reports)]), source_bytes=source_bytes)
    if new and is_larger():
        run.warn(larger_warning(report, declined=is_declined))
    return replace(report, seconds=time.perf_counter() - started, warnings=tuple(run.warnings))


def _sharing_chunks(run: Run, scans: Sequence[RawSource]) -> Sequence[RawSource]:
    """Return the scans for one pass through them all, in which a chunk that spans several is decoded once.

    The tasks of a cluster share no memory, so there each decodes for itself.
    """
    if run.cluster:
        return scans
    layers = LayerCache()
    readers = (scan.reader.with_shared_layers(layers) for scan in scans)
    return [
        scan if reader is scan.reader else replace(scan, reader=reader)
        for scan, reader in zip(scans, readers, strict=True)
    ]


def _choices_in(parts: Iterable[Path]) -> tuple[bool, Quantities]:
    """Tell whether any part's shape or mask was amended, and which calibration all were given alike."""
    were_amended, shared = False, None
    for part in map(Description.of, map(open_header, parts)):
        were_amended |= bool(part.earlier("scan_shape") or part.earlier("valid"))
        own = overrides_in(part.scientific)
        earlier: Quantities = own if shared is None else shared
        shared = {
            path: each for path, each in earlier.items() if path in own and own[path].value == each.value
        }
    return were_amended, shared or {}


def _as_recorded(series: SourceSeries, scan: RawSource, copy: Path) -> Source:
    header = open_header(copy)
    return series.as_recorded(scan, header, recorded_selection(header, copy))


def _place_of(own: Parts[Path], index: int, output: Path) -> Path:
    """Return where a part is, or else where it is to go: under a name like those of the others."""
    name = own.name_for(index)
    return own.found.get(index) or (output.with_name(name) if name else part_path(output, index))


def _check_place(scan: Source, place: Path, options: Options) -> None:
    """Refuse before any part is written, if a file that may not be replaced has the name of one."""
    clear_abandoned_claim(place)
    try:
        checked_output(scan, place, options)
    except OutputError as error:
        if part_at(place) and not options.overwrite:
            error.add_note("It is a part of another series, or its source has been moved or changed since.")
        raise


def _unused_name(output: Path, count: int) -> Path:
    """Choose the first of NAME.qem, NAME~2.qem and so on, for which the names of all the parts are free."""
    stem = output.name.removesuffix(".qem")
    numbered = (output.with_name(f"{stem}~{number}.qem") for number in itertools.count(2))
    return next(
        each
        for each in itertools.chain([output], numbered)
        if not any(_is_taken(part_path(each, index)) for index in range(count))
    )


def _is_taken(place: Path) -> bool:
    clear_abandoned_claim(place)
    return os.path.lexists(place)

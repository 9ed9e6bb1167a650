"""`verify` and its graph: comparing copies with their originals."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dask.delayed import Delayed

from qem_dask.api.converting import is_path, open_given
from qem_dask.api.options import with_shared_options
from qem_dask.archive.finding import (
    ArchivedFile,
    archived_files,
    are_several,
    as_list,
    holds_several_scans,
    is_folder,
    series_once,
)
from qem_dask.archive.pairing import Original, compare_other, other_pairs, pair
from qem_dask.archive.repairing import judging_damage
from qem_dask.backends import check_backend_name
from qem_dask.conversion import delayed
from qem_dask.conversion.existing import find_copy, verify_and_remember
from qem_dask.conversion.series import verify_series
from qem_dask.conversion.unfinished import parts_of
from qem_dask.errors import QemError, SourceError, UsageError
from qem_dask.execution.batch import run_batch
from qem_dask.execution.checkpoint import Checkpoint, stamp_of
from qem_dask.execution.isolation import LibraryCrashError
from qem_dask.execution.run import Run, start_run
from qem_dask.format.envelope import Origin
from qem_dask.format.header import Header
from qem_dask.metadata.selection import (
    ShapeMismatchError,
    parse_selection,
    recorded_selection,
)
from qem_dask.reports.batch import BatchReport, PassedOver
from qem_dask.reports.verifying import VerificationReport
from qem_dask.sources import family_of
from qem_dask.sources.parts import Parts, named_series, part_in, parts_beside
from qem_dask.sources.qem import open_header, open_qem
from qem_dask.sources.source import Source
from qem_dask.storage.files import PathLike, SourceFile, as_location, as_path
from qem_dask.storage.urls import Url, reported
from qem_dask.util.text import listed

_NO_ORIGINAL = "No original of it was found, so it was NOT compared. validate checks a copy without one."


@with_shared_options
def verify(
    qem: PathLike,
    source: Any,
    *,
    via_hdf5: bool = False,
    dataset: str | None = None,
    channel: str | int | None = None,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
    from_cache: bool = False,
) -> VerificationReport | BatchReport[VerificationReport]:
    """Compare every count of a .qem, or an archive, with its source.

    The scan shape, the mask and the embedded files are compared too. A difference is an error, which names
    the first positions that differ, with both values.

    Given folders, each copy is paired with its original. An original that has no copy is a failure. A copy
    whose original is gone is named, and not compared. Notes and other files are compared with their copies,
    or named if they have none. After an interrupt, the same command goes on where it stopped.

    Parameters
    ----------
    qem
        The file or the folder to check, which may be at a URL. It is read from the disk, not from memory. Any
        part of a series stands for all the parts.
    source
        The original that `qem` was converted from, another .qem in any codec, or a folder of either. In
        Python, also an array, or a list of paths.
    dataset : PATH
        The array to take from a file that holds several. By default, the one that was converted.
    channel : NAME
        Compare `qem` alone with this detector channel, or this scan of a series.
    from_cache
        Accept a copy of `qem` that the system holds in memory. The result does not count as verified.

    Returns
    -------
    VerificationReport or BatchReport
        What was compared, and whether the file holds all that the source does. Folders give a `BatchReport`,
        which lists failures instead of raising them, and the copies without an original as `passed_over`.

    Raises
    ------
    MismatchError
        If one file was given, and differs from the source.

    Examples
    --------
    >>> qem_dask.verify("scans/standard.qem", "scans/standard_master.h5").verified
    True
    >>> [report.verified for report in qem_dask.verify("scans", "scans").reports]
    [True]
    """
    place, check = as_location(qem), _Check(via_hdf5, from_cache, dataset, channel)
    running = partial(start_run, backend=backend, client=client, scheduler=scheduler, progress=progress)
    is_list = isinstance(source, list | tuple) and all(map(is_path, source))
    if is_list or (is_path(source) and (are_several(source) or holds_several_scans(place))):
        with running() as run:
            return check.compare_all(run, place, list(map(as_location, as_list(source))))
    named = named_series(place)
    place = named.files[0] if named else place
    opened = source_of(place, source, client, dataset, channel)
    if named and not (opened.series and channel is None):
        raise UsageError(
            f"{as_location(qem)} is a series of {named.count:,} scans, and would be compared with one scan. "
            f"Name one part, such as {place}."
        )
    with running(local=opened.reader.is_local) as run:
        return check.compare(run, place, opened)


class _Pair(NamedTuple):
    """An item of a run over folders. Either side may be missing."""

    copy: ArchivedFile | None
    original: Original | None

    @property
    def source(self) -> Path | Url:
        either = self.copy or self.original
        assert either
        return either.source

    @property
    def output(self) -> None:
        return None


class _Check(NamedTuple):
    """How `verify` was asked to compare."""

    via_hdf5: bool
    from_cache: bool
    dataset: str | None
    channel: str | int | None

    def compare(self, run: Run, copy: Path | Url, source: Source) -> VerificationReport:
        """Compare a file with an open source. A part of a series stands for all the parts."""
        how = {"via_hdf5": self.via_hdf5, "from_cache": self.from_cache}
        with judging_damage(run, [copy]):
            part = part_in(open_header(copy))
            if not (part and source.series and self.channel is None):
                return verify_and_remember(run, copy, source, **how)
        parts: Parts[Any] = parts_beside(copy, part)
        with judging_damage(run, parts.files):
            return verify_series(run, source.series, parts, **how)

    def compare_all(
        self, run: Run, archive: Path | Url, given: Sequence[Path | Url]
    ) -> BatchReport[VerificationReport]:
        """Compare each copy in `archive` with its original, and name whatever lacks the other."""
        started = time.perf_counter()
        if gone := [place for place in given if isinstance(place, Path) and not os.path.lexists(place)]:
            raise SourceError(f"Cannot find {listed(gone)}. Check the path, and that its disk is mounted.")
        copies = archived_files([archive])
        originals = [self._settled(run, original) for original in pair(copies, given)]
        pairs = [_Pair(copy, original) for original in originals for copy in original.copies]
        passed_over = []
        for original in originals if is_folder(archive) else ():
            if not original.copies and original.is_scan:
                pairs.append(_Pair(None, original))
            elif not original.copies:
                passed_over.append(PassedOver(path=reported(original.source), reason=str(original.problem)))
        paired = {file for each in pairs if each.copy for file in each.copy.files}
        unpaired = series_once([copy for copy in copies if copy.source not in paired])
        for copy in unpaired if any(map(is_folder, given)) else ():
            if copy.was_named or not _has_readable_header(copy):
                pairs.append(_Pair(copy, None))
            else:
                passed_over.append(PassedOver(path=reported(copy.source), reason=_NO_ORIGINAL))
        if not pairs:  # as when the originals' disk is not mounted
            empty = Original(given[0], [], f"{given[0]} holds no original, so nothing was compared.")
            pairs.append(_Pair(None, empty))
        roots = [
            place for place in given if isinstance(place, Path) and is_folder(place) and is_folder(archive)
        ]
        with Checkpoint(self, archive, given) as checkpoint:
            batch = run_batch(run, pairs, partial(self._compare_pair, archive, checkpoint))
            others = [each for root in roots for each in other_pairs(archive, root, originals)]
            compared = run_batch(run, others, compare_other)
        return replace(
            batch,
            reports=_judged_by_series(batch.reports, copies),
            failures=batch.failures + compared.failures,
            passed_over=tuple(passed_over),
            other_files=compared.reports,
            seconds=time.perf_counter() - started,
        )

    def _compare_pair(
        self, archive: Path | Url, checkpoint: Checkpoint, run: Run, each: _Pair
    ) -> VerificationReport | None:
        copy, original = each
        if copy is None:
            assert original
            raise SourceError(
                original.problem or f"{original.source} has no copy in {archive}. Keep it, and convert it."
            )
        copy.check()
        with judging_damage(run, [copy.source]):
            header = open_header(copy.source)
        if original is None:
            raise SourceError(f"{copy.source} was not compared: its original was not found. Name that file.")
        source = self._open(run, original.source, header, copy.source)
        stamp = stamp_of([*copy.files, original.source, *(file.path for file in source.files)])
        if stamp in checkpoint:
            return None
        report = self.compare(run, copy.source, source)
        if report.verified and report.complete:
            checkpoint.add(stamp)
        return report

    def _open(self, run: Run, original: Path | Url, header: Header, copy: Path | Url) -> Source:
        """Open an original as a copy records, once a helper process has shown that it crashes no library."""
        if isinstance(original, Path):
            try:
                for _ in family_of(original).preflight(original, recorded_selection(header, copy), True):
                    run.check_running()
            except LibraryCrashError:
                raise
            except QemError:
                pass  # opening says the same, and names the copy
        return source_of(copy, original, None, self.dataset, self.channel)

    def _settled(self, run: Run, original: Original) -> Original:
        """Of the copies that have a claim to one original, keep those made from what is there now."""
        paths = [copy.source for copy in original.copies if isinstance(copy.source, Path)]
        if not (original.is_contested and paths):
            return original
        try:
            found = find_copy(paths, partial(self._open, run, original.source), 0)
            fingerprints = {
                path: (open_header(path).origin or Origin()).fingerprint or path for path in paths
            }
        except QemError:  # each comparison says so
            return original
        own = (
            copy
            for copy, path in zip(original.copies, paths, strict=True)
            if found and fingerprints[path] == fingerprints[found[0]]
        )
        return original._replace(copies=list(own))


def _judged_by_series(
    reports: Sequence[VerificationReport], copies: Sequence[ArchivedFile]
) -> tuple[VerificationReport, ...]:
    """Two archives are compared part by part. A part does not lack the others if they were compared too."""
    lacking = {each.output for each in reports if each.left_out and not each.parts}
    found = series_once([copy for copy in copies if reported(copy.source) in lacking])
    whole = {
        reported(file)
        for each in found
        if each.series and not each.series.missing
        for file in each.series.files
    }

    def as_part(report: VerificationReport) -> VerificationReport:
        left_out = report.left_out[1:]  # the first is the other parts
        return replace(
            report, complete=not left_out, left_out=left_out, must_keep=report.must_keep if left_out else ()
        )

    return tuple(as_part(each) if each.output in whole else each for each in reports)


def _has_readable_header(copy: ArchivedFile) -> bool:
    try:
        copy.check()
        open_header(copy.source)
    except QemError:
        return False
    return True


@with_shared_options
def verification_graph(qem: Any, source: Any, *, via_hdf5: bool = False, backend: str = "auto") -> Any:
    """Return the graph that `verify` computes, to be computed with other Dask work.

    Parameters
    ----------
    qem
        The file to check, or a `conversion_graph`, whose output is verified once it has its name. Unlike with
        `convert(verify=True)`, an output that fails keeps that name.
    source
        The original that `qem` was converted from, as a file or an array, or another .qem.

    Returns
    -------
    dask.delayed.Delayed
        A value that computes to a `VerificationReport`, or raises `MismatchError`.

    Examples
    --------
    >>> converted = qem_dask.conversion_graph("scans/standard_master.h5", "copy.qem")
    >>> qem_dask.verification_graph(converted, "scans/standard_master.h5").compute().verified
    True
    """
    check_backend_name(backend)
    reopen = partial(source_of, source=as_path(source) if is_path(source) else source)
    named_alike = parts_of(as_path(source)) if is_path(source) else []
    files = [SourceFile.at(path) for path in named_alike if path.is_file()]
    copy = qem if isinstance(qem, Delayed) else as_location(qem)
    return delayed.verification_graph(copy, reopen, files, backend, via_hdf5=via_hdf5)


def source_of(
    path: Path | Url,
    source: Any,
    client: Any = None,
    dataset: str | None = None,
    channel: str | int | None = None,
) -> Source:
    """Open a source as it was opened when the .qem at `path` was converted."""
    selection = recorded_selection(open_header(path), path)
    chosen = selection if channel is None else parse_selection(None, None, None, channel)
    selection = replace(
        selection,
        dataset=dataset or selection.dataset,
        channel=chosen.channel,
        repeat=chosen.repeat,
        is_recorded=dataset is None and channel is None,
    )
    place = as_location(source) if is_path(source) else source
    if isinstance(place, Url):
        return open_qem(place, selection)
    if not is_path(source):
        # An array that stands for one scan of a file has no channels, though the file had.
        has_channels = getattr(source, "ndim", 0) > 4 or "channel" in (selection.axes or "")
        channel = selection.channel if has_channels or channel is not None else None
        selection = replace(selection, dataset=None, mask=None, channel=channel)
    try:
        return open_given(source, selection, client)
    except ShapeMismatchError as error:
        raise error.against(path) from None

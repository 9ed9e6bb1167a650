"""`validate`: checking files without their originals."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qem_dask.api.options import with_shared_options
from qem_dask.archive.auditing import LOSSES, Catalog, compare
from qem_dask.archive.catalog import Query, list_archive
from qem_dask.archive.copied import LoggedCopy, copies_below
from qem_dask.archive.finding import ArchivedFile, archived_files, are_several, as_list, is_folder
from qem_dask.archive.scrubbing import check_all, scrub
from qem_dask.execution.batch import run_batch
from qem_dask.execution.run import Run, start_run
from qem_dask.reports.archive import AuditReport
from qem_dask.reports.base import Failure
from qem_dask.reports.batch import BatchReport, PassedOver
from qem_dask.reports.other_files import OtherFile
from qem_dask.reports.verifying import ValidationReport
from qem_dask.storage.files import PathLike, as_location, as_path
from qem_dask.storage.urls import Url
from qem_dask.util.text import counted, listed


@with_shared_options
def validate(
    qem: PathLike | Sequence[PathLike],
    *,
    catalog: PathLike | None = None,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> ValidationReport | BatchReport[ValidationReport]:
    """Check .qem files for damage, without their originals.

    The checksums, layout, metadata, encoded counts and stored sums are checked, and any parity beside a file.
    A report of damage says whether `repair` can undo it.

    Parameters
    ----------
    qem
        A .qem, which is always decoded, or a folder, which is searched to any depth. Either may be a URL. In
        a folder, a file that was verified earlier is not decoded again: its checksums show that no byte has
        changed. The files that --copy-other-files brought are checked against its log. In Python, also a
        list of paths.
    catalog : FILE
        The output of an earlier catalog --json, even of another mount or copy. Each file that has vanished or
        changed since is named. One that is gone or replaced fails; one that was moved, amended or re-encoded
        does not.

    Returns
    -------
    ValidationReport or BatchReport
        A folder or a list gives a `BatchReport`, which lists failures instead of raising them. With `catalog`
        it is an `AuditReport`, which has the `changes` too.

    Raises
    ------
    DamagedFileError
        If one file was given, and is damaged.

    Examples
    --------
    >>> qem_dask.validate("scans/standard.qem").counts_decoded
    150994944
    >>> qem_dask.validate("scans").failures
    ()
    """
    places = list(map(as_location, as_list(qem)))
    earlier = None if catalog is None else Catalog.read(as_path(catalog))
    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        if earlier:
            return _audit(run, places, earlier)
        if are_several(qem):
            batch = check_all(run, places, archived_files(places), scrub, command="validate")
            return _with_copies(run, batch, places)
        return scrub(run, ArchivedFile(places[0], was_named=True))


def _with_copies(
    run: Run, batch: BatchReport[ValidationReport], places: Sequence[Path | Url]
) -> BatchReport[ValidationReport]:
    """Check the other files that were copied to some places, and add them to a batch."""
    copies = {copy.source: copy for place in filter(is_folder, places) for copy in copies_below(place)}
    if not copies:
        return batch
    checked = run_batch(run, list(copies.values()), lambda _, copy: copy.validate())
    if gone := tuple(each for each in checked.reports if isinstance(each, PassedOver)):
        run.warn(f"Copied earlier, and now gone: {listed(each.path for each in gone)}.")
    return replace(
        batch,
        failures=(*batch.failures, *checked.failures),
        passed_over=gone,
        other_files=tuple(each for each in checked.reports if isinstance(each, OtherFile)),
        seconds=batch.seconds + checked.seconds,
    )


def _audit(run: Run, places: Sequence[Path | Url], earlier: Catalog) -> AuditReport:
    """Compare the headers and the copied files with a catalog, and then validate each .qem."""
    started = time.perf_counter()
    listing = list_archive(places, Query("", "", ""), run.progress, hash_copies=earlier.has_checksums)
    changes, losses, unchecked = compare(earlier, listing.as_dict(), places)
    if unchecked:
        run.warn(f"Not checked: {counted(unchecked, 'file')} of {earlier.path}, outside {listed(places)}.")
    without_warning = (*LOSSES, "new", "updated")  # a loss is a failure, and the others come every night
    if others := [f"{each.path} ({each.kind})" for each in changes if each.kind not in without_warning]:
        run.warn(f"Changed since {earlier.path}, with no count lost: {listed(others)}.")
    files = {file.source: file for file in archived_files(places)}
    files |= {place: ArchivedFile(place, problem=message) for place, message in losses.items()}
    # The losses are known already, so they are told first.
    in_order = sorted(files.values(), key=lambda file: not file.problem)
    batch = check_all(run, places, in_order, scrub, command="validate")
    told = {str(failure.source) for failure in batch.failures} | {str(each.path) for each in batch.reports}
    unread = [failure for failure in listing.failures if str(failure.source) not in told]  # copied files
    for path in (each.path for each in changes if each.kind == "new" and each.path in listing.copied_files):
        if not listing.copied_files[path]["logged"]:  # the catalog cannot vouch for it, but the log can
            error = LoggedCopy(as_location(path), {}).changed_message
            unread.append(Failure(source=path, output=None, error=error))
    for failure in unread:
        run.warn(failure.error)
    return AuditReport(
        reports=batch.reports,
        failures=(*batch.failures, *unread),
        checked_earlier=batch.checked_earlier,
        changes=tuple(changes),
        unchecked=unchecked,
        seconds=time.perf_counter() - started,
    )

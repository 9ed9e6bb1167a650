"""convert and verify."""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dask.delayed import Delayed
from numpy.typing import ArrayLike

from qem_dask.api.acquisition_job import Job
from qem_dask.api.originals import file_behind, is_path, open_original, source_of
from qem_dask.archive.deleting import Deletion
from qem_dask.archive.neighbours import Neighbours
from qem_dask.archive.removal import interrupted
from qem_dask.backends import check_backend_name
from qem_dask.conversion import delayed, folders
from qem_dask.conversion.existing import clear_abandoned_claim, existing_report, remember, was_just_published
from qem_dask.conversion.graph import convert_source
from qem_dask.conversion.plan import Options
from qem_dask.conversion.unfinished import parts_of
from qem_dask.errors import UsageError
from qem_dask.execution.run import start_run
from qem_dask.metadata.selection import AxesLike, PairLike, ScanShapeLike, parse_overrides, parse_selection
from qem_dask.reports import BatchReport, ConversionReport, VerificationReport
from qem_dask.sources import is_folder_of_scans
from qem_dask.sources.qem import open_header
from qem_dask.storage.files import SourceFile
from qem_dask.storage.paths import PathLike, as_path
from qem_dask.verification.comparison import verify_file


def convert(
    source: Any,
    out: PathLike | None = None,
    *,
    scan_shape: ScanShapeLike | None = None,
    axes: AxesLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    mask: PathLike | ArrayLike | None = None,
    allow_incomplete: bool = False,
    voltage_kv: float | None = None,
    semiangle_mrad: float | None = None,
    scan_sampling_a: PairLike | None = None,
    detector_sampling_mrad: PairLike | None = None,
    rotation_deg: float | None = None,
    mirrored: bool | None = None,
    codec: str = "standard",
    narrow: bool = False,
    source_hashes: bool = False,
    verify: bool = False,
    via_hdf5: bool = False,
    parity: bool = False,
    dry: bool = False,
    delete_source: bool = False,
    patience: float = 60,
    older_than: float | None = None,
    overwrite: bool = False,
    keep_folder_names: bool = False,
    skip_larger: bool = False,
    profile: bool = False,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> ConversionReport | BatchReport:
    """Convert an acquisition to .qem. The keywords mirror the command line's flags.

    `source` is a scan's file, or a NumPy, Zarr, xarray or Dask array; the result is a `ConversionReport`.
    For a folder or a list of paths it is a `BatchReport`, which lists failures instead of raising them.

    `delete_source` verifies the copy, even one made earlier, and then removes the source's files. If anything
    is in doubt they stay, and the report's `not_deleted` says why. It waits until they have been quiet for
    `patience` seconds, and leaves those that are not `older_than` so many days.
    """
    selection = parse_selection(scan_shape, axes, dataset, channel, allow_incomplete, mask)
    options = Options(
        overrides=parse_overrides(
            voltage_kv, semiangle_mrad, scan_sampling_a, detector_sampling_mrad, rotation_deg, mirrored
        ),
        codec=codec,
        narrow=narrow,
        source_hashes=source_hashes,
        verify=verify or via_hdf5 or (delete_source and not dry),
        via_hdf5=via_hdf5,
        parity=parity or delete_source,
        dry=dry,
        overwrite=overwrite,
        skip_larger=skip_larger,
        profile=profile,
        protected=[as_path(given) for given in (mask, file_behind(source)) if is_path(given)],
    )
    running = partial(start_run, backend=backend, client=client, scheduler=scheduler, progress=progress)
    if older_than is not None and not delete_source:
        raise UsageError("--older-than says which sources to delete. Give --delete-source too.")
    deletion = Deletion(patience, older_than) if delete_source else None
    alone = Job(selection, options, deletion and replace(deletion, is_shape_given=scan_shape is not None))
    in_folder = Job(replace(selection, only_if_unrecorded=True), options, deletion, takes_own_name=True)

    if isinstance(source, folders.Item):  # from watch
        with running() as run:
            return in_folder.convert(run, source)
    if isinstance(source, list | tuple) or (is_path(source) and is_folder_of_scans(as_path(source))):
        paths = [as_path(path) for path in (source if isinstance(source, list | tuple) else [source])]
        target = None if out is None else as_path(out)
        items = folders.list_items(paths, target, keep_folder_names, may_be_empty=delete_source)
        if deletion:
            begun = {item.source: item for item in interrupted(paths, target)}
            items = list(({item.source: item for item in items} | begun).values())
            neighbours = Neighbours([item.source for item in items if item.is_scan])
            in_folder = replace(in_folder, deletion=replace(deletion, neighbours=neighbours))
        if len(paths) == 1 and not is_folder_of_scans(paths[0]):  # the flags can be meant for no other
            in_folder = replace(alone, takes_own_name=True)
        with running() as run:
            return folders.convert_items(run, items, in_folder.convert)

    started, named = time.perf_counter(), as_path(source) if is_path(source) else None
    if keep_folder_names and out is not None and named:
        folders.check_is_folder(as_path(out))
        out = os.path.join(out, named.parent.name, "")
    path = _output_path(named, out, dry=dry)
    if deletion:
        if not (named and path):
            raise UsageError(
                "An array has no files to delete. Pass its file's path, or leave out delete_source."
            )
        with running() as run:
            report = alone.convert(run, folders.Item(named, path))
        return replace(report, seconds=time.perf_counter() - started)
    opened = open_original(source, selection, client)
    if path and not dry:
        _make_folder_for(path, out, named)
        clear_abandoned_claim(path)
    with running(local=opened.reader.is_local) as run:
        if path and not (dry or overwrite) and was_just_published(path):
            report = existing_report(run, opened, path, options)
        else:
            report = convert_source(run, opened, path, options)
    return replace(report, seconds=time.perf_counter() - started)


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
) -> VerificationReport:
    """Compare every count of a .qem with its source, and raise `MismatchError` on a difference.

    The source may be another .qem. The file is read back from storage, unless `from_cache` accepts a
    copy in memory; the report then does not say `verified`. `via_hdf5` also decodes the whole source with
    h5py. `dataset` and `channel` default to those converted.
    """
    path = as_path(qem)
    opened = source_of(path, source, client, dataset, channel)
    with start_run(
        backend=backend, client=client, scheduler=scheduler, progress=progress, local=opened.reader.is_local
    ) as run:
        header = open_header(path)
        report = verify_file(run, path, opened, via_hdf5=via_hdf5, from_cache=from_cache)
        remember(run, report, header, opened)
    return report


def conversion_graph(
    source: Any,
    out: PathLike | None = None,
    *,
    scan_shape: ScanShapeLike | None = None,
    axes: AxesLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    codec: str = "standard",
    overwrite: bool = False,
    backend: str = "auto",
) -> Any:
    """A conversion as a `dask.delayed` value that computes to a `ConversionReport`.

    It is the graph that `convert` computes. After a failure it can be computed again, and resumes.
    """
    check_backend_name(backend)
    source = as_path(source) if is_path(source) else source
    selection = parse_selection(scan_shape, axes, dataset, channel)
    opened = open_original(source, selection, None)
    path = _output_path(opened.path, out, dry=False)
    assert path
    _make_folder_for(path, out, opened.path)
    return delayed.conversion_graph(opened, path, Options(codec=codec, overwrite=overwrite), backend)


def verification_graph(qem: Any, source: Any, *, via_hdf5: bool = False, backend: str = "auto") -> Any:
    """`verify` as a `dask.delayed` value that computes to a `VerificationReport`.

    `qem` is a file, or a `conversion_graph`, whose output is then verified once it is published.
    """
    check_backend_name(backend)
    reopen = partial(source_of, source=as_path(source) if is_path(source) else source)
    named_alike = parts_of(as_path(source)) if is_path(source) else []
    files = [SourceFile.at(path) for path in named_alike if path.is_file()]
    copy = qem if isinstance(qem, Delayed) else as_path(qem)
    return delayed.verification_graph(copy, reopen, files, backend, via_hdf5=via_hdf5)


def _output_path(source: Path | None, out: PathLike | None, *, dry: bool) -> Path | None:
    is_folder = out is not None and (os.path.isdir(as_path(out)) or os.fspath(out).endswith(("/", os.sep)))
    if out is not None and not is_folder:
        return as_path(out)
    if source:
        return folders.default_output(source, None if out is None else as_path(out))
    if not dry:
        raise UsageError("An array has no name to give its output. Pass out, a file name ending in .qem.")
    return None


def _make_folder_for(path: Path, out: PathLike | None, source: Path | None) -> None:
    """Only if `out` names that folder. One that is missing above a file's name may be a slip."""
    if out is not None and as_path(out) != path:
        folders.make_folder(path.parent, source.parent if source else None)

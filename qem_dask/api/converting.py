"""`convert` and its graph: from what the user passes to an open source and an output."""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

from numpy.typing import ArrayLike

from qem_dask.api.options import with_shared_options
from qem_dask.backends import check_backend_name
from qem_dask.conversion import delayed, folders
from qem_dask.conversion.existing import existing_report
from qem_dask.conversion.graph import convert_source
from qem_dask.conversion.journal import clear_abandoned_claim, was_just_published
from qem_dask.conversion.plan import Options, default_output
from qem_dask.conversion.series import convert_series, existing_series
from qem_dask.errors import SourceError, UsageError
from qem_dask.execution.run import active_client, start_run
from qem_dask.format.envelope import MAGIC
from qem_dask.metadata.selection import (
    AxesLike,
    PairLike,
    ScanShapeLike,
    Selection,
    parse_overrides,
    parse_selection,
)
from qem_dask.reports.batch import BatchReport
from qem_dask.reports.converting import ConversionReport
from qem_dask.sources import family_of, is_folder_of_scans, open_source
from qem_dask.sources.arrays import open_array
from qem_dask.sources.parts import first_parts
from qem_dask.sources.source import Source
from qem_dask.storage.files import PathLike, as_path, starts_with


@with_shared_options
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
    skip_frames: int = 0,
    voltage_kv: float | None = None,
    semiangle_mrad: float | None = None,
    scan_sampling_a: PairLike | None = None,
    detector_sampling_mrad: PairLike | None = None,
    rotation_deg: float | None = None,
    mirrored: bool | None = None,
    codec: str = "auto",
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
    copy_other_files: bool = False,
    skip_larger: bool = False,
    profile: bool = False,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> ConversionReport | BatchReport[ConversionReport]:
    """Convert scans, or folders of them, to .qem.

    Delete an original only when its report says both verified and complete. A source that holds several
    scans, NAME, becomes a series: NAME_0000.qem, NAME_0001.qem and so on.

    Parameters
    ----------
    source
        A Dectris _master.h5, another detector's or program's file, or a folder. With several scans, one that
        fails does not stop the others. In Python, also a list of paths, or a NumPy, Zarr, xarray or Dask
        array.
    out : PATH
        The file to write, or a folder: for one scan, a folder that exists or ends in /. By default each .qem
        goes beside its source.
    narrow
        Store counts as uint8 if they all fit. They still read as the source's type.
    source_hashes
        Record the SHA-256 of every source file.
    parity
        Also write NAME.qem.parity, as `protect` does. In a folder, files converted earlier get parity too.
    dry
        Report the exact size, and write nothing.
    delete_source
        Verify the copy, even one made earlier, and then remove the source's files. If anything is in doubt
        the files stay, and the report says why. Implies `parity`. With `dry`, only lists the files.
    patience : SECONDS
        Delete a source only once its files have been unchanged for this long.
    older_than : DAYS
        Delete only sources that are older than this. Newer ones are still converted and verified.
    keep_folder_names
        Put the scans of a folder called monday into monday below `out`, not into `out` itself.
    copy_other_files
        Also copy a folder's notes, images and all else that no .qem holds, verified and with their dates.
        They are never deleted. If one has changed, its earlier copy stays as NAME~2.
    skip_larger
        Decline a result that is larger than its source.
    profile
        Report when each stage was busy, and which stage limits the run.

    Returns
    -------
    ConversionReport or BatchReport
        A folder or a list gives a `BatchReport`, which lists failures instead of raising them. A series
        has one report, with those of its files as `parts`.

    Examples
    --------
    >>> report = qem_dask.convert("scans/standard_master.h5", "copy.qem", verify=True)
    >>> report.verified and report.complete
    True
    >>> qem_dask.convert("scans", "archive/", codec="compact").failures
    ()
    """
    selection = parse_selection(scan_shape, axes, dataset, channel, allow_incomplete, mask, skip_frames)
    selection = replace(selection, as_series=channel is None)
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
        protected=[as_path(given) for given in (mask, _file_behind(source)) if is_path(given)],
    )
    running = partial(start_run, backend=backend, client=client, scheduler=scheduler, progress=progress)
    if older_than is not None and not delete_source:
        raise UsageError("--older-than says which sources to delete. Give --delete-source too.")
    is_list = isinstance(source, list | tuple)  # or an item, from watch
    is_several = is_list or (is_path(source) and is_folder_of_scans(as_path(source)))
    if is_several or delete_source:  # imported only here, so that a plain conversion starts sooner
        from qem_dask.api.acquisition_job import AcquisitionJob, convert_several
        from qem_dask.archive.deleting import DeletionPolicy

        deletion = DeletionPolicy(patience, older_than) if delete_source else None
        job = AcquisitionJob(open_original, selection, options, deletion)
        if isinstance(source, folders.Item):
            with running() as run:
                return job.in_folder().convert(run, source)
        if is_several:
            paths = [as_path(path) for path in (source if is_list else [source])]
            target = None if out is None else as_path(out)
            return convert_several(running, job, paths, target, keep_folder_names, copy_other_files)

    # One file, or an array. A path that leads nowhere may be an unmounted folder, and is refused as missing.
    if copy_other_files and (not is_path(source) or as_path(source).exists()):
        raise UsageError("--copy-other-files is for a folder. Give the scan's folder, or leave the flag out.")
    started = time.perf_counter()
    source_path = as_path(source) if is_path(source) else None
    if keep_folder_names and out is not None and source_path:
        folders.check_is_folder(as_path(out))
        out = os.path.join(out, source_path.parent.name, "")
    path = _output_path(source_path, out, dry=dry)
    if delete_source:
        if not (source_path and path):
            raise UsageError(
                "An array has no files to delete. Pass its file's path, or leave out delete_source."
            )
        item = folders.Item(family_of(source_path).main_file(source_path), path)
        with running() as run:
            report = job.alone().convert(run, item)
        return replace(report, seconds=time.perf_counter() - started)
    opened = open_original(source, selection, client)
    if path and not dry:
        _make_folder_for(path, out, source_path)
        clear_abandoned_claim(path)
    with running(local=opened.reader.is_local) as run:
        if opened.series:
            firsts = first_parts(path) if path and source_path else []
            earlier = existing_series(run, opened.series, firsts[0], options) if firsts else None
            report = earlier or convert_series(run, opened.series, path, options)
        elif path and not (dry or overwrite) and was_just_published(path):
            report = existing_report(run, opened, path, options)
        else:
            report = convert_source(run, opened, path, options)
    return replace(report, seconds=time.perf_counter() - started)


@with_shared_options
def conversion_graph(
    source: Any,
    out: PathLike | None = None,
    *,
    scan_shape: ScanShapeLike | None = None,
    axes: AxesLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    codec: str = "auto",
    overwrite: bool = False,
    backend: str = "auto",
) -> Any:
    """Return the graph that `convert` computes, to be computed with other Dask work.

    Build the graph while your cluster's client is the default one, so that the workers are checked and one is
    chosen to write. After a failure, compute the graph again: the conversion resumes.

    Parameters
    ----------
    source
        One scan: a file, or a NumPy, Zarr, xarray or Dask array.
    out
        The file to write, or a folder that exists or ends in /. By default the .qem goes beside its source.

    Returns
    -------
    dask.delayed.Delayed
        A value that computes to a `ConversionReport`. No .qem is written until then.

    Examples
    --------
    >>> graph = qem_dask.conversion_graph("scans/standard_master.h5", "copy.qem")
    >>> graph.compute().status
    'converted'
    """
    check_backend_name(backend)
    source = as_path(source) if is_path(source) else source
    selection = parse_selection(scan_shape, axes, dataset, channel)
    opened = open_original(source, selection, None)
    path = _output_path(opened.path, out, dry=False)
    assert path
    _make_folder_for(path, out, opened.path)
    return delayed.conversion_graph(opened, path, Options(codec=codec, overwrite=overwrite), backend)


# Where the output goes


def _output_path(source: Path | None, out: PathLike | None, *, dry: bool) -> Path | None:
    """Return the path of the .qem. A dry run of an array may have none."""
    is_folder = out is not None and (os.path.isdir(as_path(out)) or os.fspath(out).endswith(("/", os.sep)))
    if out is not None and not is_folder:
        return as_path(out)
    if source:
        return default_output(source, None if out is None else as_path(out))
    if not dry:
        raise UsageError("An array has no name to give its output. Pass out, a file name ending in .qem.")
    return None


def _make_folder_for(path: Path, out: PathLike | None, source: Path | None) -> None:
    """Make the output's folder, if `out` names a folder. A missing folder in a file's name may be a typo."""
    if out is not None and as_path(out) != path:
        folders.make_folder(path.parent, source.parent if source else None)


# Opening what the user gives as a source: a file or an array


def is_path(value: object) -> TypeGuard[PathLike]:
    return isinstance(value, str | os.PathLike)


def _file_behind(array: Any) -> object:
    """Return the path that a memory map or an array of h5py, Zarr or xarray reads from, or else None."""
    store, encoding = getattr(array, "store", None), getattr(array, "encoding", None)
    candidates = (
        getattr(getattr(array, "file", array), "filename", None),
        getattr(store, "root", getattr(store, "path", None)),
        encoding.get("source") if isinstance(encoding, dict) else None,
    )
    return next((each for each in candidates if is_path(each) and os.path.exists(each)), None)


def open_original(source: Any, selection: Selection, client: Any = None) -> Source:
    """Open a file or an array that is to be converted. A .qem is refused."""
    if is_path(source) and starts_with(as_path(source), MAGIC):
        raise SourceError(f"{as_path(source)} is a .qem already. To rewrite it, use export.")
    return open_given(source, selection, client)


def open_given(source: Any, selection: Selection, client: Any) -> Source:
    """Open a file or an array."""
    if is_path(source):
        return open_source(as_path(source), selection)
    from qem_dask.api.scan import Scan  # with all of analysis, which a file does not need

    if isinstance(source, Scan):
        raise UsageError(
            f"As an array, the scan of {source.path} would lose its mask and calibration. "
            "Pass that path, or use scan.save."
        )
    # A Dask array is computed piece by piece: on the user's cluster if there is one.
    scheduler = client or active_client() or "synchronous"
    return open_array(source, selection, lambda piece: piece.compute(scheduler=scheduler))

"""convert and verify."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from dask.delayed import Delayed
from numpy.typing import ArrayLike

from qem_dask.archive import deleting
from qem_dask.backends import check_backend_name
from qem_dask.cluster.connecting import active_client
from qem_dask.cluster.run import Run, start_run
from qem_dask.errors import DamagedFileError, MismatchError, OutputError, SourceError, UsageError
from qem_dask.format.document import Description
from qem_dask.format.envelope import MAGIC
from qem_dask.pipeline import folders, graphs
from qem_dask.pipeline.convert import convert_source
from qem_dask.pipeline.existing import clear_abandoned_claim, existing_report, was_just_published
from qem_dask.pipeline.plan import Options
from qem_dask.pipeline.replacing import (
    KEEP_APART,
    check_replaceable,
    holds_counts_of,
    refuse_anothers,
    replacing_advice,
)
from qem_dask.pipeline.unfinished import parts_of, still_being_written, writer_of
from qem_dask.pipeline.verify import verify_file
from qem_dask.reports import BatchReport, ConversionReport, VerificationReport
from qem_dask.scan import Scan
from qem_dask.sources import family_of, is_folder_of_scans, open_source
from qem_dask.sources.arrays import open_array
from qem_dask.sources.options import (
    AxesLike,
    PairLike,
    PathLike,
    ScanShapeLike,
    Selection,
    ShapeMismatchError,
    as_path,
    parse_overrides,
    parse_selection,
    recorded_selection,
)
from qem_dask.sources.qem import open_header
from qem_dask.sources.raw import RawSource
from qem_dask.sources.scout import LibraryCrashError
from qem_dask.sources.source import Source, starts_with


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
    overwrite: bool = False,
    keep_folder_names: bool = False,
    skip_larger: bool = False,
    every_host_writes: bool = False,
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
    is in doubt they stay, and the report's `not_deleted` says why.
    """
    selection = parse_selection(scan_shape, axes, dataset, channel, allow_incomplete, mask)
    mapped_file = source.filename if isinstance(source, np.memmap) else None
    options = Options(
        overrides=parse_overrides(
            voltage_kv, semiangle_mrad, scan_sampling_a, detector_sampling_mrad, rotation_deg, mirrored
        ),
        codec=codec,
        narrow=narrow,
        source_hashes=source_hashes,
        verify=verify or via_hdf5 or (delete_source and not dry),
        via_hdf5=via_hdf5,
        parity=parity,
        dry=dry,
        overwrite=overwrite,
        skip_larger=skip_larger,
        every_host_writes=every_host_writes,
        profile=profile,
        protected=[as_path(given) for given in (mask, mapped_file) if _is_path(given)],
    )
    running = partial(start_run, backend=backend, client=client, scheduler=scheduler, progress=progress)
    job = _Job(selection, options, delete_source, replaces_equal_counts_only=delete_source)

    if isinstance(source, folders.Item):  # from watch
        with running() as run:
            return replace(job, replaces_equal_counts_only=True).convert(run, source)
    if isinstance(source, list | tuple) or (_is_path(source) and is_folder_of_scans(as_path(source))):
        paths = [as_path(path) for path in (source if isinstance(source, list | tuple) else [source])]
        target = None if out is None else as_path(out)
        items = folders.list_items(paths, target, keep_folder_names, may_be_empty=delete_source)
        if delete_source:
            begun = {item.source: item for item in deleting.interrupted(paths, target)}
            items = list(({item.source: item for item in items} | begun).values())
        job = replace(job, sources=[item.source for item in items if item.is_scan])
        with running() as run:
            return folders.convert_items(run, items, job.convert)

    started, named = time.perf_counter(), as_path(source) if _is_path(source) else None
    if keep_folder_names and out is not None and named:
        folders.check_is_folder(as_path(out))
        out = os.path.join(out, named.parent.name, "")
    path = _output_path(named, out, dry=dry)
    if named and path and delete_source:
        with running() as run:
            return replace(job.convert(run, folders.Item(named, path)), seconds=time.perf_counter() - started)
    if delete_source:
        raise UsageError("An array has no files to delete. Pass its file's path, or leave out delete_source.")
    if named and path:
        deleting.refuse_half_deleted(folders.Item(named, path))
    opened = _open_original(source, selection, client)
    if path and not dry:
        _make_folder_for(path, out, named)
        clear_abandoned_claim(path)
    with running(local=opened.reader.is_local) as run:
        if path and not (dry or overwrite) and was_just_published(path):
            report = existing_report(run, opened, path, options)
        else:
            if path and opened.path and isinstance(opened, RawSource) and not (dry or overwrite):
                refuse_anothers(path, opened.path, opened.fingerprint)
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
    copy in memory. `via_hdf5` also decodes the whole source with h5py. `dataset` and `channel` default to
    those converted.
    """
    path = as_path(qem)
    opened = _source_of(path, source, client, dataset, channel)
    with start_run(
        backend=backend, client=client, scheduler=scheduler, progress=progress, local=opened.reader.is_local
    ) as run:
        return verify_file(run, path, opened, via_hdf5=via_hdf5, from_cache=from_cache)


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

    Unlike `convert`, it does not bound memory or resume, and every worker writes to the output.
    It can be computed again after a failure.
    """
    check_backend_name(backend)
    source = as_path(source) if _is_path(source) else source
    selection = parse_selection(scan_shape, axes, dataset, channel)
    opened = _open_original(source, selection, None)
    path = _output_path(opened.path, out, dry=False)
    assert path
    _make_folder_for(path, out, opened.path)
    reopen = partial(open_source, source, selection) if opened.path else lambda: opened
    return graphs.conversion_graph(reopen, path, Options(codec=codec, overwrite=overwrite), backend)


def verification_graph(qem: Any, source: Any, *, via_hdf5: bool = False, backend: str = "auto") -> Any:
    """`verify` as a `dask.delayed` value that computes to a `VerificationReport`.

    `qem` is a file, or a `conversion_graph`, whose output is then verified once it is published.
    """
    check_backend_name(backend)
    reopen = partial(_source_of, source=as_path(source) if _is_path(source) else source)
    return graphs.verification_graph(
        qem if isinstance(qem, Delayed) else as_path(qem), reopen, backend, via_hdf5=via_hdf5
    )


def _is_path(value: object) -> TypeGuard[PathLike]:
    return isinstance(value, str | os.PathLike)


def _open_original(source: Any, selection: Selection, client: Any) -> Source:
    if _is_path(source) and starts_with(as_path(source), MAGIC):
        raise SourceError(f"{as_path(source)} is a .qem already. To rewrite it, use export.")
    return _open_source(source, selection, client)


def _open_source(source: Any, selection: Selection, client: Any) -> Source:
    if _is_path(source):
        return open_source(as_path(source), selection)
    if isinstance(source, Scan):
        raise UsageError(
            f"As an array, the scan of {source.path} would lose its mask and calibration. "
            "Pass that path, or use scan.save."
        )
    # A Dask array is computed piece by piece: on the user's cluster if there is one.
    scheduler = client or active_client() or "synchronous"
    return open_array(source, selection, lambda piece: piece.compute(scheduler=scheduler))


def _source_of(
    path: Path, source: Any, client: Any = None, dataset: str | None = None, channel: str | int | None = None
) -> Source:
    """The source, opened as it was when `path` was converted."""
    selection = recorded_selection(open_header(path), path)
    selection = replace(
        selection,
        dataset=dataset or selection.dataset,
        channel=selection.channel if channel is None else channel,
        is_recorded=dataset is None and channel is None,
    )
    try:
        return _open_source(
            source,
            selection
            if _is_path(source)
            else replace(selection, dataset=None, mask=None, channel=_series_channel(source, selection)),
            client,
        )
    except ShapeMismatchError as error:
        raise error.against(path) from None


def _series_channel(array: Any, selection: Selection) -> str | int | None:
    """An array that stands for a file's scan has no channels, though the file had."""
    has_channels = getattr(array, "ndim", 0) > 4 or "channel" in (selection.axes or "")
    return selection.channel if has_channels else None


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


@dataclass(frozen=True)
class _Job:
    """What is done to each acquisition where its copy may be there already."""

    selection: Selection
    options: Options
    delete_source: bool
    # Where sources go, a name is free for another scan, and the output is the earlier one's only copy.
    replaces_equal_counts_only: bool
    sources: Sequence[Path] = ()  # of the whole run

    def convert(self, run: Run, item: folders.Item) -> ConversionReport:
        if not self.delete_source:
            deleting.refuse_half_deleted(item)
            return self._copy(run, item)[0]
        if finished := deleting.finish_deleting(run, item, dry=self.options.dry):
            return finished
        report, source = self._copy(run, item)
        if not isinstance(source, RawSource):
            raise SourceError(f"{item.source} is a .qem already. To rewrite it, use export.")
        return deleting.delete_source(run, report, source, self.selection, self.sources)

    def _copy(self, run: Run, item: folders.Item) -> tuple[ConversionReport, Source]:
        selection, options = self.selection, self.options
        if not options.dry:
            clear_abandoned_claim(item.output)
        is_done = os.path.exists(item.output) and not (options.overwrite or options.dry)
        # What the scout refuses is never opened here. But a copy that is done may have had other options.
        try:
            for _ in family_of(item.source).rehearse(item.source, selection, options.verify or not is_done):
                run.cluster.check_running()
        except SourceError as error:
            if not is_done or isinstance(error, LibraryCrashError):
                raise
        if is_done:
            return self._kept(run, item)
        if selection.allow_incomplete and (writer := writer_of(parts_of(item.source))):
            raise still_being_written(item.source, writer)
        source = _open_original(item.source, selection, None)
        if not options.dry:
            folders.make_folder(item.output.parent, item.source.parent)
            # A file that appears later has not been checked.
            options = replace(options, overwrite=options.overwrite and os.path.lexists(item.output))
            check_replaceable(run, item.output, item.source)
            if options.overwrite and self.replaces_equal_counts_only:
                _check_equal_counts(run, item)
        return convert_source(run, source, item.output, options), source

    def _kept(self, run: Run, item: folders.Item) -> tuple[ConversionReport, Source]:
        try:
            source = _source_again(item, self.selection)
            return existing_report(run, source, item.output, self.options), source
        except (MismatchError, DamagedFileError, SourceError) as error:
            check_replaceable(run, item.output, item.source)
            if not isinstance(error, SourceError):
                error.add_note(
                    "This output was there already, and may be an earlier scan's only copy. To keep both, "
                    "rename it or choose another --out."
                )
                if not self.replaces_equal_counts_only:
                    error.add_note(f"{replacing_advice(item.output)}.")
            raise


def _check_equal_counts(run: Run, item: folders.Item) -> None:
    with suppress(DamagedFileError):
        if holds_counts_of(run, item.output, item.source):
            return
    raise OutputError(
        f"{item.output} does not hold the counts of {item.source}, and may be an earlier scan's only copy, "
        f"so it stays. {KEEP_APART} If you no longer need it, move it away."
    )


def _source_again(item: folders.Item, selection: Selection) -> Source:
    """As it was converted, unless this run asks for other frames or flags. An amended shape holds."""
    if not selection.chooses_frames:
        return _source_of(item.output, item.source)
    source, header = open_source(item.source, selection), open_header(item.output)
    if list(source.shape[:2]) not in Description.of(header).earlier("scan_shape"):
        return source
    amended = recorded_selection(header, item.output).scan_shape
    return open_source(item.source, replace(selection, scan_shape=amended))

"""`export` and `preview`: the functions that write a scan out in another form."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qem_dask.analysis.derivation import CropLike, Derivation
from qem_dask.analysis.history import flyback_positions
from qem_dask.api import opening
from qem_dask.api.options import with_shared_options
from qem_dask.api.scan import Scan
from qem_dask.archive.salvaging import open_salvaged
from qem_dask.conversion.graph import save_source
from qem_dask.conversion.plan import Options
from qem_dask.errors import OutputError, UsageError
from qem_dask.execution.run import Run, start_run
from qem_dask.exports.embedded import ARCHIVE_ENDING, embedded_archive
from qem_dask.exports.hdf5_arrays import emd_group, hspy_group
from qem_dask.exports.streaming import Export
from qem_dask.exports.zarr_array import choose_format
from qem_dask.metadata.selection import AxesLike, ScanShapeLike
from qem_dask.reports import ExportReport
from qem_dask.sources.hdf5.dectris import MASTER_ENDING
from qem_dask.sources.source import Source
from qem_dask.storage.files import PathLike, as_path
from qem_dask.storage.output import Output, write_whole
from qem_dask.storage.system import bytes_in
from qem_dask.storage.urls import is_url
from qem_dask.util.text import listed, warn_user

_FORMATS = {
    ".zarr": "zarr",
    ".npy": "npy",
    MASTER_ENDING: "dectris-hdf5",
    ".hspy": "hspy",
    ".emd": "emd",
    ".qem": "qem",
    ARCHIVE_ENDING: "embedded-files",
}
_DESCRIBERS = {"hspy": hspy_group, "emd": emd_group}
_ADDED_BY_A_PACKAGE = 2  # NumPy's `isbuiltin` for types such as float8


@with_shared_options
def export(
    qem: PathLike,
    dest: PathLike,
    *,
    codec: str | None = None,
    zarr_format: int | None = None,
    crop: CropLike | None = None,
    bin: int = 1,
    fill: str | None = None,
    align: bool = False,
    verify: bool = False,
    salvage: bool = False,
    overwrite: bool = False,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> ExportReport:
    """Write a .qem out for HyperSpy, py4DSTEM or another program.

    `fill`, `align`, `crop` and `bin` make a derived scan, in that order. A derived scan is never complete, so
    keep the file that it came from.

    Parameters
    ----------
    qem
        The scan to write out. The folder of a series, or a source with several scans, gives an output for
        each scan, such as NAME_0000.hspy for NAME.hspy.
    dest
        The output, which appears only when it is whole. Its ending chooses the format: .hspy (HyperSpy), .emd
        (py4DSTEM), .zarr, _master.h5 (Dectris), .npy or .qem; or _embedded.zip for the detector's settings
        files alone.
    codec : NAME
        For a .qem: standard, compact or auto. The default, auto, keeps the codec of `qem`. Only what is
        derived from a compact scan becomes standard, if that is no larger than `qem`.
    zarr_format : N
        For a .zarr: 2 or 3. By default 3, if the installed zarr can write it.
    crop : RANGES
        Keep these scan rows, scan columns, detector rows and detector columns, as in 0:64,:,32:160.
        In Python, also a tuple of slices.
    bin : N
        Sum squares of N x N detector pixels.
    fill : METHOD
        Replace flagged and hot pixels: median takes that of the nearest good pixels, and zero takes 0.
    align
        Take descan out of the frames, by whole pixels.
    salvage
        Of a damaged file, write all that is undamaged, and zeros for the rest. The report lists what is lost.

    Returns
    -------
    ExportReport
        The files that were written, and whether they were verified.

    Examples
    --------
    >>> qem_dask.export("scans/standard.qem", "binned.npy", crop=np.s_[:8, :8], bin=2).format
    'npy'
    >>> np.load("binned.npy").shape
    (8, 8, 96, 96)
    """
    started = time.perf_counter()
    output = Output(as_path(dest), overwrite)
    ending = next(filter(output.path.name.endswith, _FORMATS), None)
    if ending is None:
        raise UsageError(f"Cannot tell the format of {output.path}. End its name in {', '.join(_FORMATS)}.")
    kind = _FORMATS[ending]
    if (codec is not None and kind != "qem") or (zarr_format is not None and kind != "zarr"):
        raise UsageError(
            "--codec is for a .qem and --zarr-format for a .zarr. Leave out the one that does not apply."
        )
    is_derived = crop is not None or bin != 1 or fill is not None or align
    if salvage and is_derived:
        raise UsageError("--salvage takes the whole scan. Salvage it as a .qem, then crop, bin or fill that.")
    if kind == "embedded-files" and is_derived:
        raise UsageError(f"{output.path} gets no frames, so leave out --crop, --bin, --fill and --align.")
    running = partial(start_run, backend=backend, client=client, scheduler=scheduler, progress=progress)
    write = partial(_write, running, kind, Options(codec=codec or "auto", verify=verify), zarr_format)
    if salvage:
        salvaged = open_salvaged(as_path(qem), as_qem=kind == "qem", progress=progress)
        report = salvaged.added_to(write(salvaged.source, None, output))
    else:
        scans = opening.open([qem], backend=backend)[: 1 if kind == "embedded-files" else None]
        reports = []
        for index, whole in enumerate(scans):
            scan = whole.derive(crop=crop, bin=bin, fill=fill, align=align)
            name = f"{output.path.name.removesuffix(ending)}_{index:04}{ending}"
            own = replace(output, path=output.path.with_name(name)) if len(scans) > 1 else output
            reports.append(write(scan._source_to_save(), scan, own))
        report = _joined(reports)
        if report.flyback_columns:
            better = _crop_without(report.flyback_columns, scans[0]._source, crop)
            report = replace(report, crop_without_flyback=better)
    source = report.source if is_url(qem) else Path(report.source)
    return replace(report, source=source, seconds=time.perf_counter() - started)


def _write(
    running: Callable[[], AbstractContextManager[Run]],
    kind: str,
    options: Options,
    zarr_format: int | None,
    source: Source,
    scan: Scan | None,
    output: Output,
) -> ExportReport:
    """Write one scan in the format `kind`. A salvaged source has no `scan`."""
    if kind not in ("qem", "embedded-files") and source.dtype.isbuiltin == _ADDED_BY_A_PACKAGE:
        raise OutputError(
            f"Cannot write {output.path}: its format has no type for {source.dtype} values. "
            "Open the scan in Python, and convert the values there."
        )
    originals = [*source.originals, *filter(source.was_converted_from, [output.path])]
    output.check(originals, replaceable=kind not in ("dectris-hdf5", *_DESCRIBERS))
    output = output.made_from(file.path for file in source.files)
    files = [output.path]
    compared, standard_bytes = 0, None
    with running() as run:
        if kind == "qem":
            saved = save_source(run, source, output.path, replace(options, overwrite=output.overwrite))
            compared, verified, standard_bytes = saved.counts_compared, saved.verified, saved.standard_bytes
        elif kind == "embedded-files":
            archive = embedded_archive(source.description_of_copy(), source.name)
            verified = write_whole(output, archive, verify=options.verify)
        else:
            job = Export(run, source, output, verify=options.verify)
            if kind == "zarr":
                files = job.zarr(choose_format(zarr_format))
            elif kind == "npy":
                files = job.npy()
            elif kind in _DESCRIBERS:
                failure = f"{output.path} has no origin at the direct beam"
                origin = None if scan is None else scan._origin(failure)
                files = job.hdf5(partial(_DESCRIBERS[kind], origin=origin))
            else:
                files = job.dectris()
            compared, verified = job.counts_compared, job.verified
    with output.writing():
        if kind != "qem" and (others := output.partials()):  # no lock says that their run is over
            warn_user(f"An export may have left {listed(others)}. Delete that once no run is writing it.")
    # A .qem keeps the record of its flyback frames, so they stay out of its images.
    has_flyback = kind not in ("qem", "embedded-files") and flyback_positions(source).any(axis=0)
    return ExportReport(
        source=source.name,
        output=output.path,
        format=kind,
        files=tuple(files),
        output_bytes=bytes_in(files),
        seconds=0,
        verified=verified,
        counts_compared=compared,
        standard_bytes=standard_bytes,
        flyback_columns=tuple(np.flatnonzero(has_flyback).tolist()),
    )


def _crop_without(columns: tuple[int, ...], whole: Source, crop: CropLike | None) -> str | None:
    """Narrow a crop by these columns of its result. Returns None unless they lie at its sides."""
    derivation = Derivation.of(whole, crop, 1, None)
    rows, given, *detector = derivation.crop
    kept = [index for index in range(len(given)) if index not in columns]
    if not kept or kept[-1] - kept[0] >= len(kept):
        return None
    return replace(derivation, crop=(rows, given[kept[0] : kept[-1] + 1], *detector)).crop_text


def _joined(reports: list[ExportReport]) -> ExportReport:
    """Make one report of those of a series' scans."""
    return replace(
        reports[0],
        files=tuple(file for each in reports for file in each.files),
        scans=len(reports),
        output_bytes=sum(each.output_bytes for each in reports),
        verified=all(each.verified for each in reports),
        counts_compared=sum(each.counts_compared for each in reports),
        standard_bytes=sum(each.standard_bytes or 0 for each in reports) or None,
    )


@with_shared_options
def preview(
    path: PathLike,
    out: PathLike,
    *,
    scan_shape: ScanShapeLike | None = None,
    axes: AxesLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    overwrite: bool = False,
    backend: str = "auto",
) -> Path:
    """Draw the mean pattern and three images as a PNG.

    The images are bright field, dark field and centre of mass. Calibrated axes get scale bars, which measure
    along a row. Values that are not numbers are teal.

    Parameters
    ----------
    path
        A .qem or an original. Of a source or a folder with a series, the first scan is drawn.
    out : PNG
        The picture to write.

    Returns
    -------
    Path
        Where the picture is.

    Examples
    --------
    >>> qem_dask.preview("scans/standard.qem", "standard.png").name
    'standard.png'
    """
    from qem_dask.viewer.preview import draw_preview

    output = Output(as_path(out), overwrite)
    if output.path.suffix.lower() != ".png":
        raise UsageError(
            f"A preview is a PNG, so it cannot be written as {output.path}. End its name in .png."
        )
    choices = {"scan_shape": scan_shape, "axes": axes, "dataset": dataset, "channel": channel}
    scan = opening.open([path], backend=backend, **choices)[0]
    files = [file.path for file in scan._source.files]
    output.check(files)
    write_whole(output.made_from(files), draw_preview(scan))
    return output.path

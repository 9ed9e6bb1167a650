"""`export` and `preview`: the functions that write a scan out in another form."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qem_dask.analysis.derivation import CropLike, Derivation
from qem_dask.analysis.history import flyback_positions
from qem_dask.api import opening
from qem_dask.api.options import with_shared_options
from qem_dask.api.scan import Scan
from qem_dask.archive.amending import reencode_file
from qem_dask.archive.finding import (
    ArchivedFile,
    are_several,
    as_list,
    file_itself,
    files_to_change,
    holds_several_scans,
    mirrored,
    series_once,
)
from qem_dask.archive.repairing import judging_damage
from qem_dask.archive.salvaging import open_salvaged
from qem_dask.codecs.base import AUTO, check_choice
from qem_dask.conversion.folders import make_folder
from qem_dask.conversion.graph import save_source
from qem_dask.conversion.plan import Options
from qem_dask.conversion.unfinished import parts_of
from qem_dask.errors import OutputError, UsageError
from qem_dask.execution.batch import run_batch
from qem_dask.execution.checkpoint import Checkpoint, stamp_of
from qem_dask.execution.run import Run, start_run
from qem_dask.exports.embedded import ARCHIVE_ENDING, embedded_archive
from qem_dask.exports.existing import compare_export, earlier_export
from qem_dask.exports.hdf5_arrays import emd_group, hspy_group
from qem_dask.exports.streaming import Export
from qem_dask.exports.zarr_array import choose_format
from qem_dask.metadata.selection import AxesLike, ScanShapeLike
from qem_dask.reports.batch import BatchReport
from qem_dask.reports.exporting import ExportReport
from qem_dask.sources.hdf5.dectris import MASTER_ENDING
from qem_dask.sources.source import Source
from qem_dask.storage.files import PathLike, SourceFile, as_location, as_path, reading
from qem_dask.storage.output import Output, write_whole
from qem_dask.storage.readback import FromStorage
from qem_dask.storage.system import bytes_in
from qem_dask.storage.urls import Url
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
    qem: PathLike | Sequence[PathLike],
    dest: PathLike,
    *,
    format: str | None = None,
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
) -> ExportReport | BatchReport[ExportReport]:
    """Write .qem files out for HyperSpy, py4DSTEM or another program.

    `fill`, `align`, `crop` and `bin` make a derived scan, in that order. A derived scan is never complete, so
    keep the file that it came from.

    A folder is mirrored in `dest`, and a second run keeps each output that it finds equal. A folder that is
    its own `dest` is re-encoded in place, with `codec`: each file is verified before it replaces the old one,
    and keeps its parity and all that it says.

    Parameters
    ----------
    qem
        The scan to write out, or a folder of them. A series gives an output for each scan, such as
        NAME_0000.hspy for NAME.hspy. In Python, also a list of paths.
    dest
        The output, which appears only when it is whole, or a folder for the outputs. A file's ending chooses
        the format: .hspy (HyperSpy), .emd (py4DSTEM), .zarr, _master.h5 (Dectris), .npy or .qem; or
        _embedded.zip for the detector's settings files alone.
    format : NAME
        The format of the outputs in a folder: hspy, emd, zarr, dectris-hdf5, npy, embedded-files or, by
        default, qem.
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
    ExportReport or BatchReport
        The files that were written, and whether they were verified. A folder or a list that goes into a
        folder gives a `BatchReport`, which lists failures instead of raising them.

    Examples
    --------
    >>> qem_dask.export("scans/standard.qem", "binned.npy", crop=np.s_[:8, :8], bin=2).format
    'npy'
    >>> np.load("binned.npy").shape
    (8, 8, 96, 96)
    >>> [report.output.name for report in qem_dask.export("scans", "for-hyperspy", format="hspy").reports]
    ['standard.hspy']
    """
    places, target = list(map(as_location, as_list(qem))), as_path(dest)
    ending = next(filter(target.name.endswith, _FORMATS), None)
    if not (ending or are_several(qem) or format or os.path.isdir(target) or _ends_in_slash(dest)):
        if isinstance(places[0], Path) and places[0].suffix != ".qem":
            SourceFile.at(places[0])  # a folder's name may be mistyped
        raise UsageError(f"Cannot tell the format of {target}. End its name in {', '.join(_FORMATS)}.")
    request = _Request(
        _chosen_ending(ending, format), codec, zarr_format, crop, bin, fill, align, verify, salvage, overwrite
    )
    if ending and (len(places) != 1 or holds_several_scans(places[0])):
        raise UsageError(
            f"Several scans cannot share {target}. Name a folder, and give --format {_FORMATS[ending]}."
        )
    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        if ending:
            return request.export(run, places[0], target)
        if os.path.lexists(target) and not os.path.isdir(target):
            raise UsageError(f"{target} is a file. Name a folder for the outputs.")
        if are_several(qem):
            files = request.listed(places, target)
            with Checkpoint(request, places, target) as checkpoint:
                return run_batch(run, files, partial(request.export_listed, checkpoint))
        make_folder(target)
        return request.export(run, places[0], target / request.name_for(places[0]))


def _ends_in_slash(given: PathLike) -> bool:
    return os.fspath(given).endswith(("/", os.sep))


def _chosen_ending(own: str | None, format: str | None) -> str:
    """Return the ending of the outputs' names, from the one that `dest` has and the format that was named."""
    if format is None:
        return own or ".qem"
    endings = {name: ending for ending, name in _FORMATS.items()}
    named = endings.get(format.lower().removeprefix("."))
    if named is None:
        raise UsageError(f"There is no format {format}. Choose one of {', '.join(endings)}.")
    if own not in (None, named):
        raise UsageError(f"--format {format} does not go with a name that ends in {own}. Leave it out.")
    return named


def _is_same_file(place: Path | Url, path: Path) -> bool:
    return isinstance(place, Path) and os.path.realpath(place) == os.path.realpath(path)


@dataclass(frozen=True)
class _Request:
    """What `export` was asked to make of each scan."""

    ending: str
    codec: str | None
    zarr_format: int | None
    crop: CropLike | None
    bin: int
    fill: str | None
    align: bool
    verify: bool
    salvage: bool
    overwrite: bool

    def __post_init__(self) -> None:
        kind = self.kind
        if (self.codec is not None and kind != "qem") or (self.zarr_format is not None and kind != "zarr"):
            raise UsageError(
                "--codec is for a .qem and --zarr-format for a .zarr. Leave out the one that does not apply."
            )
        check_choice(self.codec or AUTO)
        if self.salvage and self.is_derived:
            raise UsageError(
                "--salvage takes the whole scan. Salvage it as a .qem, then crop, bin or fill that."
            )
        if kind == "embedded-files" and self.is_derived:
            raise UsageError(
                f"An {self.ending} gets no frames, so leave out --crop, --bin, --fill and --align."
            )

    @property
    def kind(self) -> str:
        return _FORMATS[self.ending]

    @property
    def is_derived(self) -> bool:
        return self.crop is not None or self.bin != 1 or self.fill is not None or self.align

    @property
    def only_reencodes(self) -> bool:
        """Whether the output holds all that its source does, in a named codec, and so may replace it."""
        return self.codec not in (None, AUTO) and not (self.is_derived or self.salvage)

    def name_for(self, place: Path | Url) -> str:
        if self.kind == "qem" and place.name.lower().endswith(".qem"):
            return place.name
        return Path(place.name).stem + self.ending

    def listed(self, places: Sequence[Path | Url], target: Path) -> list[ArchivedFile]:
        """List the files below `places`, each with its output below `target`."""
        if self.kind == "qem" and any(_is_same_file(place, target) for place in places):
            if not (self.only_reencodes and len(places) == 1):
                raise UsageError(
                    f"{target} would be exported onto itself. To re-encode it in place, give it alone, with "
                    "--codec compact or standard, and derive nothing. Otherwise choose another folder."
                )
            return [file._replace(output=Path(str(file.source))) for file in files_to_change([target])]
        files = mirrored(places, target, self.name_for)
        for file in series_once([file for file in files if not file.was_named]):
            if file.series and file.series.missing:
                problem = f"The series of {file.source} lacks {file.series.omissions[0]}."
                files.append(ArchivedFile(file.source.with_name(file.series.missing[0]), problem=problem))
        return files

    def export_listed(self, checkpoint: Checkpoint, run: Run, file: ArchivedFile) -> ExportReport:
        """Export a file of a folder, unless an earlier run has done so."""
        file.check()
        assert file.output
        make_folder(file.output.parent, file.source.parent if isinstance(file.source, Path) else None)
        return self.export(run, file.source, file.output, checkpoint)

    def export(
        self, run: Run, place: Path | Url, path: Path, checkpoint: Checkpoint | None = None
    ) -> ExportReport:
        """Export the scan at `place`, or each scan of the series there.

        With a `checkpoint`, as in a folder, an output that is this very export already is kept.
        """
        # Judging reads the whole file, which one who asks for a part of it would not expect.
        with judging_damage(run, [] if self.salvage or self.crop is not None else [place]):
            return self._export(run, place, path, checkpoint)

    def _export(self, run: Run, place: Path | Url, path: Path, checkpoint: Checkpoint | None) -> ExportReport:
        started, output = time.perf_counter(), Output(path, self.overwrite)
        if self.only_reencodes and _is_same_file(place, path):
            assert self.codec
            return reencode_file(run, file_itself(path), self.codec)
        if self.salvage:
            salvaged = open_salvaged(place, as_qem=self.kind == "qem", progress=run.progress.is_shown)
            report = salvaged.added_to(self._output_of(run, salvaged.source, None, output, checkpoint))
        else:
            scans = opening.open([place], backend=run.backend)[: 1 if self.kind == "embedded-files" else None]
            reports = []
            for index, whole in enumerate(scans):
                scan = whole.derive(crop=self.crop, bin=self.bin, fill=self.fill, align=self.align)
                name = f"{path.name.removesuffix(self.ending)}_{index:04}{self.ending}"
                own = replace(output, path=path.with_name(name)) if len(scans) > 1 else output
                reports.append(self._output_of(run, scan._source_to_save(), scan, own, checkpoint))
            report = _joined(reports)
            if report.flyback_columns:
                better = _crop_without(report.flyback_columns, scans[0]._source, self.crop)
                report = replace(report, crop_without_flyback=better)
        source = report.source if isinstance(place, Url) else Path(report.source)
        return replace(report, source=source, seconds=time.perf_counter() - started)

    def _output_of(
        self, run: Run, source: Source, scan: Scan | None, output: Output, checkpoint: Checkpoint | None
    ) -> ExportReport:
        """Write one scan, or find it written, and report on it. A salvaged source has no `scan`."""
        # A .qem keeps the record of its flyback frames, so they stay out of its images.
        has_flyback = self.kind not in ("qem", "embedded-files") and flyback_positions(source).any(axis=0)
        report = ExportReport(
            source=source.name,
            output=output.path,
            format=self.kind,
            files=(output.path,),
            source_bytes=source.size,
            output_bytes=0,
            seconds=0,
            flyback_columns=tuple(np.flatnonzero(has_flyback).tolist()),
        )
        earlier = None
        if checkpoint and os.path.exists(output.path) and not (self.overwrite and self._is_replaceable):
            earlier = self._found(run, source, report, checkpoint)
        report = earlier or self._written(run, source, scan, output, report)
        if checkpoint:
            checkpoint.add(_stamp_of_export(source, output.path))
        return replace(report, output_bytes=bytes_in(report.files))

    @property
    def _is_replaceable(self) -> bool:
        return self.kind not in ("dectris-hdf5", *_DESCRIBERS)

    def _found(
        self, run: Run, source: Source, report: ExportReport, checkpoint: Checkpoint
    ) -> ExportReport | None:
        """Complete the report of an output that exists. Returns None unless it is this very export."""
        path, report = report.output, replace(report, status="existing")
        if any(_is_same_file(original, path) for original in source.originals) or source.was_converted_from(
            path
        ):
            return None
        if self.kind == "embedded-files":
            archive = embedded_archive(source.description_of_copy(), source.name)
            storage = FromStorage([path])
            with reading(path):
                is_same = path.read_bytes() == archive
            return replace(report, verified=self.verify and storage.is_sure) if is_same else None
        written = earlier_export(source, path, self.codec or AUTO, self.zarr_format)
        if written is None:
            return None
        report = replace(report, files=tuple(written.listed_paths))
        if not self.verify and _stamp_of_export(source, path) in checkpoint:
            return report
        compared, verified = compare_export(run, source, written, verify=self.verify)
        return replace(report, counts_compared=compared, verified=verified)

    def _written(
        self, run: Run, source: Source, scan: Scan | None, output: Output, report: ExportReport
    ) -> ExportReport:
        """Write one scan, and complete its report."""
        kind = self.kind
        if kind not in ("qem", "embedded-files") and source.dtype.isbuiltin == _ADDED_BY_A_PACKAGE:
            raise OutputError(
                f"Cannot write {output.path}: its format has no type for {source.dtype} values. "
                "Open the scan in Python, and convert the values there."
            )
        originals = [*source.originals, *filter(source.was_converted_from, [output.path])]
        output.check(originals, replaceable=self._is_replaceable)
        output = output.made_from(file.path for file in source.files)
        if kind == "qem":
            options = Options(codec=self.codec or AUTO, verify=self.verify, overwrite=self.overwrite)
            saved = save_source(run, source, output.path, options)
            return replace(
                report,
                verified=saved.verified,
                counts_compared=saved.counts_compared,
                standard_bytes=saved.standard_bytes,
            )
        if kind == "embedded-files":
            archive = embedded_archive(source.description_of_copy(), source.name)
            report = replace(report, verified=write_whole(output, archive, verify=self.verify))
        else:
            job = Export(run, source, output, verify=self.verify)
            if kind == "zarr":
                files = job.zarr(choose_format(self.zarr_format))
            elif kind == "npy":
                files = job.npy()
            elif kind in _DESCRIBERS:
                failure = f"{output.path} has no origin at the direct beam"
                origin = None if scan is None else scan._origin(failure)
                files = job.hdf5(partial(_DESCRIBERS[kind], origin=origin))
            else:
                files = job.dectris()
            report = replace(
                report, files=tuple(files), verified=job.verified, counts_compared=job.counts_compared
            )
        with output.writing():
            if others := output.partials():  # no lock says that their run is over
                warn_user(f"An export may have left {listed(others)}. Delete that once no run is writing it.")
        return report


def _stamp_of_export(source: Source, output: Path) -> str | None:
    if not source.files:  # it is on a server
        return None
    return stamp_of([*(file.path for file in source.files), output, *parts_of(output)])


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
        source_bytes=sum(each.source_bytes for each in reports),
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

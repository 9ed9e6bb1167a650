"""export and preview."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

from qem_dask.api import opening
from qem_dask.errors import UsageError
from qem_dask.graphs.export import Export, export_dectris, export_npy, export_zarr
from qem_dask.graphs.run import start_run
from qem_dask.graphs.saving import export_qem
from qem_dask.reading.opened import as_path, open_any
from qem_dask.reports import ExportReport
from qem_dask.sink.output import Output
from qem_dask.sink.partial import PartialFile
from qem_dask.sources.names import MASTER_ENDING
from qem_dask.sources.options import PathLike, ScanShapeLike, Selection

_FORMATS = {".zarr": "zarr", ".npy": "npy", MASTER_ENDING: "dectris-hdf5", ".qem": "qem"}


def export(
    qem: PathLike,
    dest: PathLike,
    *,
    codec: str | None = None,
    zarr_format: int | None = None,
    overwrite: bool = False,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> ExportReport:
    """Write a scan as Zarr, .npy, Dectris HDF5 or another .qem, as the ending of `dest` says.

    `codec` is for a .qem, and by default the source's. `zarr_format` is 2 or 3.
    """
    started, output = time.perf_counter(), Output(as_path(dest), overwrite)
    kind = next((kind for ending, kind in _FORMATS.items() if output.path.name.endswith(ending)), None)
    if kind is None:
        raise UsageError(f"Cannot tell the format of {output.path}. End its name in {', '.join(_FORMATS)}.")
    if (codec is not None and kind != "qem") or (zarr_format is not None and kind != "zarr"):
        raise UsageError(
            "--codec is for a .qem and --zarr-format for a .zarr. Leave out the one that does not apply."
        )
    opened = open_any(qem, Selection())
    output.check(opened.paths, replaceable=kind != "dectris-hdf5")
    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        if kind == "qem":
            export_qem(run, opened, output, codec)
            files = [output.path]
        else:
            job = Export(
                run, opened.store, opened.expectations, str(opened.path), opened.description(), output
            )
            files = (
                export_zarr(job, zarr_format)
                if kind == "zarr"
                else export_npy(job)
                if kind == "npy"
                else export_dectris(job)
            )
    size = sum(each.stat().st_size for file in files for each in (file, *file.rglob("*")) if each.is_file())
    seconds = time.perf_counter() - started
    return ExportReport(
        source=opened.path,
        output=output.path,
        format=kind,
        files=tuple(files),
        output_bytes=size,
        seconds=seconds,
    )


def preview(
    path: PathLike,
    out: PathLike,
    *,
    scan_shape: ScanShapeLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    overwrite: bool = False,
    backend: str = "auto",
) -> Path:
    """Write a PNG with a scan's mean pattern, bright field, dark field and centre of mass."""
    from qem_dask.pictures import draw_preview  # matplotlib is slow to import

    scan = opening.open(path, scan_shape=scan_shape, dataset=dataset, channel=channel, backend=backend)
    output = Output(as_path(out), overwrite)
    output.check(scan._opened.paths)
    png = draw_preview(scan)
    with output.staged() as partial, closing(PartialFile(output, partial, create=True)) as file:
        file.write(png, 0)
        file.sync()
    return output.path

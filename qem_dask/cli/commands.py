"""The commands. Each passes its flags to the function of the same name."""

from typing import Annotated

import typer
from typer import Argument, Option

import qem_dask
from qem_dask.cli import options
from qem_dask.cli.output import FAILURE, reporting, say, show
from qem_dask.reports import BatchReport
from qem_dask.support.text import harmless

COMMANDS = typer.Typer()


@COMMANDS.command()
def convert(
    context: typer.Context,
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...", help="Dectris masters, other detectors' and programs' files, or folders."
        ),
    ],
    out: Annotated[
        str | None, Option(metavar="PATH", help="A file, or a folder. Default: STEM.qem beside the source.")
    ] = None,
    verify: options.Verify = False,
    via_hdf5: options.ViaHdf5 = False,
    parity: Annotated[bool, Option("--parity", help="Also write NAME.qem.parity, as protect does.")] = False,
    source_hashes: Annotated[
        bool, Option("--source-hashes", help="Record the SHA-256 of every source file.")
    ] = False,
    dry: Annotated[
        bool, Option("--dry", help="Encode and hash, report the exact size, and write nothing.")
    ] = False,
    delete_source: Annotated[
        bool, Option("--delete-source", help="Verify, then remove the source's files if nothing is in doubt.")
    ] = False,
    overwrite: options.Overwrite = False,
    keep_folder_names: Annotated[
        bool, Option("--keep-folder-names", help="Put what is in monday into OUT/monday, not into OUT.")
    ] = False,
    skip_larger: Annotated[
        bool, Option("--skip-larger", help="Decline a result that is larger than its source.")
    ] = False,
    codec: Annotated[
        str, Option(metavar="NAME", help="standard opens in other .qem readers; compact is smaller.")
    ] = "standard",
    narrow: Annotated[bool, Option("--narrow", help="Store counts as uint8 if they all fit.")] = False,
    scan_shape: options.ScanShape = None,
    axes: options.Axes = None,
    dataset: options.Dataset = None,
    channel: options.Channel = None,
    mask: Annotated[
        str | None, Option(metavar="FILE", help="A .npy file, non-zero for more pixels to flag.")
    ] = None,
    allow_incomplete: options.AllowIncomplete = False,
    voltage_kv: Annotated[float | None, Option(help="Override the accelerating voltage.")] = None,
    semiangle_mrad: Annotated[float | None, Option(help="Override the convergence semi-angle.")] = None,
    scan_sampling_a: Annotated[
        str | None, Option(metavar="ROW[,COL]", help="Override the scan step, in angstrom.")
    ] = None,
    detector_sampling_mrad: Annotated[
        str | None, Option(metavar="ROW[,COL]", help="Override the detector step.")
    ] = None,
    backend: options.Backend = "auto",
    scheduler: options.Scheduler = None,
    every_host_writes: Annotated[
        bool, Option("--every-host-writes", help="Let workers write: for Lustre and GPFS, never NFS.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="Show when each stage was busy, and which one limits the run.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Convert acquisitions to .qem."""
    options.wake(backend, scheduler)
    with reporting(as_json):
        report = qem_dask.convert(
            sources if len(sources) > 1 else sources[0], **options.keywords(context, "sources")
        )
    show(report, as_json)
    reports, failures = (
        (report.reports, report.failures) if isinstance(report, BatchReport) else ([report], ())
    )
    if failures or any(each.not_deleted for each in reports):
        raise typer.Exit(FAILURE)


@COMMANDS.command()
def verify(
    context: typer.Context,
    qem: Annotated[str, Argument(metavar="QEM")],
    source: Annotated[str, Argument(metavar="SOURCE")],
    via_hdf5: options.ViaHdf5 = False,
    from_cache: Annotated[
        bool, Option("--from-cache", help="Accept the page cache's copy of the file.")
    ] = False,
    dataset: options.Dataset = None,
    channel: options.Channel = None,
    backend: options.Backend = "auto",
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Compare every count of a .qem with its source, or with another .qem."""
    options.wake(backend, scheduler)
    with reporting(as_json):
        report = qem_dask.verify(**options.keywords(context))
    show(report, as_json)


@COMMANDS.command()
def info(
    path: Annotated[str, Argument(metavar="PATH")],
    scan_shape: options.ScanShape = None,
    axes: options.Axes = None,
    dataset: options.Dataset = None,
    channel: options.Channel = None,
    allow_incomplete: options.AllowIncomplete = False,
    as_json: options.Json = False,
) -> None:
    """Describe a source or a .qem."""
    from qem_dask.analysis.summary import fact_rows

    with reporting(as_json):
        facts = qem_dask.info(
            path,
            scan_shape=scan_shape,
            axes=axes,
            dataset=dataset,
            channel=channel,
            allow_incomplete=allow_incomplete,
        )
    lines = [facts["path"], *(f"  {label:<15}{value}" for label, value in fact_rows(facts))]
    show(facts if as_json else "\n".join(map(harmless, lines)), as_json)


@COMMANDS.command()
def export(
    context: typer.Context,
    qem: Annotated[str, Argument(metavar="QEM")],
    dest: Annotated[
        str, Argument(metavar="DEST", help="Ends in .zarr, _master.h5, .npy, .qem or _embedded.zip.")
    ],
    codec: Annotated[
        str | None, Option(metavar="NAME", help="For a .qem: standard or compact. Default: that of QEM.")
    ] = None,
    crop: Annotated[
        str | None,
        Option(
            metavar="RANGES",
            help="Keep these scan rows and columns, detector rows and columns: 0:64,:,32:160.",
        ),
    ] = None,
    bin: Annotated[int, Option(metavar="N", help="Sum squares of N x N detector pixels.")] = 1,
    fill: Annotated[
        str | None, Option(metavar="METHOD", help="Replace flagged pixels: median or zero.")
    ] = None,
    verify: options.Verify = False,
    salvage: Annotated[
        bool, Option("--salvage", help="Of a damaged file, write all that is sound, and zeros for the rest.")
    ] = False,
    zarr_format: Annotated[
        int | None, Option(min=2, max=3, help="Default: 3 where zarr can write it.")
    ] = None,
    overwrite: options.Overwrite = False,
    backend: options.Backend = "auto",
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Write a .qem out as Zarr, Dectris HDF5, .npy or another .qem."""
    with reporting(as_json):
        report = qem_dask.export(**options.keywords(context))
    show(report, as_json)


@COMMANDS.command()
def restore(
    context: typer.Context,
    qem: Annotated[str, Argument(metavar="QEM")],
    folder: Annotated[str, Argument(metavar="FOLDER")],
    backend: options.Backend = "auto",
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Give back the files that a .qem was converted from, under their own names."""
    options.wake(backend, scheduler)
    with reporting(as_json):
        report = qem_dask.restore(**options.keywords(context))
    show(report, as_json)


@COMMANDS.command()
def preview(
    context: typer.Context,
    path: Annotated[str, Argument(metavar="PATH")],
    out: Annotated[str, Option(metavar="PNG", help="The picture to write.")],
    scan_shape: options.ScanShape = None,
    axes: options.Axes = None,
    dataset: options.Dataset = None,
    channel: options.Channel = None,
    overwrite: options.Overwrite = False,
    backend: options.Backend = "auto",
) -> None:
    """Draw the mean pattern, bright field, dark field and centre of mass."""
    options.wake(backend)
    with reporting():
        written = qem_dask.preview(**options.keywords(context))
    say(f"Wrote {written}")


@COMMANDS.command()
def simulate(
    folder: Annotated[str, Argument(metavar="FOLDER")],
    preset: Annotated[str, Option(metavar="NAME", help="standard, bright or sparse.")] = "standard",
    scan_shape: Annotated[str, Option(metavar="ROWSxCOLS", help="The scan's rows and columns.")] = "64x64",
    seed: Annotated[int, Option(min=0, help="The same seed gives the same counts.")] = 0,
    repeat: Annotated[
        bool, Option("--repeat", help="Tile 1,024 distinct frames: a large scan in seconds.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a simulated ARINA acquisition, and print the path of its master."""
    with reporting(as_json):
        master = qem_dask.simulate(folder, preset=preset, scan_shape=scan_shape, seed=seed, repeat=repeat)
    show({"master": str(master)} if as_json else master, as_json)


@COMMANDS.command()
def doctor(as_json: options.Json = False) -> None:
    """Show what is installed, and try the CPU and each GPU.

    For each missing extra it prints the line that installs it. The exit status is 1 if anything that is
    present does not work.
    """
    with reporting(as_json):
        report = qem_dask.doctor()
    show(report, as_json)
    if not report.ok:
        raise typer.Exit(FAILURE)

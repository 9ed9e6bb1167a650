"""The commands. Each passes its flags to the function of the same name."""

from typing import Annotated

import typer
from typer import Option

import qem_dask
from qem_dask.cli import options
from qem_dask.cli.help import Job, about, argument
from qem_dask.cli.output import FAILURE, reporting, say, show
from qem_dask.reports import BatchReport, ConversionReport
from qem_dask.util.text import escaped

COMMANDS = typer.Typer()


def _stayed_unverified(report: ConversionReport) -> bool:
    """Its counts were compared, but could not be read from the disk."""
    return bool(report.counts_compared) and not report.verified


@COMMANDS.command(
    **about(
        Job.CONVERT,
        "convert monday/scan_master.h5 --verify",
        "convert monday --out archive --keep-folder-names --verify",
    )
)
def convert(
    context: typer.Context,
    sources: Annotated[list[str], argument("SOURCE")],
    out: Annotated[
        str | None,
        Option(metavar="PATH", help="A file, or a folder ending in /. Default: beside the source."),
    ] = None,
    verify: options.Verify = False,
    via_hdf5: options.ViaHdf5 = False,
    parity: Annotated[
        bool, Option("--parity", help="Also write the data for repairs, as protect does.")
    ] = False,
    source_hashes: Annotated[
        bool, Option("--source-hashes", help="Record the SHA-256 of every source file.")
    ] = False,
    dry: Annotated[bool, Option("--dry", help="Report the exact size, and write nothing.")] = False,
    delete_source: Annotated[
        bool, Option("--delete-source", help="Verify, then remove the source's files if nothing is in doubt.")
    ] = False,
    patience: Annotated[
        float, Option(metavar="SECONDS", help="Delete only once the files have been quiet for this long.")
    ] = 60,
    older_than: Annotated[
        float | None, Option(metavar="DAYS", help="Leave newer sources in place, though they are converted.")
    ] = None,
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
    mask: options.Mask = None,
    allow_incomplete: options.AllowIncomplete = False,
    voltage_kv: options.Voltage = None,
    semiangle_mrad: options.Semiangle = None,
    scan_sampling_a: options.ScanStep = None,
    detector_sampling_mrad: options.DetectorStep = None,
    rotation_deg: options.Rotation = None,
    mirrored: options.Mirrored = None,
    backend: options.Backend = "auto",
    scheduler: options.Scheduler = None,
    profile: Annotated[
        bool, Option("--profile", help="Show when each stage was busy, and which one limits the run.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Convert scans, or folders of them, to .qem.

    SOURCE is a Dectris _master.h5, another detector's or program's file, or a folder. Delete an
    original only when the summary says both verified and complete.
    """
    options.wake(backend, scheduler)
    with reporting(as_json):
        report = qem_dask.convert(
            sources if len(sources) > 1 else sources[0], **options.keywords(context, "sources")
        )
    show(report, as_json)
    reports, failures = (
        (report.reports, report.failures) if isinstance(report, BatchReport) else ([report], ())
    )
    is_kept = any(each.not_deleted and not each.too_new for each in reports)
    if failures or is_kept or any(map(_stayed_unverified, reports)):
        raise typer.Exit(FAILURE)


@COMMANDS.command(**about(Job.CONVERT, "verify scan.qem monday/scan_master.h5"))
def verify(
    context: typer.Context,
    qem: Annotated[str, argument("QEM")],
    source: Annotated[str, argument("SOURCE")],
    via_hdf5: options.ViaHdf5 = False,
    from_cache: Annotated[
        bool, Option("--from-cache", help="Compare the copy in memory, which does not verify it.")
    ] = False,
    dataset: options.Dataset = None,
    channel: options.Channel = None,
    backend: options.Backend = "auto",
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Compare every count of a .qem with its source.

    SOURCE is the original that QEM was converted from, or another .qem.
    """
    options.wake(backend, scheduler)
    with reporting(as_json):
        report = qem_dask.verify(**options.keywords(context))
    show(report, as_json)
    if not (report.verified or from_cache):
        raise typer.Exit(FAILURE)


@COMMANDS.command(**about(Job.LOOK, "info scan.qem"))
def info(
    path: Annotated[str, argument("PATH")],
    scan_shape: options.ScanShape = None,
    axes: options.Axes = None,
    dataset: options.Dataset = None,
    channel: options.Channel = None,
    allow_incomplete: options.AllowIncomplete = False,
    as_json: options.Json = False,
) -> None:
    """Show a scan's shape, calibration and specimen.

    PATH is a .qem or an original. No frame is read, so none is checked.
    """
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
    lines = [facts["path"], *(f"  {label:<18}{value}" for label, value in fact_rows(facts))]
    show(facts if as_json else "\n".join(map(escaped, lines)), as_json)


@COMMANDS.command(
    **about(
        Job.TAKE_OUT,
        "export scan.qem again_master.h5 --verify",
        "export scan.qem binned.npy --bin 2 --fill median",
    )
)
def export(
    context: typer.Context,
    qem: Annotated[str, argument("QEM")],
    dest: Annotated[str, argument("DEST")],
    codec: Annotated[
        str | None, Option(metavar="NAME", help="For a .qem: standard or compact. Default: that of QEM.")
    ] = None,
    crop: Annotated[
        str | None,
        Option(
            metavar="RANGES",
            help="Keep these scan rows, scan columns, detector rows and detector columns: 0:64,:,32:160.",
        ),
    ] = None,
    bin: Annotated[int, Option(metavar="N", help="Sum squares of N x N detector pixels.")] = 1,
    fill: Annotated[str | None, Option(metavar="METHOD", help="Replace bad pixels: median or zero.")] = None,
    align: Annotated[bool, Option("--align", help="Take descan out of the frames, by whole pixels.")] = False,
    verify: options.Verify = False,
    salvage: Annotated[
        bool, Option("--salvage", help="Of a damaged file, write all that is sound, and zeros for the rest.")
    ] = False,
    zarr_format: Annotated[
        int | None, Option(metavar="N", min=2, max=3, help="Default: 3 where zarr can write it.")
    ] = None,
    overwrite: options.Overwrite = False,
    backend: options.Backend = "auto",
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Write a .qem out as Zarr, HDF5, .npy or another .qem.

    The ending of DEST chooses the format: .zarr, _master.h5 (Dectris), .npy or .qem; or
    _embedded.zip for the detector's settings files alone.
    """
    with reporting(as_json):
        report = qem_dask.export(**options.keywords(context))
    show(report, as_json)
    if verify and not report.verified:
        raise typer.Exit(FAILURE)


@COMMANDS.command(**about(Job.TAKE_OUT, "restore scan.qem originals"))
def restore(
    context: typer.Context,
    qem: Annotated[str, argument("QEM")],
    folder: Annotated[str, argument("FOLDER")],
    backend: options.Backend = "auto",
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Give back the files that a .qem was converted from.

    They go into FOLDER under their own names, once every count has been compared.
    """
    options.wake(backend, scheduler)
    with reporting(as_json):
        report = qem_dask.restore(**options.keywords(context))
    show(report, as_json)


@COMMANDS.command(**about(Job.LOOK, "preview scan.qem --out scan.png"))
def preview(
    context: typer.Context,
    path: Annotated[str, argument("PATH")],
    out: Annotated[str, Option(metavar="PNG", help="The picture to write.")],
    scan_shape: options.ScanShape = None,
    axes: options.Axes = None,
    dataset: options.Dataset = None,
    channel: options.Channel = None,
    overwrite: options.Overwrite = False,
    backend: options.Backend = "auto",
) -> None:
    """Draw the mean pattern and three images as a PNG.

    The images are bright field, dark field and centre of mass. PATH is a .qem or an original.
    """
    options.wake(backend)
    with reporting():
        written = qem_dask.preview(**options.keywords(context))
    say(f"Wrote {written}")


@COMMANDS.command(**about(Job.START, "simulate demo --scan-shape 16x16"))
def simulate(
    folder: Annotated[str, argument("FOLDER")],
    preset: Annotated[
        str, Option(metavar="NAME", help="standard, bright, sparse, crystal or phase.")
    ] = "standard",
    scan_shape: Annotated[str, Option(metavar="ROWSxCOLS", help="The scan's rows and columns.")] = "64x64",
    seed: Annotated[int, Option(metavar="N", min=0, help="The same seed gives the same counts.")] = 0,
    repeat: Annotated[
        bool, Option("--repeat", help="Repeat 1,024 distinct frames: a large scan in seconds.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a simulated scan to practise on.

    It goes into FOLDER as an ARINA detector would write it. The path to convert is printed.
    """
    with reporting(as_json):
        master = qem_dask.simulate(folder, preset=preset, scan_shape=scan_shape, seed=seed, repeat=repeat)
    show({"master": str(master)} if as_json else master, as_json)


@COMMANDS.command(**about(Job.START, "doctor"))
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

"""The commands that keep files sound, and correct what they say."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Option

import qem_dask
from qem_dask.cli import options
from qem_dask.cli.help import Job, about, argument
from qem_dask.cli.output import FAILURE, reporting, say, show
from qem_dask.reports import Failure

COMMANDS = typer.Typer()
_Paths = Annotated[list[str], argument("PATH")]
_Qem = Annotated[str, argument("QEM")]


@COMMANDS.command(**about(Job.KEEP, "validate archive"))
def validate(
    paths: _Paths,
    backend: options.Backend = "auto",
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Check .qem files for damage, without their originals.

    PATH is a .qem, or a folder of them. Any parity beside a file is checked too.
    """
    options.wake(backend, scheduler)
    from qem_dask.api.preserving import validations

    _show_each(validations(paths, backend=backend, scheduler=scheduler), as_json)


@COMMANDS.command(**about(Job.KEEP, "protect archive"))
def protect(paths: _Paths, as_json: options.Json = False) -> None:
    """Add the data with which repair undoes damage.

    PATH is a .qem, or a folder of them. Each gets a NAME.qem.parity, of about 2% of its size.
    """
    from qem_dask.api.preserving import protections

    _show_each(protections(paths), as_json)


@COMMANDS.command(**about(Job.KEEP, "repair scan.qem", "repair scan.qem --from archive/scan.qem"))
def repair(
    context: typer.Context,
    qem: _Qem,
    copies: Annotated[
        list[str] | None,
        Option("--from", metavar="COPY", help="Another copy, which may be damaged too. May be repeated."),
    ] = None,
    backend: options.Backend = "auto",
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Mend a damaged .qem, from its parity or other copies.

    It gets its exact bytes back, or else nothing changes.
    """
    options.wake(backend, scheduler)
    with reporting(as_json):
        report = qem_dask.repair(**options.keywords(context))
    show(report, as_json)


@COMMANDS.command(**about(Job.KEEP, 'amend scan.qem --semiangle-mrad 21.4 --note "Measured afterwards"'))
def amend(
    context: typer.Context,
    qem: _Qem,
    scan_shape: options.ScanShape = None,
    voltage_kv: options.Voltage = None,
    semiangle_mrad: options.Semiangle = None,
    scan_sampling_a: options.ScanStep = None,
    detector_sampling_mrad: options.DetectorStep = None,
    rotation_deg: options.Rotation = None,
    mirrored: options.Mirrored = None,
    mask: options.Mask = None,
    unmask: Annotated[
        str | None, Option(metavar="FILE", help="The same, for pixels that were flagged by mistake.")
    ] = None,
    note: Annotated[list[str] | None, Option(metavar="TEXT", help="Add a note. May be repeated.")] = None,
    dataset_yaml: Annotated[
        str | None, Option(metavar="FILE", help="Take the specimen and the calibration from a dataset.yaml.")
    ] = None,
    backend: options.Backend = "auto",
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Correct a .qem's shape, calibration, mask or notes.

    No count changes, and the file keeps a record of the earlier values.
    """
    options.wake(backend, scheduler)
    with reporting(as_json):
        report = qem_dask.amend(**options.keywords(context))
    show(report, as_json)


def _show_each(outcomes: Iterator[Any], as_json: bool) -> None:
    """An archive takes hours, so each file is reported in its turn. Only failures reach standard error."""
    from qem_dask.api.preserving import gathered

    def shown(outcome: Any) -> Any:
        if isinstance(outcome, Failure):
            say(f"Error: {outcome.error}", sys.stderr)
        elif not as_json:
            say(outcome)
            sys.stdout.flush()
        return outcome

    with reporting(as_json):
        report = gathered(map(shown, outcomes))
    if as_json:
        show(report, as_json)
    elif len(report.reports) + len(report.failures) > 1:
        say(report._totals())
    if report.failures:
        raise typer.Exit(FAILURE)

"""The commands that keep files sound, and correct what they say."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Argument, Option

import qem_dask
from qem_dask.cli import options
from qem_dask.cli.output import FAILURE, reporting, say, show
from qem_dask.reports import Failure

COMMANDS = typer.Typer()
_Paths = Annotated[list[str], Argument(metavar="PATH...", help=".qem files, or folders of them.")]
_Qem = Annotated[str, Argument(metavar="QEM")]


@COMMANDS.command()
def validate(
    paths: _Paths,
    backend: options.Backend = "auto",
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Check files alone: checksums, layout, metadata, streams, spatial sums and any parity."""
    options.wake(backend, scheduler)
    from qem_dask.api.preserving import validations

    _show_each(validations(paths, backend=backend, scheduler=scheduler), as_json)


@COMMANDS.command()
def protect(paths: _Paths, as_json: options.Json = False) -> None:
    """Write NAME.qem.parity, about 2% of each file, from which repair undoes damage."""
    from qem_dask.api.preserving import protections

    _show_each(protections(paths), as_json)


@COMMANDS.command()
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
    """Give a damaged .qem its exact bytes back, from its parity or from copies."""
    options.wake(backend, scheduler)
    with reporting(as_json):
        report = qem_dask.repair(**options.keywords(context))
    show(report, as_json)


@COMMANDS.command()
def amend(
    context: typer.Context,
    qem: _Qem,
    scan_shape: options.ScanShape = None,
    voltage_kv: Annotated[float | None, Option(help="Correct the accelerating voltage.")] = None,
    semiangle_mrad: Annotated[float | None, Option(help="Correct the convergence semi-angle.")] = None,
    scan_sampling_a: Annotated[
        str | None, Option(metavar="ROW[,COL]", help="Correct the scan step, in angstrom.")
    ] = None,
    detector_sampling_mrad: Annotated[
        str | None, Option(metavar="ROW[,COL]", help="Correct the detector step.")
    ] = None,
    mask: Annotated[
        str | None, Option(metavar="FILE", help="A .npy file, non-zero for more pixels to flag.")
    ] = None,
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
    """Correct a .qem's scan shape, calibration or mask, or add notes and a specimen."""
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

"""The commands that fill an archive, and find things in it."""

import inspect
import json
import sys
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any

import typer
from typer import Option

import qem_dask
from qem_dask.cli import options
from qem_dask.cli.commands import convert
from qem_dask.cli.help import Job, about, argument
from qem_dask.cli.output import FAILURE, reporting, say, show
from qem_dask.reports import ConversionReport, Failure, PassedOver, log_line

COMMANDS = typer.Typer()


@COMMANDS.command(**about(Job.LOOK, "catalog archive --match gold --since 2026-03"))
def catalog(
    context: typer.Context,
    paths: Annotated[list[str], argument("PATH")],
    match: Annotated[
        str | None, Option(metavar="TEXT", help="Find this in names, specimens and notes, in any case.")
    ] = None,
    since: Annotated[str | None, Option(metavar="DATE", help="Acquired on or after, as 2026-03-31.")] = None,
    until: Annotated[str | None, Option(metavar="DATE", help="Acquired on or before.")] = None,
    as_json: options.Json = False,
) -> None:
    """List and search the .qem files below folders.

    PATH is a folder, a .qem or a URL. No frame is read, so it is quick.
    """
    with reporting(as_json):
        report = qem_dask.catalog(**options.keywords(context))
    show(report, as_json)
    if report.failures:
        raise typer.Exit(FAILURE)


def _with_the_flags_of_convert(command: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(command)
    *own, _ = signature.parameters.values()
    flags = inspect.signature(convert).parameters.values()
    more = [flag for flag in flags if flag.name not in ("sources", *signature.parameters)]
    vars(command)["__signature__"] = signature.replace(parameters=[*own, *more])
    command.__annotations__ |= {flag.name: flag.annotation for flag in more}
    return command


@COMMANDS.command(**about(Job.CONVERT, "watch monday --out archive"))
@_with_the_flags_of_convert
def watch(
    context: typer.Context,
    folder: Annotated[str, argument("FOLDER")],
    out: Annotated[str, Option(metavar="FOLDER", help="The archive.")],
    settle: Annotated[
        float, Option(metavar="SECONDS", help="Take a whole acquisition once it is this long unchanged.")
    ] = 10,
    patience: Annotated[
        float, Option(metavar="SECONDS", help="Wait this long where a companion or more frames may come.")
    ] = 60,
    as_json: Annotated[bool, Option("--json", help="Log a JSON object on each line.")] = False,
    **flags: Any,
) -> None:
    """Convert and verify each scan as the microscope finishes it.

    FOLDER is where the microscope writes, and may be a network share. It always verifies, logs a line for
    each acquisition, and runs until it is stopped. --overwrite converts a scan again if its copy is wrong.
    """

    def log(outcome: ConversionReport | Failure | PassedOver) -> None:
        moment = {"time": datetime.now().astimezone().isoformat(timespec="seconds")}
        say(json.dumps(moment | outcome.as_dict()) if as_json else log_line(outcome))
        sys.stdout.flush()

    options.wake(flags["backend"], flags["scheduler"])
    with reporting(as_json):
        qem_dask.watch(**options.keywords(context), log=log)

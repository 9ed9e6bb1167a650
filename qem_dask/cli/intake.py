"""The commands that fill an archive, and find things in it."""

from typing import Annotated

import typer
from typer import Option

import qem_dask
from qem_dask.cli import options
from qem_dask.cli.help import Job, about, argument
from qem_dask.cli.output import FAILURE, reporting, show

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

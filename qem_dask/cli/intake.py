"""The commands that fill an archive, and find things in it."""

from typing import Annotated

import typer
from typer import Argument, Option

import qem_dask
from qem_dask.cli import options
from qem_dask.cli.output import FAILURE, reporting, show

COMMANDS = typer.Typer()


@COMMANDS.command()
def catalog(
    context: typer.Context,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Folders, .qem files or URLs.")],
    match: Annotated[
        str | None, Option(metavar="TEXT", help="Find this in names, specimens and notes, in any case.")
    ] = None,
    since: Annotated[str | None, Option(metavar="DATE", help="Acquired on or after, as 2026-03-31.")] = None,
    until: Annotated[str | None, Option(metavar="DATE", help="Acquired on or before.")] = None,
    as_json: options.Json = False,
) -> None:
    """List and search the .qem files below folders, from their headers."""
    with reporting(as_json):
        report = qem_dask.catalog(**options.keywords(context))
    show(report, as_json)
    if report.failures:
        raise typer.Exit(FAILURE)

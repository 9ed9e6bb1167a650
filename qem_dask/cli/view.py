"""The command that opens the viewer."""

from typing import Annotated

import typer
from typer import Option

import qem_dask
from qem_dask.cli import options
from qem_dask.cli.help import Job, about, argument
from qem_dask.cli.output import reporting

COMMANDS = typer.Typer()


@COMMANDS.command(**about(Job.LOOK, "view scan.qem"))
def view(
    context: typer.Context,
    paths: Annotated[list[str], argument("PATH")],
    port: Annotated[int, Option(metavar="N", help="Default: a free one.", show_default=False)] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    scan_shape: options.ScanShape = None,
    axes: options.Axes = None,
    dataset: options.Dataset = None,
    channel: options.Channel = None,
    mask: Annotated[
        str | None, Option(metavar="FILE", help="A .npy file, non-zero for more pixels to leave out.")
    ] = None,
    allow_incomplete: options.AllowIncomplete = False,
    backend: options.Backend = "auto",
) -> None:
    """Look through scans in the browser.

    PATH is a .qem or an original. Several, or a folder, are a series to step through. It runs until Ctrl+C.
    """
    options.wake(backend)
    with reporting():
        qem_dask.view(browser=not no_browser, **options.keywords(context, "no_browser"))

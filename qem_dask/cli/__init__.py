"""The command line. A module here that defines `COMMANDS`, a `Typer`, adds its commands to it."""

import gc
import os
import sys
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from qem_dask._version import VERSION
from qem_dask.cli.commands import COMMANDS
from qem_dask.cli.help import ByJob
from qem_dask.cli.output import FAILURE, say
from qem_dask.util import plugins

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # importing makes many, and no garbage

app = typer.Typer(
    cls=ByJob,
    epilog="For a command's flags and an example: qem-dask COMMAND --help",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _group in dict.fromkeys([COMMANDS, *plugins(__name__, "COMMANDS")]):  # convert leads the help
    app.add_typer(_group)


def _print_version(asked: bool) -> None:
    if asked:
        say(f"qem-dask {VERSION}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Convert 4D-STEM scans to .qem, losing nothing, and work with the result."""


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        app(prog_name="qem-dask")
    except OSError as error:  # such as a full disk behind standard output
        say(f"Error: {error}", sys.stderr)
        _leave_at_once(FAILURE)
    except SystemExit as leaving:
        # Tidying up after Dask and CUDA would take half a second.
        if isinstance(leaving.code, int) and (leaving.code or "cupy" in sys.modules):
            _leave_at_once(leaving.code)
        raise


def _leave_at_once(status: int) -> NoReturn:
    """The files are in order by now. An ordinary exit would wait for the cancelled tasks to run out."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(status)

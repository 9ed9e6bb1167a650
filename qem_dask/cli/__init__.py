"""The command line: the program itself, and how it exits. The commands are in `commands.py`."""

import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn

import click

from qem_dask._version import VERSION
from qem_dask.cli import commands  # noqa: F401  (importing registers them)
from qem_dask.cli.output import FAILURE, say
from qem_dask.cli.parser import CommandGroup

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # importing makes many, and no garbage


@click.group(
    cls=CommandGroup,
    epilog="For a command's flags and an example: qem-dask COMMAND --help",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, message="qem-dask %(version)s", help="Print the version.")
def app() -> None:
    """Convert 4D-STEM scans to .qem, losing nothing, and work with the result."""


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        app(prog_name="qem-dask")
    except OSError as error:  # such as a full disk behind standard output
        say(f"Error: {error}", sys.stderr)
        _exit_at_once(FAILURE)
    except SystemExit as exiting:
        if isinstance(exiting.code, int):  # tidying up after Dask and CUDA would take up to half a second
            _exit_at_once(exiting.code)
        raise


def _exit_at_once(status: int) -> NoReturn:
    """Exit without waiting for cancelled tasks to run out. The files are in order by now."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(status)

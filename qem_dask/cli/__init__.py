"""The command line."""

import os
import sys
from contextlib import suppress
from typing import NoReturn

from qem_dask.cli.commands import app
from qem_dask.cli.output import FAILURE, say


def main() -> None:
    try:
        app(prog_name="qem-dask")
    except OSError as error:  # such as a full disk behind standard output
        say(f"Error: {error}", sys.stderr)
        _leave_at_once(FAILURE)
    except SystemExit as leaving:
        if isinstance(leaving.code, int) and leaving.code:
            _leave_at_once(leaving.code)
        raise


def _leave_at_once(status: int) -> NoReturn:
    """The files are in order by now. An ordinary exit would wait for the cancelled tasks to run out."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(status)

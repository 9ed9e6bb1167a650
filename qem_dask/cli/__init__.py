"""The command line."""

import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn

from qem_dask.cli.commands import app
from qem_dask.cli.output import FAILURE, say

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # importing makes many, and no garbage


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

"""What the commands print: reports on standard output, warnings and errors on standard error."""

import json
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from click.exceptions import Exit

from qem_dask.errors import QemError, QemWarning, UsageError
from qem_dask.util.text import escaped, with_notes

FAILURE, WRONG_USAGE, INTERRUPTED = 1, 2, 130


def say(text: object, stream: TextIO | None = None) -> None:
    """Print text, escaping control characters and whatever the stream cannot encode."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = escaped(text, keep="\n").encode(encoding, "backslashreplace").decode(encoding)
    # One write, or two threads' lines would mix. A failure must show before the exit status is settled.
    print(f"{text}\n", end="", file=stream, flush=True)


def show(report: Any, as_json: bool) -> None:
    """Print a report, as text or as JSON."""
    if as_json:
        print(json.dumps(report if isinstance(report, dict) else report.as_dict(), indent=2), flush=True)
    else:
        say(report)


@contextmanager
def reporting(as_json: bool = False) -> Iterator[None]:
    """Turn expected errors into one message and an exit status."""
    show_other = warnings.showwarning
    # Dask logs every broken connection with a traceback. What matters reaches the user as an error.
    logging.disable(logging.ERROR)

    def show_warning(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if issubclass(category, QemWarning):
            say(f"Warning: {message}", sys.stderr)
        else:
            show_other(message, category, *place)

    with warnings.catch_warnings():
        warnings.simplefilter("always", QemWarning)
        warnings.showwarning = show_warning  # type: ignore[assignment]
        try:
            yield
        except KeyboardInterrupt as interrupt:
            say(with_notes("Interrupted.", interrupt), sys.stderr)
            raise Exit(INTERRUPTED) from None
        except QemError as error:
            message = with_notes(str(error), error)
            say(f"Error: {message}", sys.stderr)
            if as_json:
                show({"error": message}, as_json)
            raise Exit(WRONG_USAGE if isinstance(error, UsageError) else FAILURE) from None
        finally:
            logging.disable(logging.NOTSET)

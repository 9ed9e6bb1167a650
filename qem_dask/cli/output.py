"""What the commands print: reports on standard output, warnings and errors on standard error."""

import json
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import typer

from qem_dask.errors import QemError, QemWarning, UsageError
from qem_dask.reports import BatchReport, verdict_text
from qem_dask.util.text import counted, escaped, size_text, with_notes
from qem_dask.util.timeline import profile_lines

FAILURE, WRONG_USAGE, INTERRUPTED = 1, 2, 130


def say(text: object, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = escaped(text, keep="\n").encode(encoding, "backslashreplace").decode(encoding)
    print(text, file=stream, flush=True)  # a failure must show before the exit status is settled


def show(report: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report if isinstance(report, dict) else report.as_dict(), indent=2), flush=True)
    else:
        say(batch_text(report) if isinstance(report, BatchReport) else report)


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
            raise typer.Exit(INTERRUPTED) from None
        except QemError as error:
            message = with_notes(str(error), error)
            say(f"Error: {message}", sys.stderr)
            if as_json:
                show({"error": message}, as_json)
            raise typer.Exit(WRONG_USAGE if isinstance(error, UsageError) else FAILURE) from None
        finally:
            logging.disable(logging.NOTSET)


def batch_text(batch: BatchReport) -> str:
    rows = [
        (str(report.source), *_sizes(report.source_bytes, report.output_bytes), verdict_text(report))
        for report in batch.reports
    ]
    rows += [
        (str(each.source), "", "", "", "still being written" if each.still_being_written else "FAILED")
        for each in batch.failures
    ]
    kept = [report for report in batch.reports if report.status != "declined"]
    totals = _sizes(sum(report.source_bytes for report in kept), sum(report.output_bytes for report in kept))
    passed_over = f"{counted(len(batch.passed_over), 'file')} passed over, " if batch.passed_over else ""
    unfinished = sum(failure.still_being_written for failure in batch.failures)
    waiting = f"{unfinished:,} still being written, " if unfinished else ""
    closing = f"{len(batch.failures) - unfinished:,} failed, {waiting}{passed_over}{batch.seconds:.1f} s"
    are_hdf5 = all(row[0].endswith(".h5") for row in rows)
    table = [
        ("source", "HDF5" if are_hdf5 else "size", ".qem", "saved", "verdict"),
        *sorted(rows),
        (counted(len(rows), "acquisition"), *totals, closing),
    ]
    width = max(len(escaped(row[0])) for row in table)
    lines = [
        f"{escaped(name):<{width}}  {before:>8}  {after:>8}  {saved:>5}  {verdict}"
        for name, before, after, saved, verdict in table
    ]
    for report in batch.reports:
        if deletion := report.deletion_lines():
            lines += ["", *map(escaped, [f"{report.source}:", *deletion])]
        if report.profile:
            lines += ["", f"{escaped(report.source)}:", *profile_lines(report.profile)]
    if must_keep := [f"  {escaped(path)}" for report in batch.reports for path in report.must_keep]:
        lines += ["", "Keep these files:", *must_keep]
    return "\n".join(lines + [f"\n{entry}" for entry in (*batch.passed_over, *batch.failures)])


def _sizes(before: int, after: int) -> tuple[str, str, str]:
    return size_text(before), size_text(after), f"{1 - after / before:.0%}" if before else ""

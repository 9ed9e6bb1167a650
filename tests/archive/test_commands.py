"""What all the archive's commands have in common."""

import io
import json
import re
import sys

import pytest
from command_line import run_uncaptured
from damage import overwrite
from qem_files import flip_bit

import qem_dask


def as_terminal(monkeypatch, *streams, columns):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    for stream in streams:
        monkeypatch.setattr(sys, stream, terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(columns))
    return terminal


@pytest.mark.parametrize(
    ("command", "field", "bar"),
    [
        ("protect scan.qem", "reports", "Protecting"),
        ("validate .", "reports", "Validating"),
        ("catalog .", "files", "Reading headers"),
        ("amend scan.qem --note a", "amended", "Verifying"),
        ("repair scan.qem", "repaired", "Repairing"),
        ("export scan.qem saved.npy --salvage", "salvaged", "Checking"),
    ],
)
def test_each_gives_json_and_shows_progress(scan, monkeypatch, command, field, bar):
    if field in ("repaired", "salvaged"):
        qem_dask.protect(scan)
        overwrite(scan, 100_000, 1)
    monkeypatch.chdir(scan.parent)
    monkeypatch.setattr(sys, "stdout", output := io.StringIO())
    terminal = as_terminal(monkeypatch, "stderr", columns=120)
    run_uncaptured(*command.split(), "--json")
    assert json.loads(output.getvalue())[field]
    assert bar in terminal.getvalue()


def test_a_line_is_printed_whole_above_the_bar(protected, monkeypatch):
    terminal = as_terminal(monkeypatch, "stdout", "stderr", columns=40)
    path = protected.rename(protected.with_name("[red]:smile:.qem"))
    flip_bit(path, -1)
    run_uncaptured("validate", path)
    assert re.search(rf"\x1b\[2KError: {re.escape(str(path))} [^\x1b\n]{{40,}}\n", terminal.getvalue())

"""What all the archive's commands have in common."""

import io
import json
import re
import sys

import pytest
from damage import overwrite
from typer.testing import CliRunner

import qem_dask
from qem_dask.cli import app
from qem_dask.util.progress import Progress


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
    def noting(progress, label, total):
        labels.append(label)
        return counting(progress, label, total)

    if field in ("repaired", "salvaged"):
        qem_dask.protect(scan)
        overwrite(scan, 100_000, 1)
    labels, counting = [], Progress.counting
    monkeypatch.setattr(Progress, "counting", noting)
    monkeypatch.chdir(scan.parent)
    result = CliRunner().invoke(app, [*command.split(), "--json"])
    assert json.loads(result.stdout)[field]
    assert any(label.startswith(bar) for label in labels), labels


def test_a_line_is_printed_whole_above_the_bar(protected, monkeypatch):
    (terminal := io.StringIO()).isatty = lambda: True
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(sys, stream, terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "40")
    path = protected.rename(protected.with_name("[red]:smile:.qem"))
    app(["validate", str(path)], standalone_mode=False)
    assert re.search(rf"\x1b\[2K{re.escape(str(path))} is valid[^\x1b\n]* s\n", terminal.getvalue())

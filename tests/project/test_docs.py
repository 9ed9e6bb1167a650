"""The manual's examples run, each page in an empty folder and from top to bottom.

That is every `python` block, and each line of an `sh` block that starts with `qem-dask `. The line before
a block may say `<!-- not run: REASON -->`, or `<!-- needs: MODULE -->` to run only where that is installed.
"""

import glob
import importlib.util
import re
import shlex
import textwrap
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import qem_dask
from qem_dask.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?:<!-- (?P<marker>not run|needs): (?P<detail>[^\n]+?) -->\s*?\n)?"
    r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
FLAG = re.compile(r"--[a-z][a-z0-9-]*")


class Example(NamedTuple):
    language: str
    code: str
    line: int


def examples_in(text):
    for block in BLOCK.finditer(text):
        marker, line = block["marker"], text.count("\n", 0, block.start("code"))
        if marker is None or (marker == "needs" and importlib.util.find_spec(block["detail"])):
            yield Example(block["language"], textwrap.dedent(block["code"]), line)


def commands_in(code):
    """Each command's arguments, with patterns expanded, up to a pipe or a redirection."""
    for line in code.replace("\\\n", " ").splitlines():
        if line.startswith("qem-dask "):
            words = takewhile(lambda word: word not in ("|", ">"), shlex.split(line, comments=True)[1:])
            yield [match for word in words for match in sorted(glob.glob(word)) or [word]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, code, line in examples_in(page.read_text("utf-8")):
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), namespace)
        for arguments in commands_in(code) if language == "sh" else ():
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, f"{page.name}:{line}: {shlex.join(arguments)}\n{result.output}"


def test_markers_skip_only_their_own_block():
    markers = ["<!-- not run: slow -->", "", "<!-- needs: no_such_module -->", "<!-- needs: json -->"]
    text = "".join(f"{marker}\n```python\n{number}\n```\n" for number, marker in enumerate(markers))
    assert [example.code for example in examples_in(text)] == ["1\n", "3\n"]


@pytest.mark.parametrize("name", get_command(app).commands)
def test_each_command_is_described_with_all_its_flags(name):
    page = (ROOT / "docs/command-line.md").read_text("utf-8")
    section = page.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    options = get_command(app).commands[name].params
    assert set(FLAG.findall(section)) == {flag for each in options for flag in each.opts if FLAG.match(flag)}


def test_each_public_function_and_error_is_described():
    page = (ROOT / "docs/python.md").read_text("utf-8")
    names = (name for name in qem_dask.__all__ if name.endswith("Error") or re.match("[a-z]", name))
    assert [name for name in names if not re.search(rf"[`.]{name}\b", page)] == []

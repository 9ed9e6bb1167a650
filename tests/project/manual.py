"""Reads the manual as a Markdown viewer does, and runs its examples.

Every `python` and `sh` block is an example, and a `text` block is what a program prints. A comment on the
line before a block may say one of:

    not run: REASON
    needs: MODULE                  run only where that is installed
    saved as: PATH                 the block is a file, for the examples that follow
    runs until it prints: TEXT     its last command would never end
"""

import glob
import importlib.util
import os
import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import command_line
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
USERS_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
USERS_PAGES.remove(ROOT / "docs/architecture.md")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
JARGON = re.compile(r"page cache|\binodes?\b|\brANS\b|\blanes?\b|\bskeletons?\b", re.IGNORECASE)
MARKER = re.compile(r"<!-- (not run|needs|saved as|runs until it prints): (.+) -->\s*")


class Example(NamedTuple):
    language: str
    code: str
    line: int
    marker: str = ""
    detail: str = ""

    @property
    def can_run_here(self):
        if self.marker == "needs":
            return importlib.util.find_spec(self.detail) is not None
        return self.marker != "not run"


def examples_in(text):
    """Raises for code that a reader could copy, but that would neither run nor say why not."""
    marker = ()
    for token in MarkdownIt().parse(text):
        line = token.map[0] + 1 if token.map else 0
        if token.type == "fence" and token.info != "text":
            if token.info not in ("python", "sh") and marker[:1] not in (("not run",), ("saved as",)):
                raise ValueError(f"line {line}: a block of {token.info!r} cannot be run")
            yield Example(token.info, token.content, line, *marker)
        elif token.type == "code_block":
            raise ValueError(f"line {line}: an indented block does not say its language")
        found = MARKER.fullmatch(token.content) if token.type == "html_block" else None
        marker = found.groups() if found else ()


def links_in(text):
    for token in MarkdownIt().enable("table").parse(text):
        for child in token.children or ():
            if target := child.attrGet("href") or child.attrGet("src"):
                yield target


def anchors_in(text):
    """Of the headings, as GitHub makes them."""
    tokens = MarkdownIt().parse(text)
    headings = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run(example, page, namespace):
    if example.marker == "saved as":
        Path(example.detail).parent.mkdir(parents=True, exist_ok=True)
        Path(example.detail).write_text(example.code, "utf-8")
    elif example.language == "python":
        exec(compile("\n" * example.line + example.code, page, "exec"), namespace)
    else:
        *earlier, last = example.code.replace("\\\n", " ").splitlines()
        for command in earlier:
            _run_command(command)
        if example.marker == "runs until it prints":
            _run_until(last, example.detail)
        else:
            _run_command(last)


def _arguments(command):
    """With patterns expanded, up to a pipe or a redirection."""
    words = takewhile(lambda word: word not in ("|", ">"), shlex.split(command, comments=True)[1:])
    return [match for word in words for match in sorted(glob.glob(word)) or [word]]


def _run_command(command):
    if command.startswith("qem-dask "):
        printed = command_line.run(*_arguments(command)).stdout
        if redirected := re.search(r" > (\S+)$", command):
            Path(redirected[1]).write_text(printed, "utf-8")
    else:
        subprocess.run(command, shell=True, check=True)


def _run_until(command, text):
    no_browser = {**os.environ, "BROWSER": "true", "PYTHONUNBUFFERED": "1"}
    arguments = [sys.executable, "-m", "qem_dask", *_arguments(command)]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=no_browser
    ) as process:
        try:
            assert any(text in line for line in process.stdout), f"{command} ended without {text!r}"
        finally:
            process.terminate()

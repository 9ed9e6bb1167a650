"""Generates the marked parts of docs/reference/command-line.md, from the parser and the reports' docstrings.

To bring the page up to date, run: python tests/cli/reference.py [OUTPUT]
"""

import inspect
import re
import sys
import textwrap
from collections import Counter
from itertools import groupby
from pathlib import Path

from qem_dask import reports
from qem_dask.api.options import docstring_section, parse_entries
from qem_dask.cli import app
from qem_dask.cli.parser import COMMANDS, HelpSection

PAGE = Path(__file__).parents[2] / "docs/reference/command-line.md"
GENERATED = re.compile(r"(<!-- generated: (\w+) ?(\w*) -->\n).*?(<!-- end -->)", re.DOTALL)
LITERAL = re.compile(
    r"--[a-z][a-z0-9-]*|[\w.]*_[\w.]*\w|\b(?!GPU|CPU|URL|SHA|HDF|PNG|JSON)[A-Z]{3,}(\.\w+)*\b"
)
WIDTH = 120


def table(headings, rows):
    lines = [" | ".join(row) for row in (headings, *rows)]
    return "\n".join(
        [f"| {lines[0]} |", "|---" * len(headings) + "|", *(f"| {line} |" for line in lines[1:])]
    )


def markdown(text):
    return LITERAL.sub(r"`\g<0>`", text)


def flags_of(name):
    return [each for each in app.commands[name].params if each.param_type_name == "option"]


def flag_row(flag):
    spellings = [" ".join(filter(None, [flag.opts[0], flag.metavar])), *flag.secondary_opts]
    default = f" Default: {flag.default}." if flag.show_default and flag.default is not None else ""
    return ", ".join(f"`{each}`" for each in spellings), markdown(flag.help) + default


def shared_rows():
    own_flags = (flag for name, spec in COMMANDS.items() if not spec.flags_of for flag in flags_of(name))
    return [row for row, uses in Counter(map(flag_row, own_flags)).items() if uses > 1]


def commands():
    rows = [
        (section, ", ".join(f"[`{name}`](#{name})" for name in COMMANDS if COMMANDS[name].section == section))
        for section in HelpSection
    ]
    return table(("Job", "Commands"), rows)


def shared():
    return table(("Flag", "Effect"), shared_rows())


def command(name):
    spec, flags = COMMANDS[name], flags_of(name)
    words = ["qem-dask", name, *spec.arguments]
    words += [f"{flag.opts[0]} {flag.metavar}" if flag.required else f"[{flag.opts[0]}]" for flag in flags]
    usage = textwrap.fill(" ".join(words), WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    paragraphs = app.commands[name].help.split("\n\n")
    parts = [f"```text\n{usage}\n```"]
    parts += [textwrap.fill(markdown(each), WIDTH, break_on_hyphens=False) for each in paragraphs]
    elsewhere = shared_rows() + [
        flag_row(flag) for flag in (flags_of(spec.flags_of) if spec.flags_of else ())
    ]
    if rows := [row for row in map(flag_row, flags) if row not in elsewhere]:
        parts += [f"These flags are particular to `{name}`:", table(("Flag", "Effect"), rows)]
    return "\n\n".join(parts)


def fields(name):
    entries = parse_entries(docstring_section(inspect.getdoc(getattr(reports, name)), "Attributes"))
    rows = [
        (", ".join(f"`{field}`" for field in names), " ".join(entry.text.split()))
        for entry, names in groupby(entries, entries.get)
    ]
    text = table(("Field", "Meaning"), rows)
    return re.sub(r"\b(None|True|False)\b", lambda word: word[0].lower().replace("none", "null"), text)


def up_to_date(page):
    def regenerated(part):
        opening, kind, name, closing = part.groups()
        generate = {"commands": commands, "shared": shared, "command": command, "fields": fields}[kind]
        return f"{opening}\n{generate(name) if name else generate()}\n\n{closing}"

    return GENERATED.sub(regenerated, page)


if __name__ == "__main__":
    output = Path(sys.argv[1]) if sys.argv[1:] else PAGE
    output.write_text(up_to_date(PAGE.read_text("utf-8")), "utf-8")

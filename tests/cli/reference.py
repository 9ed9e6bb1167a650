"""Generates the marked parts of docs/reference/command-line.md, from the parser and the reports.

To bring the page up to date, run: python tests/cli/reference.py [OUTPUT]
"""

import re
import sys
import textwrap
from collections import Counter
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from qem_dask import reports
from qem_dask.api.options import FLAG_GROUPS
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
    """The rows of the flags that several commands have, in the order of --help."""
    grouped = " ".join(FLAG_GROUPS.values()).split()
    own_flags = [flag for name, spec in COMMANDS.items() if not spec.flags_of for flag in flags_of(name)]
    own_flags.sort(key=lambda flag: grouped.index(flag.name) if flag.name in grouped else -1)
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
    usage = " ".join(["qem-dask", name, *spec.arguments])
    text = f"`{usage}`: {markdown(app.commands[name].help.splitlines()[0])}"
    elsewhere = shared_rows() + [
        flag_row(flag) for flag in (flags_of(spec.flags_of) if spec.flags_of else ())
    ]
    if others := [f"`{flag.opts[0]}`" for flag in flags if flag_row(flag) in elsewhere]:
        text += f" Shared flags: {', '.join(others)}."
    parts = [textwrap.fill(text, WIDTH, break_on_hyphens=False)]
    if rows := [row for row in map(flag_row, flags) if row not in elsewhere]:
        parts.append(table(("Flag", "Effect"), rows))
    return "\n\n".join(parts)


def report_classes():
    """Every report, and every record within one, by name."""
    modules = [import_module(f"{reports.__name__}.{each.name}") for each in iter_modules(reports.__path__)]
    classes = (each for module in modules for each in vars(module).values() if is_dataclass(each))
    return {each.__name__: each for each in classes if each.__name__ not in ("Report", "Table")}


def report_fields():
    rows = [
        (f"`{name}`", ", ".join(f"`{field.name}`" for field in fields(report)))
        for name, report in sorted(report_classes().items())
    ]
    return table(("Report", "Fields"), rows)


def up_to_date(page):
    def regenerated(part):
        opening, kind, name, closing = part.groups()
        generate = {"commands": commands, "shared": shared, "command": command, "reports": report_fields}
        return f"{opening}{generate[kind](name) if name else generate[kind]()}\n\n{closing}"

    return GENERATED.sub(regenerated, page)


if __name__ == "__main__":
    output = Path(sys.argv[1]) if sys.argv[1:] else PAGE
    output.write_text(up_to_date(PAGE.read_text("utf-8")), "utf-8")

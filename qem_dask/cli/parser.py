"""Derives each command's arguments, flags and help from the public function of the same name.

The function is read from its source, and not imported. Importing NumPy, h5py and Dask takes several times as
long as --help does, and a GPU is woken meanwhile. The source also has its docstrings under `python -OO`.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import click

import qem_dask
from qem_dask.api.options import FLAG_GROUPS, described_parameters
from qem_dask.backends import wake_devices
from qem_dask.cli.output import FAILURE, reporting
from qem_dask.util.text import shape_text

_PYTHON_ONLY = {"client", "progress", "log", "stop"}
_NO_DEFAULT = ...  # a parameter that must be given
_FLAG_COLUMN = 22  # a longer flag has its text on the next line
_Run = Callable[..., bool]


class HelpSection(StrEnum):
    """The headings under which --help lists the commands."""

    CONVERT = "Convert"
    LOOK = "Look and find"
    TAKE_OUT = "Take data out"
    KEEP = "Look after an archive"
    START = "Get started"


class CommandSpec(NamedTuple):
    """What a command has beyond its function. `command` describes the fields."""

    run: _Run
    section: HelpSection
    arguments: list[str]
    examples: tuple[str, ...]
    renamed: Mapping[str, str]
    flags_of: str | None
    wakes_gpu: bool


COMMANDS: dict[str, CommandSpec] = {}


def command(
    section: HelpSection,
    arguments: str,
    *examples: str,
    renamed: Mapping[str, str] | None = None,
    flags_of: str | None = None,
    wakes_gpu: bool = True,
) -> Callable[[_Run], _Run]:
    """Register a function as the command of its name.

    The function is called with the keywords of the public function, and returns whether all went well. If it
    takes `as_json`, the command has --json.

    Parameters
    ----------
    section
        Where --help lists the command.
    arguments
        Placeholders for the public function's first parameters, such as "QEM DEST". One that ends in "..."
        takes several values. All other parameters become flags.
    examples
        Command lines for the help, without the program's name.
    renamed
        The flags that are not named after their parameters.
    flags_of
        The function to which the public function passes its other keywords.
    wakes_gpu
        Whether to start the GPU of --backend while the imports run.
    """

    def register(run: _Run) -> _Run:
        COMMANDS[run.__name__] = CommandSpec(
            run, section, arguments.split(), examples, renamed or {}, flags_of, wakes_gpu
        )
        return run

    return register


# Reading a public function


class _Parameter(NamedTuple):
    annotation: str
    default: Any
    placeholder: str
    text: str


@cache
def _functions_in(module: str) -> dict[str, ast.FunctionDef]:
    path = Path(qem_dask.__file__).parent.joinpath(*module.split(".")).with_suffix(".py")
    return {
        node.name: node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.FunctionDef)
    }


def _definition(name: str) -> ast.FunctionDef:
    return _functions_in(qem_dask._MODULE_OF[name])[name]


def _docstring(name: str) -> str:
    return ast.get_docstring(_definition(name)) or ""


def _parameters(name: str) -> dict[str, _Parameter]:
    """Return the parameters of a public function that a command line can give, in order."""
    signature, entries = _definition(name).args, described_parameters(_docstring(name))
    required = [None for _ in signature.args[len(signature.defaults) :]]
    defaults = [*required, *signature.defaults, *signature.kw_defaults]
    return {
        each.arg: _Parameter(
            ast.unparse(each.annotation) if each.annotation else "",
            ast.literal_eval(default) if default else _NO_DEFAULT,
            *entries[each.arg],
        )
        for each, default in zip([*signature.args, *signature.kwonlyargs], defaults, strict=True)
        if each.arg not in _PYTHON_ONLY
    }


# Building a command


class _Command(click.Command):
    """A command whose help lists the main flags first, and the rest in groups."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the flags by group."""
        flags = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        rows = {flag.name: row for flag in flags if (row := flag.get_help_record(ctx))}
        groups = {
            heading: [rows.pop(key) for key in keys.split() if key in rows]
            for heading, keys in FLAG_GROUPS.items()
        }
        for heading, group in {"Options": list(rows.values()), **groups}.items():
            if group:
                with formatter.section(heading):
                    formatter.write_dl(group, col_max=_FLAG_COLUMN)


@cache
def _build_command(name: str) -> click.Command:
    spec, parameters = COMMANDS[name], _parameters(name)
    if spec.flags_of:
        _, *passed_on = _parameters(spec.flags_of).items()  # the first is the source
        parameters |= {key: parameter for key, parameter in passed_on if key not in parameters}
    if "as_json" in inspect.signature(spec.run).parameters:
        parameters["as_json"] = _Parameter("bool", False, "", "Print each report as JSON.")
    arguments = dict(zip(parameters, spec.arguments, strict=False))
    spelling = {key: "--" + key.replace("_", "-") for key in parameters} | {"as_json": "--json"}
    spelling |= {**spec.renamed, **{key: word.removesuffix("...") for key, word in arguments.items()}}

    def help_text(text: str) -> str:
        text = " ".join(text.split()).partition("In Python,")[0].strip()
        return re.sub(r"`([^`]+)`", lambda quoted: spelling.get(quoted[1], quoted[1]), text)

    introduction = re.split(r"\n\n\w+\n-+\n", _docstring(name))[0]
    paragraphs = [help_text(paragraph) for paragraph in introduction.split("\n\n")]
    declared: list[click.Parameter] = []
    for key, parameter in parameters.items():
        if key in arguments:
            paragraphs.append(f"{spelling[key]}: {help_text(parameter.text)}")
            count = -1 if arguments[key].endswith("...") else 1
            declared.append(click.Argument([key], required=True, nargs=count, metavar=arguments[key]))
        else:
            declared.append(_flag(key, spelling[key], parameter, help_text(parameter.text)))

    def callback(**values: Any) -> None:
        for key, parameter in parameters.items():
            if parameter.default is True:  # its flag is --no-KEY
                values[key] = not values[key]
            elif isinstance(values[key], tuple):  # several values, or none
                values[key] = list(values[key]) or parameter.default
        if spec.wakes_gpu and "backend" in values and values.get("scheduler") is None:
            wake_devices(values["backend"])
        with reporting(values.get("as_json", False)):
            has_succeeded = spec.run(**values)
        if not has_succeeded:
            raise click.exceptions.Exit(FAILURE)

    heading = "Examples:" if len(spec.examples) > 1 else "Example:"
    examples = ["\b", heading, *(f"  qem-dask {line}" for line in spec.examples)]  # \b keeps the lines apart
    text = "\n\n".join(filter(None, paragraphs))
    return _Command(name, callback=callback, params=declared, help=text, epilog="\n".join(examples))


def _flag(key: str, spelling: str, parameter: _Parameter, text: str) -> click.Option:
    """Declare the flag that gives the keyword `key`."""
    annotation, default, negated = parameter.annotation, parameter.default, f"--no-{spelling[2:]}"
    if annotation == "bool" and default:
        return click.Option([negated, key], is_flag=True, help=f"Do not {text[0].lower()}{text[1:]}")
    if annotation == "bool":
        return click.Option([spelling, key], is_flag=True, help=text)
    if annotation == "bool | None":
        return click.Option([f"{spelling}/{negated}", key], default=None, help=text)
    # Anything but a number stays text, which the function parses as it does for a caller in Python.
    kind = {"int": int, "float": float}.get(annotation.removesuffix(" | None"), str)
    option = partial(click.Option, [spelling, key], type=kind, metavar=parameter.placeholder or "VALUE")
    if "Sequence[" in annotation:
        return option(multiple=True, default=None, help=f"{text} May be repeated.")
    if default is _NO_DEFAULT:
        return option(required=True, help=text)
    shown = shape_text(default) if isinstance(default, tuple) else default
    return option(default=shown, show_default=True, help=text)


class _LazyCommands(Mapping[str, click.Command]):
    """The commands by name. Only the one that is asked for is built."""

    def __getitem__(self, name: str) -> click.Command:
        return _build_command(name)

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class CommandGroup(click.Group):
    """The program, which holds the registered commands and lists them by section."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _LazyCommands()  # type: ignore[assignment]

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List the commands by section."""
        width = max(map(len, COMMANDS))
        for section in HelpSection:
            names = [name for name, spec in COMMANDS.items() if spec.section == section]
            with formatter.section(section):
                formatter.write_dl([(name.ljust(width), _docstring(name).split("\n")[0]) for name in names])

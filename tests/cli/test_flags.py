"""A command passes its function what the flags say, and otherwise the function's own defaults."""

import inspect
import shlex

import pytest
from command_line import run as run_command

import qem_dask

ONLY_IN_PYTHON = {"client", "progress", "log", "stop"}


class CalledError(Exception):
    """Carries the arguments out of the stand-in for a public function."""


@pytest.fixture
def arguments_for(monkeypatch):
    """Return a function that runs a command line, and gives the arguments of its call by name."""

    def run(line):
        name, *_ = words = shlex.split(line)
        signature = inspect.signature(getattr(qem_dask, name))

        def record(*arguments, **keywords):
            given = signature.bind(*arguments, **keywords).arguments
            raise CalledError(given.pop("options", {}) | given)

        with monkeypatch.context() as patch, pytest.raises(CalledError) as called:  # noqa: PT012
            patch.setattr(qem_dask, name, record)
            run_command(*words)
        return called.value.args[0]

    return run


def defaults_of(name):
    parameters = inspect.signature(getattr(qem_dask, name)).parameters.values()
    return {
        each.name: each.default
        for each in parameters
        if each.default is not each.empty and each.name not in ONLY_IN_PYTHON
    }


@pytest.mark.parametrize(
    "line",
    [
        "amend a",
        "catalog a",
        "convert a",
        "export a b",
        "info a",
        "preview a --out b",
        "repair a",
        "restore a b",
        "verify a b",
        "view a",
        "watch a --out b",
    ],
)
def test_each_keyword_has_a_flag_with_the_same_default(arguments_for, line):
    assert arguments_for(line).items() >= defaults_of(line.split()[0]).items()


def test_watch_has_the_flags_of_convert(arguments_for):
    assert arguments_for("watch a --out b").items() >= (defaults_of("convert") | {"out": "b"}).items()


@pytest.mark.parametrize(
    ("line", "keyword", "value"),
    [
        ("convert a b", "source", ["a", "b"]),
        ("convert a --older-than 1.5", "older_than", 1.5),
        ("convert a --channel 2", "channel", "2"),
        ("amend a --mirrored", "mirrored", True),
        ("amend a --no-mirrored", "mirrored", False),
        ("amend a --note 'one note' --note two", "note", ["one note", "two"]),
        ("repair a --from b --from c", "copies", ["b", "c"]),
        ("export a b --bin 2", "bin", 2),
        ("view a --no-browser", "browser", False),
        ("simulate a", "scan_shape", "64x64"),
    ],
)
def test_a_flag_gives_its_keyword(arguments_for, line, keyword, value):
    given = arguments_for(line)[keyword]
    assert (given, type(given)) == (value, type(value))

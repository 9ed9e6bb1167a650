"""A program written against a release keeps working.

released_surface.json lists what has been released. Run as a script, this file prints today's
surface, to replace that file with at a release.
"""

import dataclasses
import functools
import inspect
import json
from pathlib import Path

import pytest
import typer.main

import qem_dask
from qem_dask.cli import app
from qem_dask.reports import Failure

RECORD = Path(__file__).with_name("released_surface.json")
ADDED = []  # the public names that are not released yet
REQUIRED = "required"


def parameters(function):
    """Each by name, with its position if it has one, and its default."""
    return {
        name: f"{'keyword' if each.kind is each.KEYWORD_ONLY else position}, "
        + (
            REQUIRED
            if each.default is each.empty and each.kind is not each.VAR_KEYWORD
            else "a function"
            if inspect.isfunction(each.default)
            else repr(each.default)
        )
        for position, (name, each) in enumerate(inspect.signature(function).parameters.items())
    }


def members(kind):
    if issubclass(kind, BaseException):
        return {base.__name__: "base" for base in kind.__mro__}
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    special = [name for name in vars(kind) if name.endswith(("__", "_html_")) and callable(vars(kind)[name])]
    public = [name for name in dir(kind) if not name.startswith("_")]
    return dict.fromkeys(sorted({*fields, *special, *public} - {"__replace__"}), "member")


def flags(command):
    return {
        (name if name.startswith("-") else f"argument {position}"): REQUIRED
        if each.required
        else repr(getattr(each.default, "value", each.default))
        for position, each in enumerate(command.params)
        for name in each.opts
    }


@functools.cache
def surface():
    found = {"qem_dask": {name: "member" for name in qem_dask.__all__ if hasattr(qem_dask, name)}}
    # Failure has no public name, but a BatchReport hands it out.
    for name, value in (
        {name: getattr(qem_dask, name) for name in qem_dask.__all__} | {"Failure": Failure}
    ).items():
        if inspect.isfunction(value):
            found[f"{name}()"] = parameters(value)
        elif inspect.isclass(value):
            found[name] = members(value)
            if dataclasses.is_dataclass(value):
                found[f"{name}()"] = parameters(value)
            for method, function in inspect.getmembers(value, inspect.isfunction):
                if not method.startswith("_"):
                    found[f"{name}.{method}()"] = parameters(function)
    program = typer.main.get_command(app)
    found["qem-dask"] = flags(program)
    return found | {f"qem-dask {name}": flags(command) for name, command in program.commands.items()}


@pytest.mark.parametrize("name", json.loads(RECORD.read_text()))
def test_what_was_released_is_still_there_and_what_is_new_is_optional(name):
    released, today = json.loads(RECORD.read_text())[name], surface()[name]
    assert {key: today.get(key) for key in released} == released
    assert [key for key in today.keys() - released if today[key].endswith(REQUIRED)] == []


def test_no_name_becomes_public_by_accident():
    assert sorted(qem_dask.__all__) == sorted({*json.loads(RECORD.read_text())["qem_dask"], *ADDED})


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))

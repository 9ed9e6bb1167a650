"""Everything public documents its parameters and its result, with an example that works."""

import doctest
import inspect
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import qem_dask


def public_callables():
    """Yield each function and class of `__all__`, and the public methods that we define for those classes."""
    for name in qem_dask.__all__:
        value = getattr(qem_dask, name)
        if callable(value):
            yield name, value
        for member, method in inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else ():
            if not member.startswith("_") and str(getattr(method, "__module__", "")).startswith("qem_dask"):
                yield f"{name}.{member}", method


PUBLIC = dict(public_callables())


def docstring_of(name):
    value = PUBLIC[name]
    return inspect.cleandoc(value.__doc__ or "") if inspect.isclass(value) else inspect.getdoc(value) or ""


def docstring_section(docstring, title):
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True)).get(title, "").strip()


def described_in(docstring, title):
    """Return the names that head an indented text in a section. A heading may list several."""
    headings = re.findall(r"^\**(\w[\w, ]*).*\n +\S", docstring_section(docstring, title), re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(headings)))


def parameters_of(value):
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return set()  # an exception, which takes only its message
    return set(inspect.signature(value).parameters) - {"self"}


def test_methods_are_found():
    assert {"convert", "Scan", "Scan.virtual_image", "ConversionReport.as_dict"} <= PUBLIC.keys()


@pytest.mark.parametrize("name", PUBLIC)
def test_parameters_result_and_an_example_are_documented(name):
    value, docstring = PUBLIC[name], docstring_of(name)
    parameters = described_in(docstring, "Parameters")
    attributes = described_in(docstring, "Attributes")
    assert parameters_of(value) - attributes == parameters - attributes
    if not inspect.isclass(value) and inspect.signature(value).return_annotation not in (None, "None"):
        assert docstring_section(docstring, "Returns") or docstring_section(docstring, "Yields")
    assert ">>> " in docstring_section(docstring, "Examples")


@pytest.mark.slow
def test_the_command_line_and_the_functions_work_without_docstrings():
    def output(*arguments):
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout

    asking = ("-m", "qem_dask", "convert", "--help")
    assert "--delete-source" in output("-OO", *asking)
    assert output("-OO", *asking) == output(*asking)
    assert output("-OO", "-c", "from qem_dask import *; print(convert.__doc__)") == "None\n"


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """A folder with scans/standard_master.h5 and its copy, scans/standard.qem."""
    folder = tmp_path_factory.mktemp("examples")
    qem_dask.convert(qem_dask.simulate(folder / "scans"))
    return folder


def one_name_for_each_docstring():
    return list({docstring_of(name): name for name in PUBLIC if ">>> " in docstring_of(name)}.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", one_name_for_each_docstring())
def test_the_example_works(name, example_files, tmp_path, monkeypatch):
    folder = shutil.copytree(example_files, tmp_path / "files")
    monkeypatch.chdir(folder)
    examples = doctest.DocTestParser().get_doctest(
        docstring_of(name), {"qem_dask": qem_dask, "np": np}, name, None, 0
    )
    messages = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(examples, out=messages.append)
    assert not messages, "".join(messages)
    monkeypatch.undo()
    shutil.rmtree(folder, ignore_errors=True)  # each is about 80 MB

"""The reference of the command line is up to date, and leaves out no command, exit status or JSON field."""

import inspect
import re
import subprocess
import sys
from dataclasses import fields

import pytest
from acquisitions import poisson, write_acquisition
from cli import reference

import qem_dask

PAGE = reference.PAGE.read_text("utf-8")


def generated_part(label):
    return PAGE.partition(f"<!-- generated: {label} -->")[2].partition("<!-- end -->")[0]


def names_under(heading):
    return set(re.findall(r"`(\w+)`", PAGE.partition(f"\n### Of {heading}\n")[2].partition("\n#")[0]))


def test_the_generated_parts_are_up_to_date(tmp_path):
    # In a new process, since --backend would list the tests' own backends here.
    subprocess.run([sys.executable, reference.__file__, tmp_path / "page.md"], check=True)
    assert (tmp_path / "page.md").read_text("utf-8") == PAGE, "Run: python tests/cli/reference.py"


@pytest.mark.parametrize("name", reference.COMMANDS)
def test_each_command_is_described(name):
    assert f"qem-dask {name}" in generated_part(f"command {name}")


@pytest.mark.parametrize("name", reference.report_classes())
def test_each_field_of_a_report_is_described(name):
    report = reference.report_classes()[name]
    names = {field.name for field in fields(report)}
    row = generated_part("reports").partition(f"| `{name}` |")[2].partition("\n")[0]
    assert names <= set(re.findall(r"`(\w+)`", row))
    assert names <= set(re.findall(r"\w+", " ".join(re.findall(r"^\w.*", inspect.getdoc(report), re.M)[1:])))


def test_each_fact_of_info_is_described(tmp_path):
    report = qem_dask.convert(write_acquisition(tmp_path, poisson((2, 2, 4, 4))))
    assert qem_dask.info(report.source).keys() | qem_dask.info(report.output).keys() <= names_under("info")


def test_each_exit_status_is_described():
    assert re.findall(r"^\| (\d+) \|", PAGE, re.MULTILINE) == ["0", "1", "2", "130"]

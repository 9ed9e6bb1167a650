"""The reference leaves out no exit status, job or JSON field. test_docs.py checks the flags."""

import re
from dataclasses import fields, is_dataclass

import pytest
from acquisitions import poisson, write_acquisition
from project.manual import ROOT
from typer.main import get_command

import qem_dask
from qem_dask import reports
from qem_dask.cli import app, output

PAGE = (ROOT / "docs/reference/command-line.md").read_text("utf-8")
SECTIONS = {
    "ConversionReport": "convert",
    "VerificationReport": "verify",
    "CatalogReport": "catalog",
    "ExportReport": "export and restore",
    "ValidationReport": "validate",
    "ProtectionReport": "protect",
    "RepairReport": "repair",
    "AmendmentReport": "amend",
    **dict.fromkeys(("BatchReport", "ArchiveReport", "Failure", "PassedOver"), "several files"),
    **dict.fromkeys(("DoctorReport", "BackendCheck", "ExtraCheck"), "doctor"),
}


def names_under(heading):
    return set(re.findall(r"`(\w+)`", PAGE.partition(f"\n### Of {heading}\n")[2].partition("\n#")[0]))


@pytest.mark.parametrize("name", [name for name, value in vars(reports).items() if is_dataclass(value)])
def test_each_field_of_a_report_is_described(name):
    assert {field.name for field in fields(getattr(reports, name))} <= names_under(SECTIONS[name])


def test_each_fact_of_info_is_described(tmp_path):
    report = qem_dask.convert(write_acquisition(tmp_path, poisson((2, 2, 4, 4))))
    assert qem_dask.info(report.source).keys() | qem_dask.info(report.output).keys() <= names_under("info")
    assert report.as_dict().keys() <= names_under("convert")


def test_each_exit_status_is_described():
    statuses = [0, output.FAILURE, output.WRONG_USAGE, output.INTERRUPTED]
    assert re.findall(r"^\| (\d+) \|", PAGE, re.MULTILINE) == list(map(str, statuses))


def test_commands_stand_under_the_jobs_of_help():
    for name, command in get_command(app).commands.items():
        assert re.search(rf"^\| {command.rich_help_panel} \|.*\(#{name}\)", PAGE, re.MULTILINE), name

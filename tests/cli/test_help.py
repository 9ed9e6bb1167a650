"""--help lists every command in a section, its examples run, and neither it nor info imports Dask."""

import re
import shutil
import subprocess
import sys

import faults
import pytest
from acquisitions import poisson, write_acquisition
from command_line import COMMANDS, run
from project import manual

import qem_dask

ENDLESS = {"view": "Viewing 1 scan", "watch": "verified"}
SLOW = {"doctor", "preview", *ENDLESS}


def help_of(*command):
    return run(*command, "--help", terminal_width=78).stdout


@pytest.fixture(scope="module")
def named_files(tmp_path_factory):
    """A folder with the files that the examples name."""
    folder = tmp_path_factory.mktemp("examples")
    master = write_acquisition(folder / "monday", poisson((4, 4, 16, 16)))
    qem_dask.convert(master, folder / "scan.qem", verify=True)
    (folder / "archive").mkdir()
    shutil.copy(folder / "scan.qem", folder / "archive")
    (folder / "last_month.json").write_text(run("catalog", folder / "archive", "--json").stdout)
    return folder


def test_each_command_has_one_whole_line_in_its_section():
    sections = dict(re.findall(r"^(\w[\w ]+):\n((?:  .+\n)+)", help_of(), re.MULTILINE))
    lines = [line for title, text in sections.items() if title != "Options" for line in text.splitlines()]
    assert sorted(line.split()[0] for line in lines) == sorted(COMMANDS)
    assert lines[0].split()[0] == "convert"


def flags_by_heading(name):
    sections = re.findall(r"^(\w[\w ]+):\n((?:  .+\n)+)", help_of(name), re.MULTILINE)
    return {heading: re.findall(r"^  (?:-h, )?(--[\w-]+)", text, re.MULTILINE) for heading, text in sections}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_each_flag_once_and_only_a_few_to_a_heading(name):
    groups = flags_by_heading(name).values()
    flags = [each.opts[0] for each in COMMANDS[name].params if each.param_type_name == "option"]
    assert sorted(flag for group in groups for flag in group) == sorted([*flags, "--help"])
    assert max(map(len, groups)) <= 8


def test_the_flags_that_most_conversions_need_come_first():
    first, *_ = flags_by_heading("convert").values()
    assert {"--out", "--verify", "--delete-source"} <= set(first)
    assert not {"--narrow", "--via-hdf5", "--profile", "--backend"} & set(first)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in COMMANDS]
)
def test_the_examples_of_a_command_run(name, named_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(named_files, tmp_path / "files"))
    # test_doctor.py tries the other backends.
    faults.wrap(
        monkeypatch.setattr,
        "doctor's backends",
        lambda kinds: [each for each in kinds() if "cpu" in each.names],
    )
    examples = re.findall(rf"^ +(qem-dask {name}\b.*)", help_of(name), re.MULTILINE)
    assert examples
    marker = ("runs until it prints", ENDLESS[name]) if name in ENDLESS else ()
    for example in examples:
        hurry = " --settle 0.2 --patience 0.2" if name == "watch" else ""
        manual.run(manual.Example("sh", example + hurry, 0, *marker), name, {})


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_neither_jargon_nor_python_types(name):
    assert manual.JARGON.findall(help_of(name)) == re.findall(r"<\w.*>", help_of(name)) == []


LIST_IMPORTS = """
import sys
from qem_dask import backends
backends.wake_devices = lambda name: sys.exit("a GPU was woken")
from qem_dask.cli import app
heavy = {"cupy", "dask", "distributed", "h5py", "matplotlib", "numpy", "wgpu"}
for command in sys.argv[1:]:
    app(command.split(), standalone_mode=False)
    print("imported:", *sorted(heavy & set(sys.modules)))
"""


def test_help_and_info_import_no_dask_and_start_no_gpu(named_files):
    commands = ["--help", "convert --help", "info scan.qem", "info monday/scan_master.h5"]
    result = subprocess.run(
        [sys.executable, "-c", LIST_IMPORTS, *commands], capture_output=True, text=True, cwd=named_files
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert re.findall("imported: ?(.*)", result.stdout) == ["", "", "h5py numpy", "h5py numpy"]

"""doctor, and the lines that install what is missing."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from acquisitions import cli

from qem_dask.api import doctoring
from qem_dask.backends.cuda import driver
from qem_dask.util import extras

ROOT = Path(__file__).parents[2]


def test_the_extras_are_those_of_the_package():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for_users = {name: tuple(declared[name]) for name in declared.keys() - {"test", "lint", "wheels"}}
    assert {name: extra.requirements for name, extra in extras.EXTRAS.items()} == for_users


@pytest.mark.skipif(os.name != "posix", reason="the stand-in for Python is a shell script")
@pytest.mark.parametrize("shell", ["sh", "bash", "zsh"])
@pytest.mark.parametrize("name", ["my env (2)", "it's $HOME!"])
def test_a_line_reaches_pip_whole_through_a_shell(tmp_path, monkeypatch, shell, name):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (python := tmp_path / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(extras, "find_spec", lambda name: True)
    monkeypatch.setattr(extras, "has_package", lambda name: name == "cupy-cuda13x")
    command = [shell, "-c", extras.extra_line("cuda12")]
    words = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stdout.splitlines()
    removal, wanted = ["-m", "pip", "uninstall", "-y", "cupy-cuda13x"], ["cupy-cuda12x[ctk]>=14", "numpy>=2"]
    assert words == [*removal, "-m", "pip", "install", *wanted]


def test_a_line_for_cmd_has_double_quotes(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: True)
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setattr(sys, "executable", r"C:\Program Files\Python\python.exe")
        line = extras.install_line("wgpu>=0.33")
    assert line == r'"C:\Program Files\Python\python.exe" -m pip install "wgpu>=0.33"'


def test_an_environment_of_uv_has_no_pip(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(sys, "executable", "/env/python")
    assert extras.extra_line("s3") == "uv pip install s3fs --python /env/python"


class Driver:
    def __init__(self, version, capabilities):
        def giving(answer):
            return lambda result, *arguments: setattr(result._obj, "value", answer(*arguments))

        self.cuInit = lambda flags: 0
        self.cuDriverGetVersion = giving(lambda: version)
        self.cuDeviceGetCount = giving(lambda: len(capabilities))
        self.cuDeviceGet = giving(lambda index: index)
        self.cuDeviceGetAttribute = giving(lambda which, device: capabilities[device][which - 75])
        self.cuDeviceGetName = lambda name, size, device: setattr(name, "value", b"GPU %d" % device)


@pytest.mark.parametrize(
    ("version", "capabilities", "installed", "extra"),
    [
        (12080, [(9, 0)], None, "cuda12"),
        (13000, [(9, 0)], None, "cuda13"),
        (13000, [(9, 0), (7, 0)], None, "cuda12"),  # CUDA 13 has dropped Volta
        (13000, [(9, 0)], "cupy-cuda12x", "cuda12"),
        (12080, [(9, 0)], "cupy-cuda13x", "cuda12"),
        (0, [], None, "cuda12"),
        (0, [], "cupy-cuda13x", "cuda13"),
    ],
)
def test_the_extra_matches_the_driver(monkeypatch, version, capabilities, installed, extra):
    monkeypatch.setattr(driver, "has_package", lambda name: name == installed)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: Driver(version, capabilities))
    assert driver.matching_extra() == extra
    cuda = {12080: "12.8", 13000: "13.0"}.get(version)
    names = [f"GPU {index}, with a driver for CUDA {cuda}" for index in range(len(capabilities))]
    assert driver.describe_gpus() == names


def test_the_real_driver_agrees_with_cupy(gpu):
    import cupy

    first, properties = driver._gpus()[0], cupy.cuda.runtime.getDeviceProperties(0)
    assert first.name == properties["name"].decode()
    assert first.capability == (properties["major"], properties["minor"])
    assert extras.is_installed(driver.matching_extra())


def test_a_backend_that_writes_other_bytes_has_failed():
    cpu = {"status": "works", "problem": None, "digests": ["a"]}
    assert doctoring._backend_check("gpu", cpu, cpu).status == "works"
    assert doctoring._backend_check("gpu", cpu | {"digests": ["b"]}, cpu).status == "failed"


@pytest.mark.slow
def test_every_backend_that_is_present_converts_and_verifies():
    result = cli("doctor", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, result.stderr, report["ok"]) == (0, "", True), report
    backends = {each["name"]: each for each in report["backends"]}
    required = {"cuda": "QEM_DASK_REQUIRE_GPU", "webgpu": "QEM_DASK_REQUIRE_WEBGPU"}
    for name in ("cpu", *(name for name, variable in required.items() if os.environ.get(variable))):
        assert (backends[name]["status"], backends[name]["counts_compared"]) == ("works", 2 * 64 * 96 * 96)
        assert backends[name]["devices"]
    assert "portable" in backends["cpu"]["devices"][0]
    assert backends[report["auto"]]["status"] == "works"
    assert {"qem-dask", "Python", "numpy", "h5py"} <= report["versions"].keys()


@pytest.mark.slow
def test_a_driver_that_ends_its_process_hides_nothing_else(tmp_path):
    (tmp_path / "wgpu.py").write_text("import os; os.write(2, b'device lost'); os._exit(99)")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = cli("doctor", env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "-1"})
    assert (result.returncode, result.stderr) == (1, "")
    assert "webgpu   FAILED: its process ended with status 99: device lost" in result.stdout
    assert "cuda     no GPU found" in result.stdout
    assert "cpu      works" in result.stdout
    assert result.stdout.endswith("FAILED: webgpu. Use --backend cpu.\n")

"""The recipes in graphs/ run as they stand."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from acquisitions import names_in, poisson, write_acquisition
from clusters import Processes, environment
from qem_files import flip_bit
from systems import lists_sockets, posix_only

import qem_dask

pytestmark = pytest.mark.slow

RECIPES = Path(__file__).parents[2] / "graphs"
DATA = poisson((4, 8, 6, 6))


@pytest.fixture
def master(tmp_path):
    return write_acquisition(tmp_path / "source", DATA, 20)


def run(recipe, *arguments, **variables):
    program = "bash" if recipe.endswith(".sh") else sys.executable
    command = [program, RECIPES / recipe, *arguments]
    result = subprocess.run(command, env=environment(**variables), capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def succeeds(*arguments, **variables):
    status, printed = run(*arguments, **variables)
    assert status == 0, printed
    assert f"verified: all {DATA.size:,} counts" in printed or "verified, complete" in printed
    return printed


def test_local_and_verify(master, tmp_path):
    output = tmp_path / "scan.qem"
    succeeds("local.py", master, output)
    succeeds("verify.py", output, master)
    flip_bit(output, 100)
    status, printed = run("verify.py", output, master)
    assert (status, printed.startswith(f"{output} is damaged")) == (1, True)


def test_compose(master, tmp_path):
    assert f"{DATA.sum():,} counts in all" in succeeds("compose.py", master, tmp_path / "scan.qem")


@lists_sockets
def test_scheduler(master, tmp_path):
    with Processes(tmp_path) as cluster:
        cluster.scale(1, preload=None)
        succeeds("scheduler.py", cluster.address, master.parent, tmp_path / "out")
        for process in (cluster.scheduler, *cluster.workers):
            assert {each.laddr.ip for each in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}
    assert names_in(tmp_path / "out") == ["scan.qem"]


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")
@posix_only("Slurm")
def test_slurm_with_a_stand_in_for_srun(master, tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nexec "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    succeeds("slurm.sh", master.parent, tmp_path / "out", PATH=path, SLURM_CPUS_PER_TASK="1", INTERFACE="lo")
    assert names_in(tmp_path / "out") == ["scan.qem"]
    assert (qem_dask.open(tmp_path / "out" / "scan.qem")[...] == DATA).all()

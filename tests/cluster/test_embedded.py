"""The embedded cluster is a polite guest. Each test has a process of its own, in which it first starts."""

import os
import subprocess
import sys
import textwrap

import faults
import pytest
from acquisitions import poisson, write_acquisition
from clusters import environment

_PREAMBLE = "import sys, dask, distributed, qem_dask\nmaster = sys.argv[1]\n"


@pytest.fixture
def run(tmp_path):
    master = write_acquisition(tmp_path, poisson((40, 40, 12, 12)))

    def run(script, **variables):
        command = [sys.executable, "-W", "ignore", "-c", _PREAMBLE + textwrap.dedent(script), master]
        done = subprocess.run(
            command, env=environment(**variables), capture_output=True, text=True, timeout=faults.DEADLINE
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.mark.slow
def test_it_says_nothing_and_leaves_the_users_logging_and_settings_alone(run):
    done = run("""
        import copy, logging
        logging.getLogger("distributed.scheduler").setLevel(logging.INFO)
        settings = copy.deepcopy(dask.config.config)
        qem_dask.convert(master, verify=True)
        logging.getLogger("distributed.scheduler").info("the user's own")
        logging.getLogger("distributed.worker").warning("theirs too")
        assert dask.config.config == settings
    """)
    assert [line.rpartition(" - ")[2] for line in done.stderr.splitlines()] == [
        "the user's own",
        "theirs too",
    ]


@pytest.mark.slow
def test_it_takes_no_settings_that_are_meant_for_other_clusters(run, tmp_path):
    (tmp_path / "file").touch()
    script = """
        import time
        with dask.annotate(resources={"GPU": 1}):
            qem_dask.convert(master, dry=True)
        time.sleep(1)
        print(qem_dask.convert(master, verify=True).verified)
    """
    settings = {
        "DASK_DISTRIBUTED__WORKER__LIFETIME__DURATION": "100ms",
        "DASK_DISTRIBUTED__SCHEDULER__IDLE_TIMEOUT": "100ms",
        "DASK_DISTRIBUTED__WORKER__PRELOAD": "['no_such_module']",
        "DASK_DISTRIBUTED__CLIENT__PRELOAD": "['no_such_module']",
        "DASK_TEMPORARY_DIRECTORY": str(tmp_path / "file" / "below"),
    }
    done = run(script, **settings)
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.parametrize("with_client", [False, True])
@pytest.mark.slow
def test_a_forked_child_gets_its_own(run, with_client):
    done = run(f"""
        import multiprocessing
        if {with_client}:
            loopback = dict(dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0")
            client = distributed.Client(processes=False, n_workers=1, **loopback)
        copy = qem_dask.convert(master, verify=True).output
        scans = [qem_dask.open(copy), qem_dask.load(copy), qem_dask.open(master)]
        expected = [scan.mean_pattern().sum() + scan[3, 4].sum() for scan in scans]

        def work(number):
            report = qem_dask.convert(master, f"{{master}}{{number}}.qem", verify=True)
            return report.verified, scans[number].mean_pattern().sum() + scans[number][3, 4].sum()

        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(work, range(3)) == [(True, each) for each in expected])
        print(qem_dask.verify(copy, master).verified)
    """)
    assert done.stdout == "True\nTrue\n"

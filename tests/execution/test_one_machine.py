"""A run on one machine is a polite guest. Each test has a process of its own."""

import os
import subprocess
import sys
import textwrap

import faults
import pytest
from acquisitions import poisson, write_acquisition
from clusters import environment
from dask.callbacks import Callback

import qem_dask

_PREAMBLE = "import sys, qem_dask\nmaster = sys.argv[1]\n"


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
def test_it_imports_no_distributed_opens_no_socket_and_ignores_dasks_settings(run):
    done = run("""
        import dask, dask.diagnostics, psutil
        dask.diagnostics.ProgressBar(minimum=0).register()
        with dask.config.set(scheduler="processes"), dask.annotate(resources={"GPU": 1}):
            copy = qem_dask.convert(master, verify=True).output
            qem_dask.export(copy, f"{master}.npy", verify=True)
            qem_dask.open(copy).mean_pattern()
        print("distributed" in sys.modules, psutil.Process().net_connections())
    """)
    assert (done.stdout, done.stderr) == ("False []\n", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.parametrize("with_client", [False, True])
@pytest.mark.slow
def test_a_forked_child_gets_its_own(run, with_client):
    done = run(f"""
        import distributed, multiprocessing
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


def test_a_users_graph_that_is_interrupted_does_not_keep_its_output_locked(tmp_path, monkeypatch):
    faults.shrink(monkeypatch.setattr)
    master = write_acquisition(tmp_path, poisson((40, 512, 4, 4)))

    def press_ctrl_c(key, *_):  # Dask calls it on the main thread
        if key[0].startswith("seal"):
            raise KeyboardInterrupt

    # `kept` holds the traceback, as a notebook does.
    with Callback(posttask=press_ctrl_c), pytest.raises(KeyboardInterrupt) as kept:
        qem_dask.conversion_graph(master, backend="cpu").compute(scheduler="threads")
    report = qem_dask.convert(master, verify=True)
    assert (report.verified, report.resumed_frames > 0, bool(kept.traceback)) == (True, True, True)


def test_a_plain_conversion_runs_code_in_at_most_40_files(run):
    done = run("""
        import os, threading
        qem_dask.convert(master, f"{master}.qem", backend="cpu")  # it imports, and finds the plugins
        files = set()

        def note(frame, event, _):
            if event == "call":
                files.add(frame.f_code.co_filename)

        threading.setprofile(note)
        sys.setprofile(note)
        qem_dask.convert(master, backend="cpu")
        sys.setprofile(None)
        package = os.path.dirname(qem_dask.__file__) + os.sep
        print(*(name.removeprefix(package) for name in list(files) if name.startswith(package)), sep="\\n")
    """)
    files = set(done.stdout.splitlines())
    files.discard("storage\\windows.py")  # it stands in for functions that `os` has elsewhere
    assert os.path.join("codecs", "standard.py") in files  # which runs on another thread
    assert len(files) <= 40, sorted(files)


@pytest.mark.slow
def test_the_command_imports_only_what_a_plain_conversion_needs(tmp_path):
    master = write_acquisition(tmp_path, poisson((2, 2, 4, 4)))
    command = [sys.executable, "-X", "importtime", "-m", "qem_dask", "convert", master, "--backend", "cpu"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "qem_dask.conversion.graph" in imported
    ours = ("archive", "exports", "scan", "reports.archive", "sources.binary.layout", "sources.zarr_chunks")
    assert imported.isdisjoint(["html.parser", *(f"qem_dask.{name}" for name in ours)])

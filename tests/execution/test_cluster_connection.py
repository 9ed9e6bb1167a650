"""Reaching a scheduler, and losing it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from shutil import which

import dask
import faults
import pytest
from acquisitions import cli, names_in, poisson, write_acquisition
from clusters import Processes, environment, make_sample, unused_address
from messages import assert_names, raises_naming
from qem_files import body_of
from systems import kills_a_peer

import qem_dask
from qem_dask import UsageError
from qem_dask.errors import NoWorkersError, SchedulerError

pytestmark = pytest.mark.slow


@pytest.fixture
def master(tmp_path):
    return write_acquisition(tmp_path / "source", poisson((4, 4, 5, 5)))


@pytest.mark.parametrize("form", ["tcp://{}", "http://{}", "tcp://{}x", "tls://{}"])
def test_an_address_that_leads_to_no_scheduler_is_one_clear_error(master, form):
    address = form.format(unused_address().removeprefix("tcp://"))
    result = cli("convert", master, "--scheduler", address)
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert_names(message, address, "--scheduler")
    assert len(names_in(master.parent)) == 2


def test_arguments_that_name_no_cluster_are_refused(master):
    with raises_naming(SchedulerError, "nonsense://127.0.0.1"):
        qem_dask.convert(master, scheduler="nonsense://127.0.0.1")
    with raises_naming(UsageError, "distributed.Client"):
        qem_dask.convert(master, client="a text")
    with raises_naming(UsageError, "client", "scheduler"):
        qem_dask.convert(master, client=object(), scheduler=unused_address())


@kills_a_peer
def test_losing_the_workers_and_then_the_scheduler_loses_no_work(tmp_path, monkeypatch):
    sample, output = make_sample(tmp_path), tmp_path / "scan.qem"
    faults.shrink(monkeypatch.setattr)
    with Processes(tmp_path, CUDA_VISIBLE_DEVICES="") as cluster, ThreadPoolExecutor() as pool:

        def convert_until_a_task_hangs(marker):
            cluster.scale(1).client.run(faults.plant, "encode", faults.linger, marker, 10)
            running = pool.submit(qem_dask.convert, sample.master, output, scheduler=cluster.address)
            faults.victim(marker)
            return running

        for point in ("first worker seconds", "next worker seconds"):
            faults.swap(monkeypatch.setattr, point, 0.2)
        with raises_naming(NoWorkersError, cluster.address):
            qem_dask.convert(sample.master, output, client=cluster.client)
        with raises_naming(NoWorkersError, "--backend"):
            qem_dask.convert(sample.master, output, client=cluster.scale(1).client, backend="cuda")

        running = convert_until_a_task_hangs(tmp_path / "first")
        cluster.scale(0)
        with pytest.raises(NoWorkersError):
            running.result()

        running = convert_until_a_task_hangs(tmp_path / "second")
        cluster.scheduler.kill()
        with pytest.raises(SchedulerError) as raised:
            running.result()
        assert raised.value.__notes__  # on how to resume
    assert not output.exists()
    assert qem_dask.convert(sample.master, output).resumed_frames > 10 * faults.CHUNK_FRAMES
    assert body_of(output) == sample.body


@pytest.mark.skipif(not which("openssl"), reason="making a certificate needs openssl")
def test_dasks_tls_settings_apply(master, tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {"require-encryption": True, "default-scheme": "tls", "tls.ca-file": certificate}
    for role in ("scheduler", "worker", "client"):
        settings |= {f"tls.{role}.key": key, f"tls.{role}.cert": certificate}
    settings = {f"distributed.comm.{name}": value for name, value in settings.items()}
    variables = {
        "DASK_" + name.upper().replace(".", "__").replace("-", "_"): str(value)
        for name, value in settings.items()
    }
    with dask.config.set(settings), Processes(tmp_path, "tls", **variables) as cluster:
        cluster.scale(1)
        assert cluster.address.startswith("tls://127.0.0.1")
        assert qem_dask.convert(master, scheduler=cluster.address, verify=True).verified
        with (
            dask.config.set(dict.fromkeys(settings)),
            raises_naming(SchedulerError, cluster.address, "TLS"),
        ):
            qem_dask.convert(master, scheduler=cluster.address, dry=True)
    # The same settings must not stop a run without a scheduler.
    assert cli("convert", master, "--dry", env=environment(**variables)).returncode == 0

"""Real scheduler and worker processes, with workers that fail in every way."""

import copy
import errno
import os
import shutil
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import faults
import numpy as np
import psutil
import pytest
from acquisitions import names_in, poisson, shard_of, write_acquisition
from clusters import CHUNKS, Processes, finish, make_sample, start_driver
from detectors import write_merlin
from distributed import Client, default_client, get_task_stream
from layouts import counts
from messages import raises_naming, warns_naming
from qem_files import body_of, flip_bit
from systems import IS_WINE, KILLED, kills_a_peer

import qem_dask
from qem_dask import DamagedFileError, OutputError, QemWarning, SourceError, WorkerError
from qem_dask.errors import GpuMemoryError, OtherFilesError, SourceUnreadableError

pytestmark = pytest.mark.slow

WINDOW = 12  # two results for each of two tasks on each of three workers


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return make_sample(tmp_path_factory.mktemp("sample"))


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        yield processes


@pytest.fixture
def cluster(processes, monkeypatch):
    """Three healthy workers. Whatever a test does, the cluster must hold nothing afterwards."""
    faults.shrink(monkeypatch.setattr)
    yield processes.scale(3)
    faults.restore()
    for worker in processes.workers:
        if worker.poll() is None:
            psutil.Process(worker.pid).resume()
    processes.client.run(faults.restore)
    faults.wait_until(processes.holds_nothing)


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "scan.qem"


@pytest.fixture
def convert(cluster, sample, output):
    def convert(**options):
        report = qem_dask.convert(
            sample.master, output, **{"client": cluster.client, "backend": "cpu"} | options
        )
        assert body_of(output) == sample.body
        # Wine lists a deleted file for as long as a frozen worker has it open.
        deleted = [*output.parent.glob(".*.journal"), *output.parent.glob("*.partial-*")] if IS_WINE else []
        assert set(names_in(output.parent)) - {path.name for path in deleted} == {output.name}
        return report

    return convert


@pytest.fixture
def impatient(monkeypatch):
    faults.swap(monkeypatch.setattr, "stall seconds", 1)
    faults.swap(monkeypatch.setattr, "latecomer seconds", 0.5)


@pytest.fixture
def log(cluster, tmp_path):
    cluster.client.run(faults.log_events, tmp_path / "log")
    faults.log_events(tmp_path / "log")
    return tmp_path / "log"


def processes_in(log, kind):
    return {process for *_, process in faults.events(log, kind)}


def test_a_series_is_converted_and_deleted_on_a_cluster(cluster, sample, tmp_path, output):
    frames = sample.data.reshape(-1, *sample.data.shape[-2:])[:2400]
    master = write_acquisition(tmp_path / "raw", frames, 700)
    options = {"client": cluster.client, "backend": "cpu"}
    report = qem_dask.convert(master, output, scan_shape="20x30", delete_source=True, patience=0, **options)
    assert (report.verified, report.complete, len(report.parts), names_in(master.parent)) == (
        True,
        True,
        4,
        [],
    )
    restored = qem_dask.restore(output, tmp_path / "back", **options).output
    assert qem_dask.verify(output, restored, **options).counts_compared == frames.size


def test_three_workers_share_the_work_and_write_the_same_body(cluster, convert, sample, log):
    report = convert(verify=True, source_hashes=True)
    assert report.counts_compared == sample.data.size
    workers = {worker.pid for worker in cluster.workers}
    (writer,) = processes_in(log, "write")
    assert (processes_in(log, "encode"), writer in workers) == (workers, True)


def test_the_compact_codec_gives_the_same_body_on_a_cluster(cluster, sample, output):
    options = {"codec": "compact", "backend": "cpu"}
    report = qem_dask.convert(sample.master, output, client=cluster.client, verify=True, **options)
    assert report.body_sha256 == qem_dask.convert(sample.master, dry=True, **options).body_sha256


@kills_a_peer
def test_one_worker_writes_it_too_and_others_may_join(cluster, convert, tmp_path, impatient):
    cluster.scale(1)
    assert convert(verify=True).verified
    # The first worker is stuck until the end, so only one that joins can finish the scan.
    cluster.client.run(faults.plant, "encode", faults.linger, tmp_path / "marker")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(convert, overwrite=True)
        faults.victim(tmp_path / "marker")
        cluster.scale(3)
        assert running.result().status == "converted"
    faults.let_go(tmp_path / "marker")


@pytest.mark.parametrize(("point", "after"), [("encode", 5), ("record", 20), ("compare", 2), ("unlock", 0)])
@kills_a_peer
def test_a_killed_worker_costs_only_time_even_the_sinks(cluster, convert, log, tmp_path, point, after):
    cluster.client.run(faults.plant, point, faults.die, tmp_path / "marker", after)
    assert convert(verify=True).verified
    assert [worker.poll() for worker in cluster.workers].count(KILLED) == 1
    # A new attempt encodes the first window again. Until it begins, Dask repeats whatever the other workers
    # had encoded for the lost one, for as long as it is given. So only the sink's own share is certain.
    if point in ("record", "compare"):
        encoded = Counter(chunk for _, chunk, _ in faults.events(log, "encode"))
        assert [encoded[chunk] for chunk in range(WINDOW, 20, 3)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("point", "fault", "after"),
    [("encode", faults.linger, 5), ("encode", faults.freeze, 5), ("write", faults.freeze, 20)],
)
def test_a_worker_that_wakes_after_publishing_changes_nothing(
    cluster, convert, output, tmp_path, impatient, point, fault, after
):
    cluster.client.run(faults.plant, point, fault, tmp_path / "marker", after)
    assert convert(verify=True).status == "converted"
    published = output.read_bytes()
    faults.let_go(tmp_path / "marker")
    faults.wait_until(cluster.holds_nothing)
    faults.wait_until(lambda: names_in(output.parent) == [output.name])
    assert output.read_bytes() == published


def test_a_sink_that_wakes_on_the_point_of_publishing_changes_nothing(
    cluster, convert, output, tmp_path, impatient
):
    cluster.client.run(faults.plant, "publish", faults.freeze, tmp_path / "marker", 0)
    assert convert().resumed_frames == CHUNKS * faults.CHUNK_FRAMES
    published = output.stat()
    faults.let_go(tmp_path / "marker")
    faults.wait_until(cluster.holds_nothing)
    faults.wait_until(lambda: names_in(output.parent) == [output.name])
    assert output.stat().st_ino == published.st_ino


@pytest.mark.parametrize("computed_by", ["convert", "the user"])
def test_encoding_waits_for_a_slow_writer(cluster, convert, sample, output, tmp_path, computed_by):
    cluster.client.run(faults.log_events, tmp_path / "log", 0.05)
    if computed_by == "convert":
        convert()
    else:
        with Client(cluster.address):
            qem_dask.conversion_graph(sample.master, output).compute()
    assert len(processes_in(tmp_path / "log", "write")) == 1
    # The sink has a backlog of its own.
    assert 1 < faults.greatest_lead(tmp_path / "log") <= WINDOW + 4 < CHUNKS


@kills_a_peer
@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGINT])
def test_a_driver_that_ends_leaves_the_cluster_clean_and_its_work_to_resume(
    cluster, convert, sample, output, tmp_path, end
):
    cluster.client.run(faults.plant, "encode", faults.linger, tmp_path / "marker", 10)
    driver = start_driver(
        "encode", "die", "convert", sample.master, "--out", output, "--scheduler", cluster.address
    )
    faults.victim(tmp_path / "marker")
    driver.send_signal(end)
    status, errors = finish(driver)
    faults.let_go(tmp_path / "marker")
    faults.wait_until(cluster.holds_nothing)
    assert (output.exists(), "Traceback" in errors) == (False, False)
    assert end != signal.SIGINT or (status, f"{output.name}.partial-*" in errors) == (130, True)
    assert convert(verify=True).resumed_frames


def test_a_failed_sync_on_a_worker_is_not_tried_again(cluster, convert, output, tmp_path):
    cluster.client.run(faults.plant, "sync", partial(faults.fail, errno.EIO), tmp_path / "marker", 0)
    with raises_naming(OutputError, "tcp://127", output, os.strerror(errno.EIO)):
        convert()
    assert names_in(output.parent) == []


def test_a_task_that_fails_once_is_run_again(cluster, convert, tmp_path):
    cluster.client.run(faults.plant, "encode", partial(faults.fail, errno.EIO), tmp_path / "marker")
    convert()
    assert (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "error",
    [GpuMemoryError("GPU 0 is full."), SourceUnreadableError("Cannot read it."), MemoryError()],
    ids=lambda error: type(error).__name__,
)
def test_a_task_that_fails_for_its_workers_reason_is_tried_on_another(cluster, convert, error):
    addresses = [cluster.address_of(each.pid) for each in cluster.workers]
    cluster.client.run(faults.break_encoding, error, workers=addresses[:2])
    assert convert().status == "converted"
    cluster.client.run(faults.break_encoding, error, workers=addresses[2:])
    with raises_naming((WorkerError, SourceError), "tcp://127", *error.args):
        convert(overwrite=True)


def test_a_deletion_rests_on_this_process_alone(cluster, tmp_path, monkeypatch):
    master, compared = write_acquisition(tmp_path / "raw", poisson((4, 8, 6, 6))), []
    faults.at(
        monkeypatch.setattr, "compare", lambda backend: compared.append((backend.name, master.exists()))
    )
    report = qem_dask.convert(master, tmp_path, client=cluster.client, delete_source=True, patience=0)
    assert (compared, bool(report.deleted)) == ([("cpu", True)], True)


def test_every_worker_that_verifies_first_drops_its_own_cache(cluster, convert, sample, tmp_path):
    output = convert().output
    cluster.client.run(faults.log_drops, tmp_path / "drops")
    qem_dask.verify(output, sample.master, client=cluster.client)
    # A worker drops again if another has read some pages back in meanwhile.
    expected = {("drop", output.stat().st_ino, worker.pid) for worker in cluster.workers}
    assert set(faults.events(tmp_path / "drops")) == expected


def test_a_qem_is_re_encoded_and_compared_on_the_cluster(cluster, convert, sample, output):
    other = convert().output.with_name("other.qem")
    assert qem_dask.export(output, other, codec="compact", verify=True, client=cluster.client).verified
    assert qem_dask.verify(other, output, client=cluster.client).counts_compared == sample.data.size


def test_the_plain_graphs_chain_on_the_cluster(cluster, sample, output):
    graph = qem_dask.verification_graph(qem_dask.conversion_graph(sample.master, output), sample.master)
    assert graph.compute(scheduler=cluster.client).counts_compared == sample.data.size
    assert (body_of(output), names_in(output.parent)) == (sample.body, [output.name, "scan.qem.verified"])


def test_a_count_too_large_in_the_last_frame_starts_a_wider_file(cluster, tmp_path):
    data = poisson((8, 512, 4, 5), np.uint32)
    data[-1, -1, 0, 0] = 70_000
    master = write_acquisition(tmp_path, data, 1000)
    report = qem_dask.convert(master, client=cluster.client, verify=True)
    assert report.codec == "typed-lanes"
    assert np.array_equal(qem_dask.open(report.output)[...], data)
    assert len(names_in(tmp_path)) == 7


def test_a_worker_of_another_version_is_named_before_any_work(cluster, convert, sample, output):
    address = cluster.address_of(cluster.workers[1].pid)
    cluster.client.run(faults.claim_version, "0.0.1", workers=[address])
    with raises_naming(WorkerError, address, "0.0.1", qem_dask.__version__):
        convert()
    with raises_naming(WorkerError, address, "0.0.1"):
        qem_dask.convert(sample.master.parent, output.parent, client=cluster.client)
    assert names_in(output.parent) == []


def test_a_worker_without_the_package_is_named(cluster, convert):
    address = cluster.address_of(cluster.workers[1].pid)
    cluster.client.run(faults.lose_probe, workers=[address])
    with raises_naming(WorkerError, address, "qem_dask", qem_dask.__version__):
        convert()


@pytest.mark.parametrize("other", ["nowhere", "."], ids=["absent", "another version"])
def test_a_worker_that_lacks_the_source_is_named(cluster, convert, sample, tmp_path, other):
    address, shard = cluster.address_of(cluster.workers[0].pid), shard_of(sample.master, 2)
    cluster.client.run(faults.see_instead, shard, tmp_path / other, workers=[address])
    with raises_naming(OtherFilesError, address, shard) as raised:
        convert()
    with pytest.raises(FileNotFoundError) as absent:
        (tmp_path / "nowhere").stat()
    assert (absent.value.strerror in str(raised.value)) == (other == "nowhere")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a path that leads each process elsewhere")
@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
@pytest.mark.parametrize("is_equal", [True, False])
def test_workers_that_see_another_file_at_the_path_must_show_equal_bytes(
    cluster, tmp_path, monkeypatch, kind, is_equal
):
    data = poisson((4, 8, 6, 6))
    other = data if is_equal else data + (np.arange(data.size) == 500).reshape(data.shape).astype(data.dtype)
    for folder, values in ((tmp_path / "here", data), (tmp_path / "there", other)):
        if kind == "hdf5":
            name = write_acquisition(folder, values, chunks=None).name
        else:
            name, create = "scan.zarr", pytest.importorskip("zarr", "3").create_array
            create(str(folder / name), data=values, chunks=(1, 8, 6, 6), compressors=None)
        for path in folder.rglob("*"):
            os.utime(path, (1, 1))
    monkeypatch.chdir(tmp_path / "here")
    cluster.client.run(os.chdir, tmp_path / "there")
    convert = partial(
        qem_dask.convert, f"/proc/self/cwd/{name}", tmp_path / "scan.qem", client=cluster.client
    )
    if is_equal:
        assert convert(verify=True).verified
    else:
        with raises_naming(OtherFilesError, "/proc/self/cwd"):
            convert(verify=True)
    cluster.client.run(os.chdir, "/")


def test_the_sink_goes_where_the_output_is_seen(cluster, convert, output, tmp_path, log):
    addresses = [cluster.address_of(each.pid) for each in cluster.workers]
    cluster.client.run(faults.see_instead, output.parent, tmp_path / "nowhere", workers=addresses[:2])
    assert convert(verify=True).verified
    assert (processes_in(log, "write"), len(processes_in(log, "encode"))) == ({cluster.workers[2].pid}, 3)
    shutil.rmtree(log)
    cluster.client.run(faults.see_instead, output.parent, tmp_path / "nowhere", workers=addresses[2:])
    with warns_naming(QemWarning, output.parent):
        assert convert(verify=True, overwrite=True).verified
    assert processes_in(log, "write") == processes_in(log, "encode") == {os.getpid()}


def test_a_worker_that_is_frozen_from_the_start_is_named_and_left_out(cluster, convert, impatient):
    address = cluster.address_of(cluster.workers[0].pid)
    psutil.Process(cluster.workers[0].pid).suspend()
    with warns_naming(QemWarning, address):
        assert convert(verify=True).verified


@kills_a_peer
def test_a_stuck_cluster_is_an_error_not_a_hang(cluster, convert, tmp_path, monkeypatch):
    faults.swap(monkeypatch.setattr, "stall seconds", 0.02)
    cluster.scale(1).client.run(faults.plant, "encode", faults.linger, tmp_path / "marker")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(convert)
        faults.victim(tmp_path / "marker")
        faults.swap(monkeypatch.setattr, "hung seconds", 3)
        with raises_naming(WorkerError, *cluster.client.nthreads()):
            running.result()
    faults.let_go(tmp_path / "marker")


def test_bad_input_is_the_same_error_as_on_one_machine(cluster, tmp_path):
    master = write_acquisition(tmp_path, poisson((4, 512, 4, 5)), 1000)
    output = qem_dask.convert(master, client=cluster.client).output
    flip_bit(output, -100)
    with raises_naming(DamagedFileError, output, "(3, 0)", "(3, 511)"):
        qem_dask.validate(output, client=cluster.client)
    shard_of(master, 2).unlink()
    with raises_naming(SourceError, "scan_data_000002.h5"):
        qem_dask.convert(master, client=cluster.client, overwrite=True)


def test_a_notebooks_client_does_the_work_and_is_left_as_found(cluster, sample, output):
    mask = np.tri(12, dtype=bool)
    with Client(cluster.address) as client:
        own, settings = client.submit(abs, -7), copy.deepcopy(dask.config.config)
        with get_task_stream(client) as stream:
            qem_dask.convert(sample.master, output, scheduler=cluster.address)
            assert qem_dask.verify(output, sample.master).counts_compared == sample.data.size
            assert qem_dask.validate(output).counts_decoded == sample.data.size
            for path in (output, sample.master):
                image = qem_dask.open(path).virtual_image(mask)
                assert np.array_equal(image, sample.data[..., mask].sum(-1))
            assert qem_dask.open(output).to_dask().sum().compute() == sample.data.sum()
        names = {dask.utils.key_split(task["key"]) for task in stream.data}
        assert names >= {"encode", "sink", "seal", "verify", "publish", "validate", "reduce"}
        assert (default_client(), own.result()) == (client, 7)
        assert dask.config.config == settings
        faults.wait_until(lambda: list(client.futures) == [own.key])


def test_each_of_many_workers_is_used_and_learns_its_own_memory_limit(sample, output):
    """Dask lists only five workers, unless it is asked for all."""
    loopback = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
    options = {"n_workers": 6, "threads_per_worker": 1, "memory_limit": 5 * 2**30, "host": "127.0.0.1"}
    with (
        pytest.MonkeyPatch.context() as patch,
        Client(processes=False, protocol="tcp", **options, **loopback) as client,
    ):
        limits = []
        faults.swap(patch.setattr, "limit memory", limits.append)
        assert qem_dask.convert(sample.master, output, client=client, verify=True).verified
    assert limits == [5 * 2**30] * 6


def test_results_can_come_through_the_scheduler(cluster, convert):
    with Client(cluster.address, set_as_default=False, direct_to_workers=False) as client:
        assert convert(client=client).status == "converted"


def test_a_folder_fills_the_cluster_with_a_sink_on_each_worker(cluster, tmp_path, log):
    for seed in range(6):
        write_acquisition(tmp_path / "in", poisson((6, 512, 4, 5), seed=seed), stem=f"scan{seed}")
    batch = qem_dask.convert(tmp_path / "in", tmp_path / "qem", scheduler=cluster.address, verify=True)
    assert ([report.verified for report in batch.reports], batch.failures) == ([True] * 6, ())
    assert names_in(tmp_path / "qem") == [f"scan{seed}.qem" for seed in range(6)]
    shares = Counter(process for *_, process in faults.events(log, "encode"))
    assert processes_in(log, "write") == set(shares) == {worker.pid for worker in cluster.workers}
    assert min(shares.values()) >= 4  # of 36


@pytest.mark.parametrize("command", ["verify", "validate", "export", "re-encode", "amend"])
def test_each_command_spreads_a_folder_of_small_scans_over_the_cluster(cluster, tmp_path, command):
    raw, archive = tmp_path / "raw", tmp_path / "archive"
    for seed in range(8):
        write_acquisition(raw, poisson((4, 8, 4, 5), seed=seed), stem=f"scan{seed}")
    qem_dask.convert(raw, archive, codec="standard")
    call = {
        "verify": partial(qem_dask.verify, archive, raw),
        "validate": partial(qem_dask.validate, archive),
        "export": partial(qem_dask.export, archive, tmp_path / "out", format="npy"),
        "re-encode": partial(qem_dask.export, archive, archive, codec="compact"),
        "amend": partial(qem_dask.amend, archive, voltage_kv=80),
    }[command]
    # A scan is one task, and no task goes on until each worker has begun one.
    cluster.client.run(faults.meet_at, "task", tmp_path / "arrived", 3)
    batch = call(client=cluster.client, backend="cpu")
    assert (len(batch.reports), batch.failures) == (8, ())
    assert set(names_in(tmp_path / "arrived")) == {str(worker.pid) for worker in cluster.workers}


@kills_a_peer
def test_a_users_graph_survives_the_loss_of_its_sink(cluster, sample, output, tmp_path):
    cluster.client.run(faults.plant, "record", faults.die, tmp_path / "marker", 20)
    with Client(cluster.address):
        assert qem_dask.conversion_graph(sample.master, output).compute().resumed_frames
    assert (body_of(output), names_in(output.parent)) == (sample.body, [output.name])


@kills_a_peer
@pytest.mark.parametrize(
    ("point", "after", "copied"),
    [
        ("write", 20, [("sink", number) for number in range(1, 22)]),
        ("write", CHUNKS - 1, [("sink", number) for number in range(1, CHUNKS + 1)]),
        ("publish", 0, [("seal", 0)]),
    ],
    ids=["a chunk", "the last chunk", "the header"],
)
def test_a_users_graph_redoes_what_only_its_lost_sink_had_done(
    cluster, sample, output, tmp_path, point, after, copied
):
    # Dask does not repeat a task whose result another worker holds.
    cluster.client.run(faults.plant, point, faults.linger, tmp_path / "marker", after)
    with Client(cluster.address) as client:
        graph = qem_dask.conversion_graph(sample.master, output)
        token = graph.key[0].removeprefix("publish-")
        keys = [graph.key, *((f"{name}-{token}", number) for name, number in copied)]
        running, *results = client.get(graph.dask, keys, sync=False)
        home = faults.victim(tmp_path / "marker")
        client.replicate(results)
        psutil.Process(home).kill()
        assert running.result().resumed_frames
    assert (body_of(output), names_in(output.parent)) == (sample.body, [output.name])


def test_a_users_graph_refuses_a_worker_that_it_could_not_check(cluster, tmp_path):
    master = write_acquisition(tmp_path, poisson((4, 8, 6, 6)))
    graph = qem_dask.conversion_graph(master)
    os.replace(shutil.copy2(master, tmp_path / "twin"), master)
    with raises_naming(OtherFilesError, master):
        graph.compute(scheduler=cluster.client)
    assert len(names_in(tmp_path)) == 2


def test_a_users_graph_never_writes_into_a_folder_that_only_a_worker_sees(
    cluster, sample, tmp_path, monkeypatch
):
    if sys.platform != "linux":
        pytest.skip("only Linux has a path that leads each process elsewhere")
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    cluster.client.run(os.chdir, tmp_path / "there")
    build = partial(qem_dask.conversion_graph, sample.master, "/proc/self/cwd/scan.qem")
    with Client(cluster.address), raises_naming(OutputError, "scan.qem"):
        build()
    with raises_naming(OtherFilesError, "/proc/self/cwd"):
        build().compute(scheduler=cluster.client)
    cluster.client.run(os.chdir, "/")
    assert names_in(tmp_path / "there") == []


def test_a_sink_that_wakes_before_making_its_file_spares_its_successors(
    cluster, convert, tmp_path, impatient
):
    frozen, successor = tmp_path / "frozen", tmp_path / "successor"
    cluster.client.run(faults.plant, "make room", faults.freeze, frozen, 0)
    cluster.client.run(faults.plant, "finish", faults.linger, successor, 0)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(convert)
        faults.victim(successor)
        faults.let_go(frozen)
        woken = cluster.address_of(faults.victim(frozen))
        cluster.client.submit(int, workers=[woken]).result()  # its one thread has finished the late task
        faults.let_go(successor)
        assert running.result().status == "converted"


@kills_a_peer
def test_losing_another_worker_while_publishing_costs_only_time(cluster, convert, tmp_path):
    cluster.client.run(faults.plant, "unlock", faults.linger, tmp_path / "marker", 0)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(convert, verify=True)
        home = faults.victim(tmp_path / "marker")
        first_keys = set(cluster.client.futures)
        next(worker for worker in cluster.workers if worker.pid != home).kill()
        faults.wait_until(lambda: set(cluster.client.futures) - first_keys)  # the graph is submitted again
        faults.let_go(tmp_path / "marker")
        assert running.result().verified


@kills_a_peer
def test_amending_succeeds_if_its_worker_dies_just_after_publishing(cluster, convert, output, tmp_path):
    convert()
    cluster.client.run(faults.plant, "unlock", faults.die, tmp_path / "marker", 0)
    with Client(cluster.address):
        assert qem_dask.amend(output, voltage_kv=123).amended
    assert faults.victim(tmp_path / "marker") != os.getpid()
    assert (len(qem_dask.info(output)["amendments"]), names_in(output.parent)) == (1, [output.name])


@kills_a_peer
def test_ctrl_c_while_the_sink_compares_by_itself_leaves_its_worker_alive(cluster, convert, output, tmp_path):
    other = make_sample(tmp_path, chunks=CHUNKS, seed=1)
    convert()
    cluster.client.run(faults.plant, "compare", faults.linger, tmp_path / "marker", 0)
    arguments = ("convert", other.master, "--out", output, "--overwrite", "--scheduler", cluster.address)
    driver = start_driver("encode", "die", *arguments)
    faults.victim(tmp_path / "marker")
    driver.send_signal(signal.SIGINT)
    assert finish(driver)[0] == 130
    faults.let_go(tmp_path / "marker")
    faults.wait_until(cluster.holds_nothing)
    assert len(cluster.client.run(os.getpid)) == 3


def test_other_formats_are_read_by_the_workers(cluster, tmp_path, log):
    pytest.importorskip("rsciio")
    data = counts(30, 40)
    pytest.importorskip("zarr").save_array(str(tmp_path / "store.zarr"), data)
    for source in (write_merlin(tmp_path / "scan.mib", data), tmp_path / "store.zarr"):
        report = qem_dask.convert(source, client=cluster.client, backend="cpu", via_hdf5=True)
        assert (report.verified, report.complete) == (True, True)
        assert len(faults.events(log, "encode")) == 3
        shutil.rmtree(log)

"""A cluster of several hosts, each a network namespace with mounts of its own, and links that are cut.

`make test-hosts` runs these in a network namespace that is not connected to anything. In there, the scheduler
and each worker listen on a loopback address of their own namespace, and a bridge routes between those.
"""

import os
import shutil
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import faults
import pytest
from acquisitions import names_in, shard_of
from clusters import CHUNKS, Processes, make_sample
from messages import raises_naming, warns_naming
from qem_files import body_of, flip_bit

import qem_dask
from qem_dask import QemWarning, WorkerError

pytestmark = pytest.mark.skipif(
    not os.environ.get("QEM_DASK_IN_PRIVATE_NETWORK"), reason="it needs namespaces: run make test-hosts"
)

HOSTS = 4
ROUTE_LOOPBACK = "echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet"


def shell(script, inside=()):
    subprocess.run([*inside, "sh", "-ec", script], check=True)


class Host:
    """Namespaces that a sleeping process keeps alive, with a link to the bridge."""

    def __init__(self, number):
        self.address, self._link = f"127.1.0.{number}", f"host{number}"
        command = ["unshare", "--net", "--mount", "sh", "-c", "echo && exec cat"]
        self._keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._keeper.stdout.readline()
        self.enter = ["nsenter", "--net", "--mount", f"--target={self._keeper.pid}", "--preserve-credentials"]
        shell(f"""
            ip link add name {self._link} type veth peer name uplink netns {self._keeper.pid}
            ip link set dev {self._link} master hub up
        """)
        self.run(f"""
            {ROUTE_LOOPBACK}
            ip link set dev lo up
            ip address del 127.0.0.1/8 dev lo
            ip address add {self.address}/32 dev lo
            ip link set dev uplink up
            ip route add 127.0.0.0/8 dev uplink src {self.address}
        """)

    def run(self, script):
        shell(script, self.enter)

    def cut(self):
        """Drop every packet without a word, as a failed switch does. The host goes on running."""
        shell(f"ip link set dev {self._link} nomaster")

    def reconnect(self):
        shell(f"ip link set dev {self._link} master hub")

    def close(self):
        shell(f"ip link del dev {self._link}")
        self._keeper.communicate()


@pytest.fixture(scope="module")
def hub():
    shell(f"""
        {ROUTE_LOOPBACK}
        ip link set dev lo up
        ip address del 127.0.0.1/8 dev lo
        ip address add 127.0.0.1/32 dev lo
        ip link add name hub type bridge
        ip link set dev hub up
        ip route add 127.1.0.0/24 dev hub src 127.0.0.1
    """)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return make_sample(tmp_path_factory.mktemp("sample"))


@pytest.fixture
def cluster(hub, tmp_path, monkeypatch):
    """One worker on each host. `cluster.hosts` gives the host of each worker's process."""
    faults.shrink(monkeypatch.setattr)
    hosts = [Host(number + 1) for number in range(HOSTS)]
    try:
        with Processes(tmp_path) as processes:
            processes.hosts = {processes.add_worker(host.address, host.enter).pid: host for host in hosts}
            processes.client.wait_for_workers(HOSTS, timeout=faults.DEADLINE)
            processes.client.run(faults.log_events, tmp_path / "log")
            yield processes
    finally:
        for host in hosts:
            host.close()


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "scan.qem"


def tasks_by_process(tmp_path, kind):
    return Counter(process for *_, process in faults.events(tmp_path / "log", kind))


def test_a_folder_gives_every_host_counts_to_encode_and_a_file_to_write(cluster, sample, output, tmp_path):
    scans = 2 * HOSTS
    for number in range(scans):
        shutil.copytree(sample.master.parent, tmp_path / "night" / str(number))
    batch = qem_dask.convert(tmp_path / "night", output.parent, client=cluster.client, verify=True)
    assert [(each.verified, body_of(each.output)) for each in batch.reports] == [(True, sample.body)] * scans
    encoded = tasks_by_process(tmp_path, "encode")
    print("chunks encoded by each host:", sorted(encoded.values()))
    assert min(encoded[process] for process in cluster.hosts) > scans * CHUNKS / HOSTS / 2
    assert set(tasks_by_process(tmp_path, "write")) == set(cluster.hosts)


@pytest.mark.parametrize(("point", "after"), [("encode", 5), ("write", 20), ("compare", 2), ("publish", 0)])
def test_a_cut_link_costs_only_time_and_its_host_changes_nothing_later(
    cluster, sample, output, tmp_path, point, after
):
    marker = tmp_path / "marker"
    cluster.client.run(faults.plant, point, faults.linger, marker, after)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(qem_dask.convert, sample.master, output, client=cluster.client, verify=True)
        host = cluster.hosts[faults.victim(marker)]
        host.cut()
        if point != "publish":  # the host goes on with its task, and still reaches the disk
            faults.let_go(marker)
        assert running.result().verified
    published = output.read_bytes()
    assert body_of(output) == sample.body

    faults.let_go(marker)
    host.reconnect()
    faults.wait_until(cluster.holds_nothing)
    assert (output.read_bytes(), names_in(output.parent)) == (published, [output.name])


def test_only_a_host_that_mounts_the_output_writes_it(cluster, sample, output, tmp_path):
    *others, (writer, last) = cluster.hosts.items()
    for _, host in others:
        host.run(f"mount -t tmpfs none {output.parent}")
    assert qem_dask.convert(sample.master, output, client=cluster.client, verify=True).verified
    assert set(tasks_by_process(tmp_path, "write")) == {writer}
    assert set(tasks_by_process(tmp_path, "encode")) == set(cluster.hosts)

    last.run(f"mount -t tmpfs none {output.parent}")
    with warns_naming(QemWarning, output.parent):
        alone = qem_dask.convert(sample.master, output.with_name("alone.qem"), client=cluster.client)
    assert body_of(output) == body_of(alone.output) == sample.body


def test_a_host_with_other_bytes_at_the_path_is_named(cluster, sample, output, tmp_path):
    shard, host = shard_of(sample.master, 2), next(iter(cluster.hosts.values()))
    other = shutil.copy(shard, tmp_path / "other.h5")
    flip_bit(other, shard.stat().st_size // 2)
    shutil.copystat(shard, other)
    host.run(f"mount --bind {other} {shard}")
    with raises_naming(WorkerError, host.address, shard.name):
        qem_dask.convert(sample.master, output, client=cluster.client)
    assert names_in(output.parent) == []

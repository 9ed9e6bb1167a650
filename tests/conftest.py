import gc
import os
import signal
import socket
from pathlib import Path

import faults
import kernel_calls  # noqa: F401  (it adds the tests' own backends)
import pytest
import systems  # noqa: F401  (it makes up for Wine)
from hypothesis import HealthCheck, settings

from qem_dask.backends import choice, webgpu
from qem_dask.backends.choice import get_backend
from qem_dask.errors import WorkerError
from qem_dask.util.threads import per_process

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(20_000)
# A background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


# All that a software adapter runs, since it is slow.
CONTRACT_FOLDERS = ("backends", "codecs")


def pytest_collection_modifyitems(config, items):
    further = {
        item: None
        for item in items
        if hasattr(item, "callspec")
        and item.callspec.params.get("backend_name") == "webgpu"
        and item.path.parent.name not in CONTRACT_FOLDERS
    }
    if further and not (os.environ.get("QEM_DASK_ALL_ON_WEBGPU") or webgpu.KIND.find("auto")):
        config.hook.pytest_deselected(items=list(further))
        items[:] = [item for item in items if item not in further]


def pytest_collection_finish():
    """Spare the garbage collector from walking all modules and tests, again and again."""
    gc.freeze()


def backend_or_skip(name, required_by):
    """Where the device should be, a skip would pass for success. So would one after a failed self-test."""
    try:
        return get_backend(name)
    except WorkerError as error:
        is_failure = os.environ.get(required_by) or "self-test" in str(error)
        (pytest.fail if is_failure else pytest.skip)(str(error))


@pytest.fixture(params=["cpu", "boxed", "cuda", "webgpu"], scope="session")
def backend_name(request):
    """The pretend GPU runs the portable kernels."""
    if fixture := {"cuda": "gpu", "webgpu": "adapter"}.get(request.param):
        request.getfixturevalue(fixture)
    return request.param


@pytest.fixture(scope="session")
def backend(backend_name):
    return get_backend(backend_name)


@pytest.fixture(scope="session")
def kernels(backend):
    return backend._kernels


@pytest.fixture
def fresh_backends(monkeypatch):
    """Devices are looked for again."""
    monkeypatch.setattr(choice, "_present", per_process(choice._present.__wrapped__))


@pytest.fixture
def pretend_gpu(monkeypatch, fresh_backends):
    """The only GPU that `auto` finds. Set its `capacity`."""
    monkeypatch.setenv("QEM_DASK_TEST_BOXED", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    backend = get_backend("boxed")
    monkeypatch.setattr(backend._kernels, "_sizes", {})  # earlier tests' garbage takes none of it
    yield backend._kernels
    vars(backend._kernels).pop("capacity", None)
    backend.measure_memory()


@pytest.fixture(scope="session")
def gpu():
    return backend_or_skip("cuda", "QEM_DASK_REQUIRE_GPU")


@pytest.fixture(scope="session")
def adapter():
    """WebGPU's, which may be software."""
    return backend_or_skip("webgpu", "QEM_DASK_REQUIRE_WEBGPU")


@pytest.fixture(scope="session")
def shared():
    """Real detector files and the format's conformance files, which are not part of this repository."""
    folder = Path(os.environ.get("QEM_DASK_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "qem").is_dir():
        pytest.skip("the real and conformance files are absent; QEM_DASK_TEST_DATA names their folder")
    return folder


@pytest.fixture
def short_chunks(monkeypatch):
    """Chunks of 512 frames, so that a small scan has several."""
    faults.swap(monkeypatch.setattr, "chunk frames", 512)


@pytest.fixture
def small_segments(monkeypatch):
    """Segments of 16 KiB, so that a small file has several."""
    faults.swap(monkeypatch.setattr, "segment bytes", 16384)
    faults.swap(monkeypatch.setattr, "piece bytes", 4096)
    return 16384


@pytest.fixture
def output(tmp_path, monkeypatch):
    """A place for a .qem of many small chunks and segments."""
    faults.shrink(monkeypatch.setattr)
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "scan.qem"


@pytest.fixture
def raw(tmp_path):
    """An empty folder for originals."""
    (tmp_path / "raw").mkdir()
    return tmp_path / "raw"


@pytest.fixture
def no_network(monkeypatch):
    """For a URL that must be refused: looking up a host, or connecting to one, fails the test."""
    for name, value in {
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    for owner, name in ((socket, "getaddrinfo"), (socket.socket, "connect")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("the network was used"))

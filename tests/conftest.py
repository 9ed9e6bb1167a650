import os
from pathlib import Path

import faults
import pytest
from hypothesis import HealthCheck, settings

from qem_dask.backends.choice import choose_backend, get_backend
from qem_dask.format import codecs

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def skip_without_gpu():
    choice = choose_backend("auto")
    if not choice.gpus:
        # On a GPU host a skip would pass for success.
        (pytest.fail if os.environ.get("QEM_DASK_REQUIRE_GPU") else pytest.skip)(choice.warning or "no GPU")


@pytest.fixture(params=["cpu", "portable", "cuda"], scope="session")
def backend_name(request):
    if request.param == "cuda":
        skip_without_gpu()
    return request.param


@pytest.fixture(scope="session")
def backend(backend_name):
    return get_backend(backend_name)


@pytest.fixture
def gpu():
    skip_without_gpu()
    return get_backend("cuda")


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
    monkeypatch.setattr(codecs, "LONGEST_CHUNK", 512)


@pytest.fixture
def small_blocks(monkeypatch):
    """SHA-256 blocks of 16 KiB, so that a small file has several."""
    monkeypatch.setattr("qem_dask.format.envelope.HASH_BLOCK_BYTES", 16384)
    monkeypatch.setattr("qem_dask.reading.file.PIECE_BYTES", 4096)
    return 16384


@pytest.fixture
def output(tmp_path, monkeypatch):
    """A place for a .qem of many small chunks and blocks."""
    faults.shrink(monkeypatch.setattr)
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "scan.qem"

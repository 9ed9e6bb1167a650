"""Fixtures: one small .qem, fresh for each test."""

import faults
import pytest
from acquisitions import poisson

import qem_dask


@pytest.fixture(scope="session")
def counts():
    return poisson((48, 64, 24, 24))


@pytest.fixture(scope="session")
def whole(counts, tmp_path_factory):
    """The bytes of a .qem of half a megabyte: three chunks of two blocks."""
    with pytest.MonkeyPatch.context() as patch:
        faults.swap(patch.setattr, "chunk frames", 1024)
        path = tmp_path_factory.mktemp("whole") / "scan.qem"
        return qem_dask.convert(counts, path, backend="cpu").output.read_bytes()


@pytest.fixture
def scan(whole, tmp_path):
    (path := tmp_path / "scan.qem").write_bytes(whole)
    return path


@pytest.fixture
def protected(scan):
    qem_dask.protect(scan)
    return scan

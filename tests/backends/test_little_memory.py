"""Memory follows what is there."""

import gc
import os
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from acquisitions import poisson, write_acquisition

import qem_dask
from qem_dask import QemWarning
from qem_dask.errors import GpuMemoryError, TooLargeError
from qem_dask.util.memory import GIB, MIB

DATA = poisson((8, 512, 32, 32))


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return qem_dask.convert(write_acquisition(tmp_path_factory.mktemp("scan"), DATA), backend="cpu")


@pytest.fixture
def any_gpu_will_do(monkeypatch):
    monkeypatch.setattr("qem_dask.backends.backend.LEAST_FREE_MEMORY", 0)


def test_auto_passes_over_a_gpu_that_is_full_until_it_has_room_again(pretend_gpu, copy):
    pretend_gpu.capacity = 100 * MIB
    with pytest.warns(QemWarning, match=r"105 MB.*CPU"):
        report = qem_dask.convert(copy.source, dry=True)
    assert (report.backend, report.body_sha256) == ("cpu", copy.body_sha256)
    pretend_gpu.capacity = GIB
    assert qem_dask.convert(copy.source, dry=True).backend == "boxed"


def test_batches_shrink_to_what_is_free(pretend_gpu, copy, tmp_path):
    pretend_gpu.capacity = DATA.nbytes * 3 // 4  # less than one chunk
    report = qem_dask.convert(copy.source, tmp_path / "scan.qem", backend="boxed", verify=True)
    assert (report.backend, report.body_sha256) == ("boxed", copy.body_sha256)


def test_running_out_midway_goes_on_with_the_cpu_only_under_auto(pretend_gpu, any_gpu_will_do, copy):
    pretend_gpu.capacity = MIB // 2
    with pytest.warns(QemWarning, match=r"memory.*CPU"):
        assert qem_dask.convert(copy.source, dry=True).body_sha256 == copy.body_sha256
    with pytest.raises(GpuMemoryError, match="--backend cpu"):
        qem_dask.convert(copy.source, dry=True, backend="boxed")


def test_a_gpu_that_has_less_than_it_told_is_given_less_to_do(pretend_gpu, copy, monkeypatch):
    """WebGPU cannot tell. This one has room for a single chunk's work, and not at the first try."""
    working, at_work, tries = pretend_gpu.working, [], []

    @contextmanager
    def crowded():
        tries.append(None)
        at_work.append(None)
        try:
            if len(at_work) > 1 or len(tries) == 1:
                raise GpuMemoryError("It is full.")
            with working():
                yield
        finally:
            at_work.pop()

    monkeypatch.setattr(pretend_gpu, "working", crowded)
    monkeypatch.setattr("qem_dask.codecs.base.LONGEST_CHUNK", 512)
    assert qem_dask.convert(copy.source, dry=True).backend == "boxed"
    tries.clear()
    assert qem_dask.verify(copy.output, copy.source, backend="boxed").verified
    tries.clear()
    assert qem_dask.load(copy.source).location == "gpu"


@pytest.mark.parametrize("kind", ["source", "output"])
def test_a_load_leaves_room_to_work_or_goes_to_the_host(pretend_gpu, any_gpu_will_do, copy, kind):
    path, pretend_gpu.capacity = getattr(copy, kind), copy.output_bytes + MIB // 2
    with pytest.raises(TooLargeError, match="GPU memory"):
        qem_dask.load(path, backend="boxed")
    with pytest.warns(QemWarning, match="host memory"):
        assert qem_dask.load(path).location == "host"
    pretend_gpu.capacity += 12 * DATA.size
    scan = qem_dask.load(path)
    assert (scan.location, np.array_equal(scan.mean_pattern(), DATA.mean(axis=(0, 1)))) == ("gpu", True)


def test_a_loaded_scan_outlasts_others_taking_the_rest_of_the_gpu(pretend_gpu, copy):
    scan = qem_dask.load(copy.output)
    pretend_gpu.capacity = 0
    with pytest.warns(QemWarning, match=r"memory.*CPU"):
        assert np.array_equal(scan.mean_pattern(), DATA.mean(axis=(0, 1)))
    with pytest.warns(QemWarning, match=r"memory.*CPU"):
        assert np.array_equal(scan[3, 4], DATA[3, 4])


def test_nothing_holds_on_to_a_saved_scan_or_a_converted_array(pretend_gpu, copy, tmp_path):
    gc.collect()
    free, array = pretend_gpu.free_memory(), DATA.copy()
    with qem_dask.load(copy.output, backend="boxed") as scan:
        scan.save(tmp_path / "saved.qem")
        assert pretend_gpu.free_memory() < free
    qem_dask.convert(array, tmp_path / "array.qem", verify=True)
    survivor = weakref.ref(array)
    del array
    gc.collect()
    assert (pretend_gpu.free_memory(), survivor()) == (free, None)


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it fills the GPU, so it must run alone")
def test_a_real_gpu_that_others_have_filled(gpu, copy):
    import cupy

    scan = qem_dask.load(copy.output)
    gpu.release(host=False)
    taken = cupy.cuda.Memory(cupy.cuda.runtime.memGetInfo()[0] - 200 * MIB)
    try:
        with pytest.warns(QemWarning, match=r"MB.*CPU"):
            assert qem_dask.convert(copy.source, dry=True).body_sha256 == copy.body_sha256
        assert qem_dask.verify(copy.output, copy.source, backend="cuda").verified
        assert np.array_equal(scan.mean_pattern(), DATA.mean(axis=(0, 1)))
    finally:
        del taken
        gpu.measure_memory()

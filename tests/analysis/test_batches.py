"""A pass in batches: every position once, with its own frame, in an order that the seed fixes."""

import threading

import faults
import numpy as np
import pytest
from acquisitions import poisson, write_acquisition

import qem_dask
from qem_dask import DamagedFileError, UsageError

DATA = poisson((101, 199, 4, 6))
EVERY_POSITION = np.argwhere(np.ones(DATA.shape[:2]))


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr("qem_dask.analysis.batches._POOL_BYTES", 4 * 512 * DATA[0, 0].nbytes)
    monkeypatch.setattr("qem_dask.analysis.batches._CHUNKS_DRAWN", 3)


@pytest.fixture(scope="module")
def qem(tmp_path_factory):
    master = write_acquisition(tmp_path_factory.mktemp("batches"), DATA, 7000, chunks=(100, 4, 6))
    qem_dask.convert(master, master.with_name("compact.qem"), codec="compact")
    return qem_dask.convert(master).output


def order_of(batches, size, data=DATA):
    """All are kept before any is looked at, so none may be overwritten."""
    positions, frames = zip(*list(batches), strict=True)
    assert {len(each) for each in positions[:-1]} <= {size}
    assert 0 < len(positions[-1]) <= size
    order = np.concatenate(positions)
    assert np.array_equal(np.concatenate(frames), data[tuple(order.T)])
    assert np.array_equal(np.unique(order, axis=0), np.argwhere(np.ones(data.shape[:2])))
    assert len(order) == data.shape[0] * data.shape[1]
    return order


@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
@pytest.mark.parametrize("name", ["scan.qem", "scan_master.h5"])
def test_the_seed_alone_fixes_the_order(qem, backend_name, opener, name):
    scan = opener(qem.with_name(name), backend=backend_name)
    expected = order_of(qem_dask.open(qem).batches(5000, shuffle=True, seed=3), 5000)
    assert np.array_equal(order_of(scan.batches(300, shuffle=True, seed=3), 300), expected)
    assert np.array_equal(order_of(scan.batches(256), 256), EVERY_POSITION)


def test_compact_files_derived_scans_and_long_blocks(qem, backend_name, monkeypatch):
    scan = qem_dask.open(qem.with_name("compact.qem"), backend=backend_name)
    order_of(scan.batches(10**6, shuffle=True), 10**6)
    order_of(scan.derive(crop=np.s_[3:, 7:, 1:]).batches(99, shuffle=True), 99, DATA[3:, 7:, 1:])
    faults.swap(monkeypatch.setattr, "shuffled run bytes", 700 * DATA[0, 0].nbytes)
    order_of(scan.batches(99, shuffle=True), 99)


def test_batches_mix_distant_blocks_and_each_chunk_is_read_once(qem, monkeypatch):
    read = faults.calls_to(monkeypatch.setattr, "read chunk")
    scan = qem_dask.open(qem, keep_hot_pixels=True)
    numbers = order_of(scan.batches(64, shuffle=True, seed=0), 64) @ (199, 1)
    assert sorted(arguments[1] for _, arguments in read) == list(range(5))
    assert len(set(numbers[:64] // 512)) == 4
    assert np.mean(np.abs(np.diff(numbers)) == 1) < 0.01
    firsts = [next(scan.batches(64, shuffle=True, seed=seed))[0].tobytes() for seed in (0, 1, None, None)]
    assert len(set(firsts)) == 4


def test_a_chunk_goes_to_the_gpu_once_and_leaves_with_the_pass(qem, pretend_gpu, monkeypatch):
    sizes, upload, free = [], pretend_gpu.upload, pretend_gpu.free_memory()
    scan = qem_dask.open(qem, backend="boxed")
    monkeypatch.setattr(pretend_gpu, "upload", lambda array: sizes.append(array.nbytes) or upload(array))
    order_of(scan.batches(64, shuffle=True, seed=0), 64)
    assert sum(sizes) < qem.stat().st_size
    assert pretend_gpu.free_memory() >= free


def test_damage_is_raised_and_no_thread_outlives_a_pass(qem, tmp_path):
    content = bytearray(qem.read_bytes())
    content[-9000] ^= 1
    (damaged := tmp_path / "scan.qem").write_bytes(content)
    with pytest.raises(DamagedFileError):
        list(qem_dask.open(damaged).batches(64))
    for _ in qem_dask.open(qem).batches(64):
        break
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("qem-batches")]


@pytest.mark.parametrize(("size", "seed"), [(0, 0), (2.5, 0), (1, -1), (1, "a")])
def test_bad_requests_are_refused_at_once(qem, size, seed):
    with pytest.raises(UsageError):
        qem_dask.open(qem).batches(size, seed=seed)


@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
@pytest.mark.parametrize("name", ["scan.qem", "compact.qem", "scan_master.h5"])
def test_cuda_batches_stay_on_the_gpu(qem, gpu, opener, name):
    scan, binned = opener(qem.with_name(name), backend="cuda"), DATA[3:].reshape(-1, 199, 2, 2, 3, 2)
    for each, data in ((scan, DATA), (scan.derive(crop=np.s_[3:], bin=2), binned.sum(axis=(3, 5)))):
        for shuffle in (True, False):
            batches = list(each.batches(300, shuffle=shuffle, seed=3, device=True))
            order_of(((positions, frames.get()) for positions, frames in batches), 300, data)
        assert np.array_equal(each.frames([(9, 7), (0, 1)], device=True).get(), data[[9, 0], [7, 1]])


def test_cuda_batches_of_a_scan_in_host_memory(qem, gpu):
    batches = qem_dask.load(qem, backend="cpu").batches(300, shuffle=True, device=True)
    order_of(((positions, frames.get()) for positions, frames in batches), 300)


def test_cuda_batches_reach_pytorch_without_a_copy(qem, gpu):
    torch = pytest.importorskip("torch")
    for positions, frames in qem_dask.load(qem, backend="cuda").batches(3000, shuffle=True, device=True):
        tensor = torch.from_dlpack(frames)
        assert tensor.data_ptr() == frames.data.ptr
        assert np.array_equal(tensor.cpu().numpy(), DATA[tuple(positions.T)])


@pytest.mark.parametrize("fill", ["zero", "median"])
@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.float32])
def test_batches_on_the_gpu_are_filled_as_on_the_host(tmp_path, gpu, fill, dtype):
    data, flags = poisson((3, 50, 9, 10), dtype) + dtype(1), np.eye(9, 10, dtype=bool)
    scan = qem_dask.load(qem_dask.convert(data, tmp_path / "scan.qem", mask=flags).output, backend="cuda")
    _, frames = next(scan.batches(150, device=True, fill=fill))
    assert np.array_equal(frames.get().reshape(data.shape), scan.derive(fill=fill)[...])

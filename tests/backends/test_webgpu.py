"""What is particular to WebGPU: small limits, the self-test, the choice of adapter, and devices that fail."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from acquisitions import cli, poisson, write_acquisition
from clusters import Processes
from kernel_calls import ORACLE, decoded, encoded_streams, matrix_of, on_host, oracle, uploaded_blocks

import qem_dask
from qem_dask import QemWarning, WorkerError
from qem_dask.backends import choice, webgpu
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import choose_backend, get_backend
from qem_dask.backends.self_test import _results, compare_with_cpu, every_kind_of_stream
from qem_dask.codecs.base import field_count
from qem_dask.codecs.reductions import Counts
from qem_dask.errors import GpuError, GpuLimitError, GpuMemoryError
from qem_dask.util.memory import KIB, MIB
from qem_dask.util.threads import per_process

wgpu = pytest.importorskip("wgpu")
from qem_dask.backends.webgpu import adapter as adapters  # noqa: E402
from qem_dask.backends.webgpu import shaders, work_queue  # noqa: E402
from qem_dask.backends.webgpu.kernels import WebGpuKernels  # noqa: E402

DATA = poisson((3, 200, 9, 11))
# What the specification promises of every adapter.
DEFAULT_LIMITS = {
    "max-buffer-size": 256 * MIB,
    "max-storage-buffer-binding-size": 128 * MIB,
    "max-uniform-buffer-binding-size": 64 * KIB,
    "max-storage-buffers-per-shader-stage": 8,
    "max-dynamic-uniform-buffers-per-pipeline-layout": 8,
    "max-bind-groups": 4,
    "min-uniform-buffer-offset-alignment": 256,
    "min-storage-buffer-offset-alignment": 256,
    "max-compute-workgroup-storage-size": 16 * KIB,
    "max-compute-invocations-per-workgroup": 128,
    "max-compute-workgroup-size-x": 128,
    "max-compute-workgroups-per-dimension": 65535,
}
# As with the defaults, the largest buffer takes two bindings.
TINY_LIMITS = DEFAULT_LIMITS | {
    "max-buffer-size": 2 * MIB,
    "max-storage-buffer-binding-size": MIB,
    "max-compute-workgroups-per-dimension": 7,
}


def limited_kernels(limits):
    return WebGpuKernels(adapters.best_adapter().request_device_sync(required_limits=limits))


@pytest.fixture(scope="module")
def cramped(adapter):
    return Backend(limited_kernels(TINY_LIMITS))


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return qem_dask.convert(write_acquisition(tmp_path_factory.mktemp("scan"), DATA), backend="cpu")


@pytest.fixture
def only_adapter(adapter, monkeypatch, fresh_backends):
    """It passes for hardware, and no other GPU is there. Change its `info`."""
    found = SimpleNamespace(info={"adapter_type": "IntegratedGPU", "vendor_id": 0})
    found.request_device_sync = adapters.best_adapter().request_device_sync
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(webgpu, "_may_have_a_gpu", lambda: True)
    monkeypatch.setattr(adapters, "best_adapter", lambda: found)
    monkeypatch.setattr(
        choice,
        "_started",
        lambda kind, device, start=choice._started: adapter if device is found else start(kind, device),
    )
    return found


@pytest.fixture
def restarted(adapter, monkeypatch, fresh_backends):
    """`auto` finds the adapter, and starts it afresh."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(webgpu, "_may_have_a_gpu", lambda: True)
    monkeypatch.setattr(webgpu, "_suits_auto", lambda info: True)
    monkeypatch.setattr(choice, "_started", per_process(choice._started.__wrapped__))
    monkeypatch.setattr(choice, "running_backends", list)


def test_a_scan_from_hdf5_to_its_products(adapter, copy, tmp_path):
    report = qem_dask.convert(copy.source, tmp_path / "scan.qem", backend="webgpu", verify=True)
    assert (report.body_sha256, report.verified) == (copy.body_sha256, True)
    assert adapters.best_adapter().info["device"] in str(report)
    mask = np.tri(9, 11, 4, dtype=bool)
    for path in (report.output, copy.source):
        with qem_dask.load(path, backend="webgpu") as scan:
            assert scan.location == "gpu"
            assert np.array_equal(scan[2, 199], DATA[2, 199])
            assert np.array_equal(scan.virtual_image(mask), DATA[..., mask].sum(axis=-1))
            assert np.array_equal(scan.mean_pattern(), DATA.mean(axis=(0, 1)))
            assert np.allclose(
                scan.center_of_mass()[0], DATA.sum(axis=3) @ np.arange(9) / DATA.sum(axis=(2, 3))
            )


def test_every_step_with_the_limits_forced_down(cramped):
    """The counts take two bindings, and most steps several dispatches."""
    compare_with_cpu(cramped, get_backend("cpu"), frames=500, detector=(33, 35))
    assert any(2 in pages for _, *pages in cramped._kernels._gpu._pipelines)


def test_a_block_beyond_the_limits_is_left_to_the_cpu(only_adapter, cramped, monkeypatch):
    monkeypatch.setattr(
        choice,
        "_present",
        lambda kind, name, present=choice._present: (
            ([cramped], None) if kind is webgpu.KIND else present(kind, name)
        ),
    )
    data = poisson((1, 512, 48, 48))
    with pytest.raises(GpuLimitError, match=r"2\.36 MB.*--backend cpu"):
        qem_dask.convert(data, dry=True, backend="webgpu")
    with pytest.warns(QemWarning, match=r"2\.36 MB.*CPU"):
        assert qem_dask.convert(data, dry=True).backend == "cpu"


def test_long_work_is_cut_into_short_submissions(adapter, monkeypatch):
    kernels, values, submitted = adapter._kernels, every_kind_of_stream(512, 1024), []
    submit = work_queue.WebGpuQueue._submit

    def counting(self, *arguments):
        submitted.append(sum(across * down for *_, (across, down) in self._dispatches))
        submit(self, *arguments)

    with kernels.working():
        blocks = uploaded_blocks(kernels, encoded_streams(kernels, values)[0], 1024, 512)
        monkeypatch.setattr(work_queue, "COUNTS_AT_ONCE", values.size // 4)
        monkeypatch.setattr(work_queue.WebGpuQueue, "_submit", counting)
        assert np.array_equal(decoded(kernels, blocks), values)
    assert 0 < 4 * max(submitted) <= sum(submitted)


def test_totals_pass_32_bits(adapter):
    kernels, values, valid = (
        adapter._kernels,
        np.full((300, 32 * 32), 65535, np.uint16),
        np.ones((32, 32), bool),
    )
    large_tile = np.full(100, field_count(valid.shape) - 1)
    with kernels.working():
        matrix = matrix_of(kernels, values)
        totals = kernels.sum_frames(Counts(values.dtype, 220 * 300, 1024, [matrix] * 220), False)
        sums = uploaded_blocks(kernels, on_host(kernels, kernels.encode_sums(matrix, valid)), 17, 300)
        assert set(totals[0]) == {220 * 300 * 65535}
        assert set(on_host(kernels, kernels.total_fields(sums, large_tile), np.int64)) == {100 * 1024 * 65535}


def test_the_self_test_has_every_kind_of_stream():
    values = every_kind_of_stream(512, 99)
    models = set(encoded_streams(ORACLE, values)[0].tags)
    assert {252, 253, 254, 255} < models
    choices = ORACLE.measure_lanes(matrix_of(ORACLE, values)).choices
    assert choices.min() < oracle.compact.FIRST_CENTRED_TABLE <= choices.max()


def test_the_self_test_has_every_sum_pass_32_bits():
    results = _results(get_backend("cpu"), every_kind_of_stream(40, 99), (9, 11))
    assert {step for step, found in results if np.max(found) >= 2**32} == {
        "weighted sums",
        "spatial sums",
        "totalling",
    }


def test_the_self_test_runs_every_shader(adapter, monkeypatch):
    launched = set()
    monkeypatch.setattr(work_queue, "shader", lambda name: launched.add(name) or shaders.shader(name))
    compare_with_cpu(adapter, get_backend("cpu"))
    folder = shaders.files("qem_dask.kernels") / "webgpu"
    texts = {file.name.removesuffix(".wgsl"): file.read_text() for file in folder.iterdir()}
    programs = {name for name, text in texts.items() if "fn run(" in text or "// Uses" in text}
    assert launched == programs - {"decode"}


@pytest.mark.parametrize(
    ("mask", "cause"), [("0x33333331u", "self-test.*unpacking"), ("0x3z", "parsing error")]
)
def test_an_adapter_that_miscounts_or_cannot_compile_is_not_trusted(
    restarted, copy, monkeypatch, mask, cause
):
    def miscompiled(name):
        right = shaders.shader(name)
        return right._replace(text=right.text.replace("0x33333333u", mask))

    monkeypatch.setattr(work_queue, "shader", miscompiled)
    with pytest.warns(QemWarning, match=rf"{cause}.*CPU"):
        report = qem_dask.convert(copy.source, dry=True)
    assert (report.backend, report.body_sha256) == ("cpu", copy.body_sha256)
    with pytest.raises(WorkerError, match=rf"{cause}.*--backend cpu"):
        qem_dask.convert(copy.source, dry=True, backend="webgpu")


def test_a_lost_device_is_a_clear_error(restarted, copy, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "compare_with_cpu", lambda *backends: None)
    scan = qem_dask.load(copy.output)
    get_backend("auto")._kernels._gpu.device.destroy()
    for work in (
        scan.mean_pattern,
        lambda: qem_dask.convert(copy.source, tmp_path / "a.qem", backend="webgpu"),
    ):
        with pytest.raises(GpuError, match=r"lost.*--backend cpu"):
            work()
    assert not (tmp_path / "a.qem").exists()


def test_work_that_was_dropped_is_not_taken_for_a_match(adapter):
    kernels = limited_kernels(DEFAULT_LIMITS)
    with pytest.raises(GpuError, match="undone"), kernels.working():  # noqa: PT012
        left, right = (kernels.upload(np.full(8, value)) for value in (1, 2))
        kernels.queue.launch("compare", 1, 1, left=left, right=right, size=64)
        kernels.queue._dispatches[0] = kernels.queue._dispatches[0]._replace(groups=(0, 0))


def test_a_download_that_was_dropped_does_not_give_the_one_before(adapter, monkeypatch):
    kernels = limited_kernels(DEFAULT_LIMITS)
    with pytest.raises(GpuError, match="undone"), kernels.working():  # noqa: PT012
        first, second = (kernels.upload(np.full(8, value)) for value in (1, 2))
        kernels.download(first)
        monkeypatch.setattr(wgpu.backends.wgpu_native.GPUCommandEncoder, "copy_buffer_to_buffer", Mock())
        kernels.download(second)


def test_exhausted_memory_is_an_error_or_under_auto_a_turn_to_the_cpu(
    only_adapter, adapter, copy, monkeypatch
):
    def exhausted(**options):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    gpu = adapter._kernels._gpu
    adapter.release(host=False)
    with monkeypatch.context() as patch:
        patch.setattr(gpu.device, "create_buffer", exhausted)
        patch.setattr(gpu, "_short_until", 0)
        with pytest.warns(QemWarning, match=r"memory.*CPU"):
            assert qem_dask.convert(copy.source, dry=True).body_sha256 == copy.body_sha256
        with pytest.raises(GpuMemoryError, match="--backend cpu"):
            qem_dask.convert(copy.source, dry=True, backend="webgpu")
    assert qem_dask.convert(copy.source, dry=True).backend == adapter.name


@pytest.mark.parametrize(
    ("info", "is_taken"),
    [
        ({"adapter_type": "IntegratedGPU"}, True),
        ({"adapter_type": "DiscreteGPU"}, True),
        ({"adapter_type": "CPU"}, False),
        ({"vendor_id": 0x10DE}, False),  # CUDA_VISIBLE_DEVICES withholds it
    ],
)
def test_auto_takes_only_hardware(only_adapter, adapter, info, is_taken):
    only_adapter.info |= info
    assert choose_backend("auto") == ([adapter if is_taken else get_backend("cpu")], None)
    assert get_backend("webgpu") is adapter


def test_without_cupy_auto_says_that_there_is_a_faster_way(only_adapter, adapter, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setitem(sys.modules, "cupy", None)
    backends, warning = choose_backend("auto")
    assert backends == [adapter]
    assert "CuPy" in warning
    assert "pip install" in warning
    assert adapter.name in warning


def test_wgpu_is_not_asked_once_a_better_gpu_is_found_even_a_full_one(pretend_gpu, monkeypatch):
    monkeypatch.setattr(webgpu, "KIND", webgpu.KIND._replace(find=lambda asked: pytest.fail("it was asked")))
    assert get_backend("auto").name == "boxed"
    pretend_gpu.capacity = MIB
    get_backend("auto").measure_memory()
    assert get_backend("auto").name == "cpu"


def test_without_wgpu_the_error_names_the_extra(fresh_backends, monkeypatch):
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(WorkerError, match='pip install "wgpu>='):
        get_backend("webgpu")


def test_without_an_adapter_the_error_says_what_linux_needs(fresh_backends, monkeypatch):
    monkeypatch.setattr(adapters, "best_adapter", lambda: None)
    monkeypatch.setattr(webgpu, "sys", SimpleNamespace(platform="linux"))
    with pytest.raises(WorkerError, match="Vulkan"):
        get_backend("webgpu")


def test_device_arrays_are_cudas_alone(only_adapter, copy):
    with pytest.raises(WorkerError, match=r"device=True.*NVIDIA"):
        qem_dask.load(copy.output, backend="webgpu").frames([(0, 0)], device=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_the_adapter_alone(adapter, copy):
    scan = qem_dask.load(copy.output, backend="webgpu")
    if not (child := os.fork()):
        try:
            assert "a forked process" in choice._present(webgpu.KIND, "webgpu")[1]
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(scan[1, 2], DATA[1, 2])


@pytest.mark.slow
def test_the_command_prints_nothing_of_the_drivers(adapter, copy, tmp_path):
    result = cli("convert", copy.source, "--out", tmp_path / "scan.qem", "--verify", "--backend", "webgpu")
    assert (result.returncode, result.stderr) == (0, "")
    assert adapter.name in " ".join(result.stdout.split())


@pytest.mark.slow
def test_workers_of_a_cluster_use_their_adapters(adapter, copy, tmp_path):
    with Processes(tmp_path) as cluster:
        options = {"client": cluster.scale(2, preload=None).client, "backend": "webgpu", "verify": True}
        report = qem_dask.convert(copy.source, tmp_path / "scan.qem", **options)
    assert (report.backend, report.body_sha256) == (adapter.name, copy.body_sha256)

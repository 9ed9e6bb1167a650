"""Buffer pools, and the pinned memory that feeds a GPU."""

import os
import weakref

import numpy as np
import pytest

from qem_dask.backends.choice import get_backend
from qem_dask.util.memory import MIB, BufferPool, available_memory


@pytest.fixture
def made():
    return []


@pytest.fixture
def pool(made):
    def allocate(size):
        buffer = np.empty(size, np.uint8)
        made.append(weakref.ref(buffer))
        return buffer

    return BufferPool(allocate, idle_limit=MIB)


def test_a_buffer_is_reused_only_once_no_view_of_it_is_left(pool, made):
    view = pool.take(MIB).view(np.uint16)[5:]
    assert not np.shares_memory(pool.take(MIB), view)
    del view
    both = [pool.take(MIB), pool.take(MIB)]
    assert len(made) == len(both)


def test_idle_buffers_beyond_the_limit_make_room_for_another_size(pool, made):
    held = [pool.take(MIB // 4) for _ in range(8)]
    del held
    pool.take(MIB // 2)
    assert sum(buffer() is not None for buffer in made[:8]) == 2


def test_large_cpu_buffers_start_on_a_cache_line():
    held = [get_backend("cpu").host_buffer(MIB + 4096 * index) for index in range(8)]
    assert not any(buffer.ctypes.data % 64 for buffer in held)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_gpu_sees_what_is_written_to_its_buffer_after_a_fork(gpu):
    buffer = gpu.host_buffer(8 * MIB)
    buffer[:] = 1
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.read(reading, 1)
        os._exit(0)
    try:
        buffer[:] = 2
        with (kernels := gpu._kernels).working():
            assert kernels.download(kernels.upload(buffer)).min() == 2
    finally:
        os.write(writing, b"x")
        os.waitpid(child, 0)
        os.close(reading)
        os.close(writing)


@pytest.mark.parametrize(
    ("line", "folder", "limit_file", "used"),
    [
        ("0::/slurm/job/step", "slurm/job", "memory.max", "anon"),
        ("4:memory:/slurm/job/step", "memory/slurm/job", "memory.limit_in_bytes", "total_rss"),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limit_is_that_of_the_processs_own_job(tmp_path, monkeypatch, line, folder, limit_file, used):
    job = tmp_path / folder
    (job / "step").mkdir(parents=True)
    (job / "step" / limit_file).write_text("max" if used == "anon" else str(2**63 - 4096))
    (job / limit_file).write_text(f"{64 * MIB}\n")
    (job / "memory.stat").write_text(f"{used} {16 * MIB}\nfile {40 * MIB}\n")
    own = tmp_path / f"groups-{used}"  # what it says is cached under its name
    own.write_text(f"7:cpu,cpuacct:/elsewhere\n{line}\n")
    monkeypatch.setattr("qem_dask.util.memory._OWN_CGROUPS", own)
    monkeypatch.setattr("qem_dask.util.memory._CGROUP_ROOT", tmp_path)
    assert available_memory() == 48 * MIB

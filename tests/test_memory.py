"""Buffer pools, and the pinned memory that feeds a GPU."""

import os
import weakref

import numpy as np
import pytest

from qem_dask.memory import MIB, BufferPool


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


def test_buffers_beyond_twice_the_idle_limit_are_freed_as_they_come_back(pool, made):
    held = [pool.take(MIB) for _ in range(5)]
    del held
    assert sum(buffer() is not None for buffer in made) == 2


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
        with gpu.working(0):
            assert int(gpu.upload(buffer).min()) == 2
    finally:
        os.write(writing, b"x")
        os.waitpid(child, 0)
        os.close(reading)
        os.close(writing)

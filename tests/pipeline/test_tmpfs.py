"""Outputs on a tmpfs, which several threads write through mappings."""

import errno
import os
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import faults
import numpy as np
import psutil
import pytest
from acquisitions import names_in
from clusters import make_sample
from qem_files import body_of

import qem_dask
from qem_dask import OutputError
from qem_dask.pipeline import partial
from qem_dask.pipeline.output import Output
from qem_dask.pipeline.partial import PartialFile

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not os.access("/dev/shm", os.W_OK), reason="there is no tmpfs at /dev/shm"
)


@pytest.fixture
def sample(tmp_path):
    return make_sample(tmp_path, 16)


@pytest.fixture
def copies(monkeypatch):
    """The offsets written through a mapping. Each copy is late, so that whoever does not wait finds zeros."""
    offsets, copy = [], partial.MappedWriter._copy

    def late_copy(writer, data, offset):
        time.sleep(0.05)
        copy(writer, data, offset)
        offsets.append(offset)

    monkeypatch.setattr(partial.MappedWriter, "_copy", late_copy)
    monkeypatch.setattr(partial, "_WORTH_MAPPING", 1)
    monkeypatch.setattr(partial, "usable_cores", lambda: 16)
    return offsets


@pytest.fixture
def output(monkeypatch, copies):
    faults.shrink(monkeypatch.setattr)
    with TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder) / "scan.qem"


def test_a_conversion_has_the_same_body(sample, output, copies):
    assert qem_dask.convert(sample.master, output, verify=True).verified
    assert (body_of(output), len(copies)) == (sample.body, 16)


def test_an_export_has_the_same_counts(sample, output, copies):
    qem_dask.export(sample.master, output.with_suffix(".npy"))
    assert copies
    assert np.array_equal(np.load(output.with_suffix(".npy")), sample.data)


def test_a_tmpfs_that_fills_keeps_the_work_for_later(sample, output, monkeypatch):
    reserve, reserved = os.posix_fallocate, []

    def reserve_ten(*arguments):
        if len(reserved) == 10:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        reserved.append(reserve(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", reserve_ten)
        with pytest.raises(OutputError, match=r"(?s)Make room.*to resume"):
            qem_dask.convert(sample.master, output)
    assert qem_dask.convert(sample.master, output).resumed_frames == 10 * faults.CHUNK_FRAMES
    assert (body_of(output), names_in(output.parent)) == (sample.body, [output.name])


@pytest.mark.parametrize("failing_copy", [0, 15])
def test_nothing_is_published_after_a_copy_fails(sample, output, monkeypatch, failing_copy):
    copy, offsets = partial.MappedWriter._copy, []

    def faulty_copy(writer, data, offset):
        offsets.append(offset)
        if offsets.index(offset) == failing_copy:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        copy(writer, data, offset)

    monkeypatch.setattr(partial.MappedWriter, "_copy", faulty_copy)
    with pytest.raises(OutputError, match=os.strerror(errno.ENOMEM)):
        qem_dask.convert(sample.master, output)
    assert not output.exists()


@pytest.mark.parametrize(
    "step",
    [
        PartialFile.sync,
        PartialFile.close,
        lambda file: file.truncate(0),
        lambda file: file.read(np.empty(1, np.uint8), 0),
    ],
    ids=["sync", "close", "truncate", "read"],
)
def test_the_next_step_waits_for_a_copy_and_reports_its_failure(output, monkeypatch, step):
    def failing_copy(*_):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    monkeypatch.setattr(partial.MappedWriter, "_copy", failing_copy)
    with closing(PartialFile(Output(output), output, create=True)) as file:
        file.append(np.ones(100, np.uint8), 0)
        with pytest.raises(OutputError, match=os.strerror(errno.ENOMEM)):
            step(file)


def test_few_copies_are_pending_at_a_time(output, copies):
    with closing(PartialFile(Output(output), output, create=True)) as file:
        for index in range(20):
            file.append(np.ones(100, np.uint8), 100 * index)
            assert index + 1 - len(copies) <= partial._THREADS


def test_a_file_on_a_disk_is_never_mapped(sample, tmp_path, copies):
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if tmp_path.is_relative_to(mount.mountpoint)
    ]
    if max(mounts, key=lambda mount: len(mount.mountpoint)).fstype == "tmpfs":
        pytest.skip("the tests' own folder is on a tmpfs")
    qem_dask.convert(sample.master, tmp_path / "scan.qem")
    assert not copies

"""What may be named as an output, and what overwriting spares."""

import os
import tempfile
from pathlib import Path

import faults
import h5py
import numpy as np
import pytest
from acquisitions import names_in, poisson, write_acquisition
from command_line import run
from systems import literal, posix_only

import qem_dask
from qem_dask import OutputError, UsageError

DATA = poisson((4, 4, 8, 8))
LARGE = 17 << 20


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    return write_acquisition(tmp_path_factory.mktemp("source"), DATA)


@pytest.fixture(scope="module")
def qem(master):
    return qem_dask.convert(master).output


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def hdf5(path, user_block=None):
    with h5py.File(path, "w", userblock_size=user_block) as file:
        file["frames"] = DATA


def cut_hdf5(path):
    hdf5(path, 512)
    os.truncate(path, 1000)


def npy(path):
    with path.open("wb") as file:
        np.save(file, DATA)


def small(path):
    path.write_bytes(DATA.tobytes())


def large(path):
    small(path)
    os.truncate(path, LARGE)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("old.qem", hdf5),
        ("old.qem", lambda path: hdf5(path, 512)),
        ("old.mat", lambda path: hdf5(path, 1 << 16)),
        ("old.qem", cut_hdf5),
        ("old.qem", npy),
        ("old.mib", small),
        ("old.DM4", small),
        ("old.raw", small),
        ("old.dat", large),
    ],
)
def test_overwriting_spares_what_may_be_an_original(master, qem, name, write):
    write(path := Path(name))
    before = path.read_bytes()
    for replace in (
        lambda: qem_dask.convert(master, path, overwrite=True),
        lambda: qem_dask.open(qem).save(path, overwrite=True),
        lambda: qem_dask.conversion_graph(master, path, overwrite=True),
    ):
        with pytest.raises(OutputError, match=literal(name)):
            replace()
    assert (path.read_bytes(), os.listdir()) == (before, [name])


@pytest.mark.parametrize(
    ("name", "write"),
    [("out", small), ("out.tmp", small), ("out.bin", small), ("out.raw", Path.touch), ("out.qem", large)],
)
def test_a_placeholder_or_a_damaged_qem_is_replaced(master, name, write):
    write(Path(name))
    assert qem_dask.convert(master, name, overwrite=True, verify=True).verified


@posix_only("way to replace a file that is open")
def test_a_temporary_file_is_replaced_again_and_again(master):
    with tempfile.NamedTemporaryFile(dir=".") as file:
        noise = np.random.default_rng(0).integers(0, 2**16, (32, 32, 96, 96), np.uint16)
        assert qem_dask.convert(noise, file.name, overwrite=True).output_bytes > LARGE
        assert qem_dask.convert(master, file.name, overwrite=True, verify=True).verified


def test_an_original_that_comes_during_the_run_is_spared(master, monkeypatch):
    faults.at(monkeypatch.setattr, "publish", lambda _: hdf5("late.qem", 512))
    with pytest.raises(OutputError, match=r"late\.qem"):
        qem_dask.convert(master, "late.qem", overwrite=True)
    assert (os.listdir(), h5py.is_hdf5("late.qem")) == (["late.qem"], True)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_zarr_array_is_replaced_unless_it_holds_more(qem, zarr_format):
    for _ in range(2):
        folder = qem_dask.export(qem, "a.zarr", zarr_format=zarr_format, overwrite=True).output
        (folder / ".DS_Store").touch()
    (folder / "notes.txt").touch()
    with pytest.raises(OutputError, match=r"a\.zarr.*notes\.txt"):
        qem_dask.export(qem, folder, overwrite=True)
    assert "notes.txt" in os.listdir(folder)


@pytest.mark.parametrize(
    "line",
    [
        "convert {master} --out s3://bucket/",
        "convert {master} --out s3://bucket/a.qem",
        "convert {master.parent} --out gs://bucket",
        "convert {master} {master} --out simplecache::s3://bucket",
        "export {qem} s3://bucket/a.zarr",
        "export {qem} file:///a_master.h5",
        "restore {qem} S3://bucket/back",
        "preview {qem} --out az://bucket/a.png",
        "simulate unheard-of://bucket",
    ],
)
def test_no_command_writes_to_a_url(master, qem, tmp_path, no_network, line):
    words = [word.format(master=master, qem=qem) for word in line.split()]
    result = run(*words, status=2)
    assert names_in(tmp_path) == []
    assert "URL" in result.output


@pytest.mark.parametrize("url", ["s3://bucket/a.qem", Path("s3://bucket/a.qem")])
def test_no_function_writes_to_a_url(master, qem, tmp_path, no_network, url):
    for call in (
        lambda: qem_dask.convert(DATA, url),
        lambda: qem_dask.open(qem).save(url),
        lambda: qem_dask.conversion_graph(master, url),
    ):
        with pytest.raises(UsageError, match="URL"):
            call()
    assert names_in(tmp_path) == []


@posix_only("names with a colon")
@pytest.mark.parametrize("folder", ["12:30/", "grid3:/", "./s3:/"])
def test_a_colon_alone_makes_no_url(master, tmp_path, folder):
    assert qem_dask.convert(master, folder).output == tmp_path / folder / "scan.qem"

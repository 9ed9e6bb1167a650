"""A further codec or source family is one new file. plugins/backends shows the same for a backend."""

import sys

import faults
import numpy as np
import pytest
from acquisitions import poisson

import qem_dask
import qem_dask.codecs
import qem_dask.sources

DATA = poisson((3, 400, 5, 6))
CODEC = """
import numpy as np
from qem_dask.codecs.base import Codec, exactly
from qem_dask.codecs.kernels import Block, DeviceMatrix


class Plain(Codec):
    name, label, choice = "plain-v1", "plain", "plain"
    dtypes, array_roles, array_names = ("uint16",), ("counts",), ("counts",)

    def array_bounds(self, frames, lanes, fields):
        return [exactly(2 * frames * lanes)]

    def encode(self, kernels, encoding, values):
        return [[values.data]], np.zeros((1, values.columns))

    def blocks(self, encoding, chunk, data, tables):
        return [Block(data, 0, encoding.lanes, chunk.first, chunk.frames)], []

    def decode(self, kernels, blocks, lanes, values):
        row = 0
        for block in blocks:
            stored = DeviceMatrix(block.arrays, block.frames, block.stream_count)
            kernels.take(stored, None, lanes, values.part(slice(row, row + block.frames)))
            row += block.frames


CODECS = [Plain()]
"""
FAMILY = """
from dataclasses import replace

import numpy as np
from qem_dask.sources import Family, Found
from qem_dask.sources.arrays import open_array
from qem_dask.sources.source import SourceFile


def claims(path):
    return path.suffix == ".counts"


def open_counts(path, selection):
    source = open_array(np.load(path, mmap_mode="r"), selection, None)
    return replace(source, path=path, files=[SourceFile.at(path)])


FAMILY = Family(50, claims, open_counts, lambda paths: [Found(path) for path in paths if claims(path)])
"""


@pytest.fixture
def add(tmp_path, monkeypatch):
    def add(package, text):
        (folder := tmp_path / "added").mkdir()
        (folder / "added.py").write_text(text)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
        faults.current("plugins").cache_clear()

    yield add
    faults.current("plugins").cache_clear()
    for package in ("codecs", "sources"):
        sys.modules.pop(f"qem_dask.{package}.added", None)


def test_a_further_codec(add, tmp_path, backend_name, short_chunks):
    add(qem_dask.codecs, CODEC)
    report = qem_dask.convert(DATA, tmp_path / "a.qem", codec="plain", verify=True, backend=backend_name)
    assert report.output.read_bytes().endswith(DATA.tobytes())
    scan, mask = qem_dask.load(report.output, backend=backend_name), np.tri(5, 6, dtype=bool)
    assert np.array_equal(scan.virtual_image(mask), DATA[..., mask].sum(axis=-1))
    assert np.array_equal(scan[1, 7], DATA[1, 7])
    assert qem_dask.export(report.output, tmp_path / "b.qem", codec="standard", verify=True).verified


def test_a_further_source_family(add, tmp_path):
    add(qem_dask.sources, FAMILY)
    with (tmp_path / "scan.counts").open("wb") as file:
        np.save(file, DATA)
    (report,) = qem_dask.convert(tmp_path, verify=True).reports
    assert (report.output.name, report.counts_compared) == ("scan.qem", DATA.size)
    assert np.array_equal(qem_dask.open(tmp_path / "scan.counts")[2], DATA[2])

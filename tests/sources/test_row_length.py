"""A guessed square is refused if the counts show other rows, and only then."""

import math

import dask.array
import faults
import h5py
import numpy as np
import pytest
import specimens
from acquisitions import write_acquisition
from layouts import assert_refused, edit
from messages import raises_naming
from specimens import scan_of

import qem_dask
from qem_dask.metadata.row_length import FrameSummaries, better_row_length

WIDE = scan_of(specimens.amorphous, (4, 16), 20_000)


def verdict(frames):
    """Ask the statistics alone, as hundreds of scans are judged. Frames of 4x4 pixels are their own tiles."""
    values = np.sqrt(frames.reshape(len(frames), -1), dtype=float)
    return better_row_length(FrameSummaries(values.__getitem__, range(len(frames))), math.isqrt(len(frames)))


def test_the_refusal_names_the_shape_and_either_can_be_given(tmp_path):
    master = write_acquisition(tmp_path, WIDE, 20)
    assert_refused(master, "scan_master.h5", "--scan-shape 4x16", "--scan-shape 8x8")
    with raises_naming(qem_dask.SourceError, "--scan-shape 4x16"):
        qem_dask.open(master)
    for shape in ((4, 16), (8, 8)):
        copy = qem_dask.convert(master, tmp_path / f"{shape[0]}.qem", scan_shape=shape).output
        assert qem_dask.verify(copy, master).verified


@pytest.mark.parametrize("kind", ["array", "dask", "floats", "npy", "chunked", "scattered", "markers"])
def test_every_kind_of_source_is_checked(tmp_path, monkeypatch, kind):
    source, options = WIDE, {}
    if kind == "dask":
        source = dask.array.from_array(WIDE, chunks=(10, 4, 4))
    elif kind == "floats":
        source = WIDE.astype(np.float32)
        source[:, 0, 0] = np.nan
    elif kind == "npy":
        np.save(source := tmp_path / "stack.npy", WIDE)
    elif kind == "chunked":
        with h5py.File(source := tmp_path / "stack.h5", "w") as file:
            file.create_dataset("frames", data=WIDE, chunks=(24, 2, 4), compression="gzip")
    elif kind == "scattered":
        faults.swap(monkeypatch.setattr, "is scattered", lambda array: True)
        source, options = edit(tmp_path / "stack.h5", {"frames": WIDE.T}), {"axes": "kx,ky,frame"}
    elif kind == "markers":
        source, options = WIDE.astype(np.uint32), {"mask": np.eye(4)}
        source[:, np.eye(4, dtype=bool)] = 2**32 - 1
    with raises_naming(qem_dask.SourceError, "--scan-shape 4x16"):
        qem_dask.convert(source, tmp_path / "scan.qem", **options)


@pytest.mark.parametrize("shape", [(8, 32), (32, 8), (9, 16), (16, 64), (8, 128), (36, 64)])
@pytest.mark.parametrize(
    "specimen", [specimens.amorphous, specimens.grains, specimens.particle, specimens.lattice]
)
def test_the_true_rows_are_named(specimen, shape):
    found = [verdict(scan_of(specimen, shape, 20_000, seed)) for seed in range(4)]
    assert set(found) <= {shape[1], None} or specimen is specimens.lattice  # a longer row may fit it as well
    assert found.count(shape[1]) >= 3


def test_rows_without_noise():
    ramp = np.arange(100, 260, 10)[:, None, None] * np.ones((4, 4))
    assert verdict(np.tile(ramp, (4, 1, 1))) == 16


@pytest.mark.parametrize("dose", [1, 100, 100_000])
@pytest.mark.parametrize("specimen", specimens.ALL)
def test_a_true_square_stands(specimen, dose):
    scans = (scan_of(specimen, (side, side), dose, seed) for side in (8, 16, 32) for seed in range(4))
    assert set(map(verdict, scans)) == {None}


@pytest.mark.parametrize("specimen", [specimens.amorphous, specimens.lattice, specimens.vacuum])
@pytest.mark.parametrize("pool", [(32, 32), (2, 512), (2, 128), (10, 100)])
def test_a_repeated_pool_of_frames_stands(specimen, pool):
    frames = scan_of(specimen, pool, 20_000)
    for side in (64, 128):
        assert verdict(frames[np.arange(side**2) % len(frames)]) is None
        rows, columns = np.indices((side, side)).reshape(2, -1)
        assert verdict(frames[rows % pool[0] * pool[1] + columns % pool[1]]) is None


@pytest.mark.parametrize("period", [7, 13, 17, 50])
def test_a_flickering_beam_and_numbered_frames_stand(period):
    for side in (8, 16, 32):
        times = np.arange(side**2)[:, None] * np.ones(16)
        assert verdict(times % period) is None
    flicker = 1000 + 100 * np.sin(2 * np.pi * times / (period + 0.01))
    assert verdict(np.random.default_rng(0).poisson(flicker)) is None


def test_the_simulated_lattice_shows_its_rows(tmp_path):
    master = qem_dask.simulate(tmp_path, preset="bright", scan_shape=(16, 64))
    (tmp_path / "bright.h5").unlink()
    assert_refused(master, "--scan-shape 16x64")


class Counting:
    """An array that counts the frames that are taken from it."""

    def __init__(self, frames, chunks=None):
        self.frames, self.shape, self.dtype, self.chunks, self.taken = (
            frames,
            frames.shape,
            frames.dtype,
            chunks,
            0,
        )

    def __getitem__(self, key):
        self.taken += len(self.frames[key])
        return self.frames[key]


@pytest.mark.parametrize("chunks", [None, (500, 4, 4)])
def test_a_large_scan_is_judged_by_a_small_sample(chunks):
    wide = Counting(scan_of(specimens.amorphous, (256, 1024), 20_000), chunks)
    with raises_naming(qem_dask.SourceError, "--scan-shape 256x1024"):
        qem_dask.convert(wide, dry=True)
    assert wide.taken <= (9000 if chunks else 8192)  # a chunk is taken whole


def test_a_given_shape_costs_no_sample():
    given, guessed = (Counting(scan_of(specimens.amorphous, (16, 16), 100)) for _ in range(2))
    qem_dask.convert(given, dry=True, scan_shape="16x16", codec="standard")
    qem_dask.convert(guessed, dry=True, codec="standard")
    assert given.taken < 300 < guessed.taken

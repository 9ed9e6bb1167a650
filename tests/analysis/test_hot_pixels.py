"""Finding hot pixels, and flagging them afterwards."""

import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from patterns import scan_of
from qem_files import body_of

import qem_dask
from qem_dask.exports.simulation import PRESETS

ROWS, COLUMNS = np.indices((40, 48))


def hot_in(folder, data):
    return np.argwhere(scan_of(folder, data).find_hot_pixels()).tolist()


def distance(row, column):
    return np.hypot(ROWS - row, COLUMNS - column)


def crystal(background):
    """A disk and spots with hard edges, sharp Gaussian spots on and between pixels, and a bright line."""
    means = background + 50.0 * (distance(20, 24) <= 6)
    for radius, column in enumerate((5, 14, 24), 1):
        means += 900 * (distance(5, column) <= radius)
    for center in ((34, 5), (34.5, 14), (34.5, 24.5), (34.2, 34.2), (0, 47)):
        means += 5000 * np.exp(-(distance(*center) ** 2) / (2 * 0.5**2))
    means[10:, 42] += 20
    return np.random.default_rng(0).poisson(means, (12, 12, *means.shape)).astype(np.uint16)


def test_the_real_hot_pixels_are_found(shared):
    master = shared / "real/arina-binned/test_arina_master.h5"
    scan = qem_dask.open(master)
    hot = scan.find_hot_pixels()
    assert np.argwhere(hot).tolist() == [[3, 16], [9, 9], [14, 1], [19, 1]]
    assert not qem_dask.open(master, mask=hot).find_hot_pixels().any()


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("side", [1, 8])
def test_the_presets_have_none(tmp_path, preset, side):
    means = PRESETS[preset].means(*np.indices((side, side)).reshape(2, -1))
    data = np.random.default_rng(0).poisson(means).astype(np.uint16)
    assert hot_in(tmp_path, data.reshape(side, side, *means.shape[1:])) == []


@pytest.mark.parametrize("background", [0, 0.002, 3])
@pytest.mark.parametrize("scale", [np.uint16(1), np.float32(1e-6)])
def test_hot_pixels_are_told_from_what_the_beam_makes(tmp_path, background, scale):
    data = crystal(background)
    data[3, 4, 12, 12] = 60_000  # an X-ray
    assert hot_in(tmp_path, data * scale) == []
    added = np.zeros(ROWS.shape, np.uint16)
    added[20, 24] = 200  # in the disk
    added[20, 31] = 5000  # beside its edge
    added[0, 0] = added[15, 5] = added[15, 6] = 30
    added[25:27, 8:10] = 9000
    assert hot_in(tmp_path, (data + added) * scale) == np.argwhere(added).tolist()


def test_hot_pixels_do_not_hide_a_fainter_one(tmp_path):
    data = crystal(1)
    data[..., 14, [5, 8]], data[..., 15, 6] = 60_000, 300
    assert hot_in(tmp_path, data) == [[14, 5], [14, 8], [15, 6]]


def test_a_pixel_that_is_never_a_number_is_hot_but_a_lost_frame_is_not(tmp_path):
    data = crystal(1).astype(np.float32)
    data[..., 7, 33] = np.nan
    assert hot_in(tmp_path, data) == [[7, 33]]
    data[:, 0], data[..., 14, 5] = np.nan, 30_000
    assert hot_in(tmp_path, data) == [[7, 33], [14, 5]]


@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
@pytest.mark.parametrize("codec", ["standard", "compact"])
def test_pixels_flagged_later_leave_the_stored_sums(tmp_path, backend_name, opener, codec):
    data, flags = poisson((3, 200, 33, 40)), np.zeros((33, 40), bool)
    flags[[0, 9, 32], [0, 17, 39]] = True
    data[..., flags] = 60_000
    path = qem_dask.convert(data, tmp_path / "scan.qem", codec=codec).output
    plain = opener(path, keep_hot_pixels=True, backend=backend_name)
    scan = opener(path, mask=flags, backend=backend_name)
    assert np.array_equal(scan.valid, ~flags)
    for mask in (plain.valid, scan.disk((12, 15), 11)):
        assert np.array_equal(scan.virtual_image(mask), data[..., mask & ~flags].sum(axis=-1))
        assert np.array_equal(plain.virtual_image(mask), data[..., mask].sum(axis=-1))


@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
@pytest.mark.parametrize("codec", ["standard", "compact"])
def test_a_saved_mask_gives_the_file_that_converting_with_it_does(tmp_path, opener, codec):
    master, flags = write_acquisition(tmp_path, poisson((3, 200, 9, 10))), np.eye(9, 10, dtype=bool)
    plain = qem_dask.convert(master, codec=codec).output
    saved = opener(plain, mask=flags).save(tmp_path / "saved.qem")
    direct = qem_dask.convert(master, tmp_path / "direct.qem", codec=codec, mask=flags)
    assert body_of(saved) == body_of(direct.output)
    assert np.array_equal(qem_dask.open(saved).valid, ~flags)
    assert qem_dask.verify(saved, master).complete
    assert qem_dask.verify(saved, plain).complete

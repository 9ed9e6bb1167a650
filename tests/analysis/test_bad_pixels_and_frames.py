"""Bad pixels and missing frames stay out of every answer, and what the beam makes stays in."""

import base64
import hashlib
import pickle
from functools import partial

import numpy as np
import pytest
from patterns import CENTER, disk, distance, lattice, noisy, scan_of, spot
from qem_files import join, split

import qem_dask

PLAIN = 20 * disk(12) + 0.1


def assert_same_answers(scan, expected, keep=...):
    everything = np.ones(scan.shape[2:], bool)
    np.testing.assert_allclose(scan.virtual_image(everything)[keep], expected.virtual_image(everything)[keep])
    np.testing.assert_allclose(scan.center_of_mass()[:, keep], expected.center_of_mass()[:, keep])
    np.testing.assert_allclose(scan.mean_pattern(), expected.mean_pattern(keep))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize(
    "place", [np.s_[9, 70], np.s_[70:73, 20:23], np.s_[43:46, 49:52], np.s_[:, 3], np.s_[:5, :4]]
)
def test_pixels_that_hold_all_ones_are_left_out(tmp_path, dtype, place):
    data, stuck = noisy(PLAIN, dtype=dtype), np.zeros(PLAIN.shape, bool)
    stuck[place] = True
    expected = scan_of(tmp_path, np.where(stuck, 0, data))
    data[..., stuck] = np.iinfo(dtype).max
    scan = scan_of(tmp_path, data)
    assert np.array_equal(scan.find_hot_pixels(), stuck)
    assert_same_answers(scan, expected)
    assert np.array_equal(scan[...], data)


@pytest.mark.parametrize("edge", [0.2, 3])
@pytest.mark.parametrize("place", [(9, 70), (44, 51), (44, 66)])
def test_a_hot_pixel_with_shot_noise_is_found_beside_a_disk(tmp_path, edge, place):
    mean = 20 / (1 + np.exp((distance() - 20) / edge))
    mean[place] = 30_000
    assert np.argwhere(scan_of(tmp_path, noisy(mean)).find_hot_pixels()).tolist() == [list(place)]


@pytest.mark.parametrize("sigma", [0.1, 0.3, 0.45])
@pytest.mark.parametrize("background", [0, 0.5, 30 / (1 + distance() ** 2)], ids=["dark", "even", "halo"])
@pytest.mark.parametrize("reflections", [0, 900])
def test_spots_within_one_pixel_are_kept_and_a_stuck_pixel_is_not(tmp_path, sigma, background, reflections):
    mean = lattice(partial(spot, sigma), lambda i, j: reflections if i or j else 3000) + background
    data = noisy(mean)
    data[..., 5, 8] = 2000
    assert np.argwhere(scan_of(tmp_path, data).find_hot_pixels()).tolist() == [[5, 8]]
    without_noise = np.broadcast_to(mean.astype(np.float32), data.shape)
    assert not scan_of(tmp_path, without_noise).find_hot_pixels().any()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    "shape", [partial(disk, 1.5), partial(disk, 10), partial(spot, 0.7), lambda center: distance(center) < 4]
)
def test_a_saturated_beam_and_its_reflections_are_kept(tmp_path, dtype, shape):
    mean = lattice(shape, lambda i, j: 0.5 if i or j else 1, orders=1)
    data = noisy(mean * 4 * np.iinfo(dtype).max / mean.max() + 1, dtype=dtype)
    assert (data[..., *np.rint(CENTER).astype(int)] == np.iinfo(dtype).max).all()
    assert not scan_of(tmp_path, data).find_hot_pixels().any()


@pytest.mark.parametrize(("dtype", "limit"), [(np.uint8, 63), (np.uint16, 4095), (np.uint16, 65_535)])
@pytest.mark.parametrize("sigma", [0.2, 0.25, 0.35])
def test_saturated_spots_within_one_pixel_are_kept(tmp_path, dtype, limit, sigma):
    mean = lattice(partial(spot, sigma), lambda i, j: 3 if i or j else 9, orders=1) * limit + 0.3
    data = noisy(mean, dtype=np.uint32).clip(max=limit).astype(dtype)
    assert not scan_of(tmp_path, data).find_hot_pixels().any()


def test_a_hot_pixel_that_spills_beside_a_wide_beam_is_found(tmp_path):
    data = noisy(PLAIN + 2 * (distance((9, 70)) == 1))
    data[..., 9, 70] = 30_000
    assert scan_of(tmp_path, data).find_hot_pixels()[9, 70]


@pytest.mark.parametrize(("dtype", "bits"), [(np.uint16, 12), (np.uint32, 16), (np.uint32, 24)])
def test_a_patch_of_all_ones_in_a_narrower_counter_is_found(tmp_path, dtype, bits):
    data = noisy(PLAIN, dtype=dtype)
    data[..., 70:73, 20:23] = 2**bits - 1
    assert np.array_equal(scan_of(tmp_path, data).find_hot_pixels(), data[0, 0] == 2**bits - 1)


@pytest.mark.filterwarnings("ignore::qem_dask.QemWarning")
@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
def test_a_saved_copy_flags_the_hot_pixels_that_binning_hides(tmp_path, opener):
    data = noisy(PLAIN)
    data[..., 44, 50] = 3000
    path = qem_dask.convert(data, tmp_path / "scan.qem").output
    binned = opener(path).derive(bin=8)
    saved = qem_dask.open(binned.save(tmp_path / "binned.qem", verify=True))
    assert np.argwhere(~saved.valid).tolist() == [[5, 6]]
    assert np.array_equal(saved[...], binned[...])
    assert_same_answers(saved, binned)
    assert qem_dask.verify(saved.path, path).verified
    exported = qem_dask.export(path, tmp_path / "exported.qem", bin=8, verify=True).output
    assert_same_answers(qem_dask.open(exported), binned)


def test_a_reflection_that_is_sharper_than_the_beam_is_kept(tmp_path):
    mean = 900 * disk(5) + 5000 * spot(0.33, (20, 30)) + 0.5
    assert not scan_of(tmp_path, noisy(mean)).find_hot_pixels().any()


def test_a_reflection_that_reaches_one_pixel_of_the_rim_is_kept(tmp_path):
    mean = 900 * disk(5) + 900 * (distance((-3, 30)) <= 3)
    assert not scan_of(tmp_path, noisy(mean)).find_hot_pixels().any()


def test_hot_pixels_follow_a_derived_scan_unless_they_are_kept(tmp_path):
    data = noisy(PLAIN)
    data[..., 9, 70] = 3000
    scan, everything = scan_of(tmp_path, data), np.ones(PLAIN.shape, bool)
    assert np.argwhere(scan.derive(crop=np.s_[:, :, ::-1], bin=8).find_hot_pixels()).tolist() == [[10, 8]]
    assert np.array_equal(scan.derive(fill="zero")[...], np.where(scan.find_hot_pixels(), 0, data))
    kept = pickle.loads(pickle.dumps(scan_of(tmp_path, data, keep_hot_pixels=True)))
    assert np.array_equal(kept.derive(crop=np.s_[1:]).virtual_image(everything), data[1:].sum(axis=(2, 3)))
    assert np.array_equal(kept.to_dask().compute(), data)


@pytest.fixture
def with_dark_frame(tmp_path):
    """A file that records a dark frame, its raw values, and those values corrected."""
    data, dark = noisy(PLAIN + 9).astype(np.float32), noisy(np.full(PLAIN.shape, 9))[0, 0] / np.float32(2)
    data[..., 9, 70] = 30_000
    header, body = split(qem_dask.convert(data, tmp_path / "made.qem", codec="standard").output)
    del header["scientific_metadata"]["extensions"], header["valid"]
    background = {"schema": "empad-mean-dark/v1", "values_float32_le": base64.b64encode(dark).decode()}
    header |= dict.fromkeys(("codec", "profile"), "float32-bit-lanes-rans-v1")
    header |= {"logical_sha256": hashlib.sha256(data).hexdigest(), "empad": {"background": background}}
    return join(tmp_path / "scan.qem", header, body), data, np.where(data == 30_000, 0, data - dark)


def test_batches_on_the_gpu_subtract_a_recorded_dark_frame(with_dark_frame, gpu):
    path, _, expected = with_dark_frame
    _, frames = next(qem_dask.load(path, backend="cuda").batches(4, device=True))
    assert np.array_equal(frames.get(), expected[0])


@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
def test_hand_offs_subtract_a_recorded_dark_frame(with_dark_frame, opener):
    path, data, expected = with_dark_frame
    scan = opener(path)
    assert np.array_equal(scan.to_dask().compute(), expected)
    assert np.array_equal(scan.to_dask()[1, :, 5:9].compute(), expected[1, :, 5:9])
    assert np.array_equal(next(scan.batches(4))[1], expected[0])
    assert np.array_equal(qem_dask.file_reader(scan.path)[0]["data"], expected)
    assert np.array_equal(scan.to_dask(fill=None).compute(), data)
    for each in (scan, scan.derive(bin=2)):
        np.testing.assert_allclose(each.to_dask().sum(axis=(2, 3)).compute(), each.virtual_image(each.valid))


def test_opening_and_indexing_take_no_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("qem_dask.analysis.inspection.take_sample", None)
    scan = scan_of(tmp_path, data := noisy(PLAIN))
    assert np.array_equal(scan.derive(crop=np.s_[1:])[0, 1], data[1, 1])
    with pytest.raises(TypeError):
        scan.mean_pattern()


def test_values_that_are_not_numbers_stay_out_of_means(tmp_path, backend_name):
    data, keep = noisy(PLAIN, (5, 6)).astype(np.float32), np.arange(30).reshape(5, 6) != 8
    data[..., 9, 70] = 30_000
    expected = scan_of(tmp_path, data)
    data[~keep] = np.nan
    scan = qem_dask.load(qem_dask.convert(data, tmp_path / "scan.qem").output, backend=backend_name)
    assert_same_answers(scan, expected, keep)
    for image in (scan.virtual_image(scan.valid), *scan.center_of_mass(), scan.integrated_dpc()):
        assert np.array_equal(np.isfinite(image), keep)
    data[3, 3, 44, 50] = np.nan
    assert scan_of(tmp_path, data).mean_pattern()[44, 50] == pytest.approx(np.nanmean(data[..., 44, 50]))


def test_a_hand_off_of_floats_has_nan_at_lost_positions(tmp_path, short_chunks, small_segments):
    data = np.random.default_rng(0).random((40, 50, 8, 8), np.float32)
    path = qem_dask.convert(data, tmp_path / "scan.qem").output
    content = bytearray(path.read_bytes())
    content[-100_000:-99_000] = bytes(1000)
    path.write_bytes(content)
    scan = qem_dask.open(qem_dask.export(path, tmp_path / "salvaged.qem", salvage=True).output)
    image = scan.virtual_image(np.ones((8, 8), bool))
    assert 0 < np.isnan(image).mean() < 1
    np.testing.assert_allclose(scan.to_dask().sum(axis=(2, 3)).compute(), image, rtol=1e-5)
    assert not scan.to_dask(fill=None).compute()[np.isnan(image)].any()


def test_lost_positions_stay_out_of_means(tmp_path, short_chunks, small_segments):
    data = noisy(PLAIN[30:60:2, 36:66:2], (40, 50))
    data[..., 1, 2] = 9000
    path, whole = qem_dask.convert(data, tmp_path / "scan.qem").output, scan_of(tmp_path, data)
    content = bytearray(path.read_bytes())
    content[-100_000:-99_000] = bytes(1000)
    path.write_bytes(content)
    assert np.array_equal(qem_dask.open(path).mean_pattern(np.s_[:2]), whole.mean_pattern(np.s_[:2]))

    scan = qem_dask.open(qem_dask.export(path, tmp_path / "salvaged.qem", salvage=True).output)
    keep = scan[..., 1, 2] > 0
    assert 0.3 < keep.mean() < 0.9
    assert_same_answers(scan, whole, keep)
    assert np.array_equal(np.isfinite(scan.integrated_dpc()), keep)
    assert np.isnan(scan.mean_pattern(~keep)[7, 7])
    crop = np.s_[:4:-1, 3::2]
    part = qem_dask.open(scan.derive(crop=crop).save(tmp_path / "part.qem"))
    assert np.array_equal(np.isfinite(part.virtual_image(np.full((15, 15), 0.5))), keep[crop])

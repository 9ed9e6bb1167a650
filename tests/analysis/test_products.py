"""Stacks of masks, patterns, radial profiles and `map` equal NumPy's, for every type of scan."""

import signal
import threading
import time
import traceback
from fractions import Fraction

import faults
import numpy as np
import pytest
from messages import raises_naming

import qem_dask
from qem_dask import UsageError

SHAPE = (7, 163, 19, 21)  # two chunks of 512 frames, and a short one
CENTER = (8.3, 10.5)
FLAGGED = np.zeros(SHAPE[2:], bool)
FLAGGED[[0, 8, 18], [0, 10, 7]] = True
RANDOM = np.random.default_rng(0)
MASKS = RANDOM.random((11, *SHAPE[2:])) < 0.4


def make_data(kind):
    """Dim and bright pixels, with the extremes of the type in a few places."""
    rng = np.random.default_rng(1)
    dtype = np.dtype(kind.split()[0])
    data = rng.poisson(np.geomspace(0.002, 60, FLAGGED.size).reshape(FLAGGED.shape), SHAPE)
    if dtype.kind == "f":
        return np.where(FLAGGED, np.nan, data * 0.37 - 2 + (1e4 if dtype.itemsize > 2 else 0)).astype(dtype)
    data = (data - 3 * (dtype.kind == "i")).astype(dtype)
    if "narrow" not in kind:
        data[3, ::40, 5, 5], data[4, 100, 6, 6] = np.iinfo(dtype).max, np.iinfo(dtype).min
        data[..., FLAGGED] = np.iinfo(dtype).max
    return data


@pytest.fixture(
    scope="module",
    params=[
        "uint8",
        "int8",
        "uint16",
        "uint16 compact",
        "int16",
        "uint32",
        "uint32 narrow",
        "int32",
        "uint64",
        "int64",
        "float16",
        "float32",
        "float64",
    ],
)
def stored(request, tmp_path_factory):
    data, path = make_data(request.param), tmp_path_factory.mktemp("scan") / "scan.qem"
    with pytest.MonkeyPatch.context() as patch:
        faults.swap(patch.setattr, "chunk frames", 512)
        qem_dask.convert(data, path, codec="compact" if "compact" in request.param else "standard")
    return data, path


@pytest.fixture(scope="module", params=["open", "load"])
def held(request, stored, backend_name):
    """A scan, and its counts with 0 for bad pixels."""
    data, path = stored
    scan = getattr(qem_dask, request.param)(path, mask=FLAGGED, keep_hot_pixels=True, backend=backend_name)
    return scan, np.where(FLAGGED, np.zeros((), data.dtype), data)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    data = make_data("uint16 narrow")
    return qem_dask.convert(data, tmp_path_factory.mktemp("plain") / "plain.qem").output, data


def exact(data):
    """Whole counts as Python's integers, in only the last scan rows, since those are slow."""
    return data[3:5].astype(object if data.dtype.kind in "ui" else float)


def weighed(data, weights):
    return np.moveaxis(np.tensordot(data, weights, axes=([2, 3], [1, 2])), -1, 0)


def assert_close(found, expected, scale=0.0):
    np.testing.assert_allclose(found, np.asarray(expected, found.dtype), rtol=1e-9, atol=1e-11 * scale)


def test_a_stack_of_masks_or_whole_weights_gives_exact_images(held):
    scan, data = held
    whole = RANDOM.integers(-(2**40), 2**40, (2, *SHAPE[2:]))
    for weights in (MASKS, whole):
        found = scan.virtual_image(weights)
        assert found.shape == (len(weights), *SHAPE[:2])
        expected = weighed(exact(data)[:, ::20], weights.astype(exact(data).dtype))
        if data.dtype.kind == "f":
            assert_close(found[:, 3:5, ::20], expected, np.abs(weights).max() * 1e6)
        else:
            assert found[:, 3:5, ::20].tolist() == expected.tolist()


def test_real_and_complex_weights_keep_their_own_scales(held):
    scan, data = held
    weights = RANDOM.normal(size=(3, *SHAPE[2:])) + 1j * RANDOM.normal(size=(3, *SHAPE[2:]))
    weights *= np.reshape([1e-30, 1, 1e30], (3, 1, 1))
    for given in (weights, weights.real):
        found = scan.virtual_image(given)
        assert found.dtype == given.dtype
        sizes = weighed(
            np.abs(data.astype(float)), np.ones(given.shape) * np.abs(given).max((1, 2), keepdims=True)
        )
        assert (np.abs(found - weighed(data.astype(float), given)) <= 1e-12 * sizes).all()


@pytest.mark.parametrize("region", [None, np.s_[1:5, 3::2]])
def test_patterns_equal_numpys(held, region):
    scan, data = held
    frames = data[... if region is None else region].reshape(-1, *SHAPE[2:])
    highest = scan.max_pattern(region)
    assert highest.dtype == data.dtype
    assert np.array_equal(highest, frames.max(axis=0))
    assert_close(
        scan.mean_pattern(region), frames.mean(axis=0, dtype=float), np.abs(frames, dtype=float).max()
    )
    assert_close(scan.variance_pattern(region), frames.var(axis=0, dtype=float))


def test_the_radial_profile_is_the_mean_of_each_ring(held):
    scan, data = held
    rings = np.hypot(*np.indices(SHAPE[2:]) - np.reshape(CENTER, (2, 1, 1))).astype(int)
    found = scan.radial_profile(CENTER)
    assert found.shape == (*SHAPE[:2], rings.max() + 1)
    for ring in range(rings.max() + 1):
        values = data[..., (rings == ring) & ~FLAGGED].astype(float)
        assert_close(found[..., ring], values.mean(axis=-1), np.abs(values).max())


def test_map_gives_the_function_every_frame_with_bad_pixels_filled(held):
    scan, data = held
    found = scan.map(lambda frames: frames)
    assert found.dtype == data.dtype
    assert np.array_equal(found, data)


@pytest.mark.parametrize(
    "steps",
    [
        {"crop": np.s_[::-1, 5::3, 1:19, 20:0:-1], "bin": 2},
        {"fill": "median"},
        {"crop": np.s_[..., 1:, :], "bin": 3, "fill": "zero"},
    ],
)
def test_a_derived_scan_has_the_products_of_its_frames(held, stored, steps):
    if stored[0].dtype in (np.uint64, np.int64) and "bin" in steps:
        steps = {"crop": steps["crop"]}  # their extremes cannot be added
    derived = held[0].derive(**steps)
    frames = qem_dask.open(stored[1], mask=FLAGGED, keep_hot_pixels=True, backend="cpu").derive(**steps)[...]
    frames[..., ~derived.valid] = 0
    assert np.array_equal(derived.max_pattern(), frames.max(axis=(0, 1)))
    assert np.array_equal(derived.map(lambda batch: batch[:, 1::2]), frames[:, :, 1::2])
    totals = derived.virtual_image(derived.valid).astype(float)
    assert_close(totals, frames.sum(axis=(2, 3), dtype=float), np.abs(frames, dtype=float).max())


def test_a_variance_far_below_the_mean_is_right(tmp_path, backend_name):
    steps = RANDOM.integers(0, 3, (2, 600, 2, 2))
    for data in (steps.astype(np.uint64) + 2**63, (steps - 2**31).astype(np.int32), steps + 1e14):
        path = qem_dask.convert(data, tmp_path / "far.qem", overwrite=True).output
        scan = qem_dask.load(path, keep_hot_pixels=True, backend=backend_name)
        assert_close(scan.variance_pattern(), steps.var(axis=(0, 1)))
    assert scan.mean_pattern()[0, 0] == pytest.approx(
        Fraction(int(steps[..., 0, 0].sum()), 1200) + 10**14, abs=1
    )


def test_values_that_are_not_numbers_spoil_only_the_images_that_use_them(tmp_path, backend_name):
    data = RANDOM.random((3, 4, 2, 2)).astype(np.float32)
    data[0, 0, 0, 0], data[1, 1, 0, 0], data[..., 1, 1] = np.nan, np.inf, np.nan
    path = qem_dask.convert(data, tmp_path / "nan.qem").output
    scan = qem_dask.load(path, keep_hot_pixels=True, backend=backend_name)
    finite = np.ma.masked_invalid(data.astype(float)).reshape(12, 2, 2)
    assert_close(scan.max_pattern(), finite.max(axis=0).filled(np.nan))
    assert_close(scan.variance_pattern(), finite.var(axis=0).filled(np.nan))
    images = scan.virtual_image(np.eye(4, dtype=bool).reshape(4, 2, 2))
    assert np.array_equal(images, np.moveaxis(data.reshape(3, 4, 4), -1, 0), equal_nan=True)


def test_a_moved_mask_gives_the_same_image_as_a_new_one(plain, backend_name):
    path, data = plain
    scan = qem_dask.load(path, keep_hot_pixels=True, backend=backend_name)
    for row, radius in [(8, 6), (9, 6), (9, 6), (9, 6.5), (2, 1), (9, 0.1), (9, 40)]:
        disk = scan.disk((row, 10.2), radius)
        image = scan.virtual_image(disk)
        assert image.dtype == np.uint64
        assert np.array_equal(image, data[..., disk].sum(axis=-1))
        image[...], disk[...] = 7, False  # both are the caller's own


def test_a_list_of_masks_is_a_stack(plain):
    scan = qem_dask.open(plain[0], keep_hot_pixels=True)
    halves = [np.indices(SHAPE[2:])[0] < 8, np.indices(SHAPE[2:])[0] >= 8]
    assert np.array_equal(scan.virtual_image(halves), [plain[1][..., half].sum(axis=-1) for half in halves])
    assert scan.virtual_image(MASKS[:6].reshape(2, 3, *SHAPE[2:])).shape == (2, 3, *SHAPE[:2])
    for wrong in ([halves[0], halves[1][1:]], MASKS[:0], MASKS.T):
        with raises_naming(UsageError, "19x21"):
            scan.virtual_image(wrong)


@pytest.mark.parametrize("center", [3, (1, np.nan), ((8, 8), 3), (1e9, 0)])
def test_a_wrong_centre_is_refused(plain, center):
    with pytest.raises(UsageError, match="centre"):
        qem_dask.open(plain[0]).radial_profile(center)


def test_the_radial_profile_lies_around_the_direct_beam(tmp_path):
    scan = qem_dask.open(qem_dask.simulate(tmp_path, preset="crystal", scan_shape=(8, 8)))
    assert np.array_equal(scan.radial_profile(), scan.radial_profile(scan.find_disk()[0]), equal_nan=True)


class OwnError(OSError):
    pass


def failing_analysis(frames):
    raise OwnError("no peak")


@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
def test_an_error_of_the_function_arrives_alone_with_its_own_traceback(plain, opener, backend_name):
    with pytest.raises(OwnError) as caught:
        opener(plain[0], backend=backend_name).map(failing_analysis)
    assert caught.traceback[-1].name == "failing_analysis"
    assert "".join(traceback.format_exception(caught.value)).count("Traceback") == 1


@pytest.mark.parametrize(
    ("function", "fact"),
    [
        (np.sum, "axis=(1, 2)"),
        (lambda frames: None, "None"),
        (lambda frames: (frames, frames), "tuple"),
        (lambda frames: np.ma.masked_equal(frames, 0), "filled"),
        (lambda frames: {"peak": frames}, "dict"),
        (lambda frames: [np.flatnonzero(frame) for frame in frames], "object"),
        ("sum", "str"),
    ],
)
def test_a_result_without_a_row_for_each_frame_is_refused(plain, function, fact):
    with raises_naming(UsageError, fact):
        qem_dask.open(plain[0]).map(function)


def test_results_may_be_objects_and_may_widen_their_type_but_not_change_shape(tmp_path, short_chunks):
    scan = qem_dask.open(qem_dask.convert(make_data("uint8"), tmp_path / "scan.qem").output)

    def as_lists(frames):
        return np.fromiter(([len(frames)] * (at % 3) for at in range(len(frames))), object)

    assert scan.map(as_lists)[0, 1] == [scan.map(lambda frames: [len(frames)] * len(frames))[0, 1]]
    last = scan.shape[0] * scan.shape[1] % 512
    halves = scan.map(lambda frames: np.full(len(frames), 0.5 if len(frames) == last else 1))
    assert halves.sum() == halves.size - last / 2
    with pytest.raises(UsageError, match="shape"):
        scan.map(lambda frames: np.zeros((len(frames), len(frames))))


def test_map_fills_as_a_hand_off_does(plain):
    scan = qem_dask.open(plain[0], mask=FLAGGED)
    for fill in ("median", None):
        assert np.array_equal(scan.map(lambda frames: frames, fill=fill), scan.to_dask(fill=fill).compute())


@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
def test_map_on_the_gpu_gets_cupy_arrays(plain, opener, gpu):
    import cupy

    def brightest(frames):
        assert isinstance(frames, cupy.ndarray)
        return frames.max(axis=2)

    scan = opener(plain[0], mask=FLAGGED, keep_hot_pixels=True)
    expected = np.where(FLAGGED, 0, plain[1]).max(axis=3)
    assert np.array_equal(scan.map(brightest, device=True), expected)
    assert np.array_equal(scan.derive(crop=np.s_[::-1]).map(brightest, device=True), expected[::-1])


def test_a_gpu_without_room_leaves_each_product_to_the_cpu(plain, pretend_gpu):
    scan = qem_dask.load(plain[0], keep_hot_pixels=True)
    pretend_gpu.capacity = 0
    with pytest.warns(qem_dask.QemWarning, match="CPU"):
        variance, rows = scan.variance_pattern(), scan.map(lambda frames: frames[:, 3])
    assert_close(variance, plain[1].var(axis=(0, 1)))
    assert np.array_equal(rows, plain[1][:, :, 3])


@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="this system cannot signal a thread")
@pytest.mark.parametrize(
    "stop",
    [failing_analysis, lambda frames: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)],
)
def test_an_error_or_ctrl_c_ends_a_map_within_a_batch(plain, monkeypatch, opener, stop):
    faults.swap(monkeypatch.setattr, "map batch counts", 1)
    calls = []

    def slow(frames):
        calls.append(len(frames))
        if len(calls) == 3:
            stop(frames)
        time.sleep(0.01)
        return frames[:, 0, 0]

    with pytest.raises((OwnError, KeyboardInterrupt)):
        opener(plain[0], backend="cpu").map(slow)
    time.sleep(0.1)
    made = len(calls)
    time.sleep(0.1)
    assert len(calls) == made < 200


def test_map_reports_its_progress_batch_by_batch(plain, monkeypatch):
    faults.swap(monkeypatch.setattr, "map batch counts", 50 * FLAGGED.size)
    scan = qem_dask.open(plain[0], keep_hot_pixels=True)
    calls = faults.calls_to(monkeypatch.setattr, "report a pass")
    scan.map(lambda frames: frames[:, 0, 0])
    shares = sorted({share for _, (share,) in calls})
    assert len(shares) > 20
    assert shares[-1] == 1


def test_the_smallest_scan_has_every_product(tmp_path):
    scan = qem_dask.open(qem_dask.convert(np.full((1, 1, 1, 1), 7, np.uint8), tmp_path / "one.qem").output)
    assert scan.map(lambda frames: frames[:, 0, 0]) == scan.max_pattern() == scan.radial_profile((0, 0)) == 7
    assert scan.variance_pattern() == 0

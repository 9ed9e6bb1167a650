"""Cropping, binning and filling, against NumPy and the format's own words."""

import pickle
from fractions import Fraction
from statistics import median

import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from messages import messages_of
from qem_files import header_of

import qem_dask
from qem_dask import MismatchError, QemError, QemWarning, UsageError

FLAGS = np.zeros((12, 18), bool)
FLAGS[0, 0] = FLAGS[3, 4] = FLAGS[11, 9] = FLAGS[5:8, 10:13] = True
DATA = np.where(FLAGS, 65_535, poisson((7, 190, 12, 18))).astype(np.uint16)
NOTES = """
schema: quantem.dataset/2
specimen:
  components: {film: {}}
files:
  1:
    master: scan_master.h5
    thickness:
      film:
        - {method: nominal, value_nm: 1, region: {point: [3, 101]}}
        - {method: nominal, value_nm: 2, region: {rows: [0, 4], cols: [0, 120]}}
        - {method: nominal, value_nm: 3, region: {point: [0, 0]}}
"""


def filled(data, flags, method):
    data = np.where(flags, 0, data)
    for row, column in np.argwhere(flags) if method == "median" else ():
        distances = np.abs(np.indices(flags.shape) - np.reshape([row, column], (2, 1, 1))).max(axis=0)
        donors = data[..., ~flags & (distances == distances[~flags].min())]
        medians = [round(Fraction(median(each))) for each in donors.reshape(-1, donors.shape[-1]).tolist()]
        data[..., row, column] = np.reshape(medians, data.shape[:2])
    return data


def binned(data, side):
    *scan, height, width = data.shape
    return data.reshape(*scan, height // side, side, width // side, side).sum(axis=(-3, -1))


FILLED = {None: DATA} | {method: filled(DATA, FLAGS, method) for method in ("median", "zero")}
CASES = {
    "scan crop": (np.s_[2:, 33:-5], 1, None),
    "steps": (np.s_[::3, 1::7, 1::2, ::3], 1, "zero"),
    "bin": (np.s_[...], 3, None),
    "fill": (np.s_[:], 1, "median"),
    "donors beyond the crop": (np.s_[1:6, :, 3:7, 4:12], 2, "median"),
    "flipped detector": (np.s_[:, :, ::-1], 1, None),
    "flipped scan": (np.s_[::-1, 150:20:-3, 7::-1, ::-1], 2, "median"),
}


@pytest.fixture(scope="module")
def qem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("derive")
    (folder / "dataset.yaml").write_text(NOTES)
    master = write_acquisition(folder, DATA, 700, mask=FLAGS.astype(np.uint32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("qem_dask.codecs.base.LONGEST_CHUNK", 1024)
        return qem_dask.convert(master, scan_sampling_a=(6000, 0.25), detector_sampling_mrad=2).output


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("opener", "name"), [("open", "scan.qem"), ("load", "scan.qem"), ("open", "scan_master.h5")]
)
def test_frames_and_products(qem, backend_name, opener, name, case, monkeypatch):
    monkeypatch.setattr("qem_dask.analysis.derived.UNIT_COUNTS", 300 * FLAGS.size)
    monkeypatch.setattr("qem_dask.analysis.derived._COUNTS_AT_ONCE", 100 * FLAGS.size)
    crop, side, fill = CASES[case]
    original = getattr(qem_dask, opener)(qem.with_name(name), backend=backend_name)
    scan, expected = original.derive(crop=crop, bin=side, fill=fill), binned(FILLED[fill][crop], side)
    valid = binned(np.broadcast_to(FLAGS & (not fill), DATA.shape)[crop], side)[0, 0] == 0

    assert (scan.shape, scan.location) == (expected.shape, original.location)
    assert scan.dtype == (np.uint16 if side == 1 else np.uint32)
    assert np.array_equal(scan.valid, valid)
    for key in (..., np.s_[1, 5], np.s_[1, 6], np.s_[::-1, [9, 0, 9], 1]):
        assert np.array_equal(scan[key], expected[key])
    assert np.array_equal(scan.virtual_image(np.ones_like(valid)), expected[..., valid].sum(axis=-1))
    assert np.allclose(scan.mean_pattern(np.s_[1:, ::2]), expected[1:, ::2].mean(axis=(0, 1)) * valid)
    assert np.array_equal(scan.to_dask().compute(), expected * valid)
    assert np.array_equal(pickle.loads(pickle.dumps(scan))[-1], expected[-1])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
def test_a_saved_result_verifies_and_is_never_complete(qem, tmp_path, opener, case):
    crop, side, fill = CASES[case]
    scan = opener(qem).derive(crop=crop, bin=side, fill=fill)
    with pytest.warns(QemWarning, match=r"not complete.*scan\.qem"):
        saved = scan.save(tmp_path / "small.qem")
    again = qem_dask.open(saved)
    assert np.array_equal(again[...], binned(FILLED[fill][crop], side))
    assert (again.dtype, again.calibration) == (scan.dtype, scan.calibration)
    assert qem_dask.info(saved)["complete"] is False
    for source in (qem, qem.with_name("scan_master.h5")):
        assert not qem_dask.verify(saved, source).complete


def test_the_header_follows_and_says_what_was_done(qem, tmp_path):
    flags = {"crop": "1:7:2, 100:, 2:10, :16", "bin": 2, "fill": "median"}
    saved = qem_dask.export(qem, tmp_path / "small.qem", verify=True, **flags).output
    scan, header = qem_dask.open(saved), header_of(saved)
    assert scan.calibration.scan_sampling_a == (12_000, 0.25)
    assert (scan.calibration.detector_sampling_mrad, scan.calibration.voltage_kv) == ((4, 4), 300)
    ranges = [[1, 6, 2], [100, 190, 1], [2, 10, 1], [0, 16, 1]]
    assert [
        each for each in header["scientific_metadata"]["processing"] if each.pop("changes_measurements")
    ] == [
        {"operation": "flagged_pixel_replacement", "method": "median", "pixel_count": 10},
        {"operation": "crop", "source_shape": list(DATA.shape), "ranges": ranges},
        {"operation": "detector_binning", "factor": 2, "method": "sum"},
    ]
    assert header["metadata"]["hot_pixel_correction"]["largest_window_px"] == 5
    assert (header["metadata"]["file_counts_exact"], header["dtype"]) == (False, "uint16")
    estimates = header["scientific_metadata"]["sample"]["components"]["film"]["thickness_estimates"]
    assert [each["region"] for each in estimates] == [{"point": [1, 1]}, {"rows": [0, 2], "cols": [0, 20]}]
    with pytest.raises(QemError, match=r"small\.qem"):
        qem_dask.restore(saved, tmp_path / "back")


def test_steps_chain_across_files_and_masks(qem, tmp_path):
    first = qem_dask.open(qem).derive(crop=np.s_[..., 8:, :8]).save(tmp_path / "first.qem")
    more = np.eye(4, 8, dtype=bool)
    scan = qem_dask.load(first, mask=more).derive(fill="median").derive(crop=np.s_[:2], bin=2)
    second = scan.save(tmp_path / "second.qem")
    third = qem_dask.open(second, mask=np.eye(2, 4)).save(tmp_path / "third.qem")
    assert np.array_equal(qem_dask.open(third)[...], binned(filled(DATA[:2, :, 8:, :8], more, "median"), 2))
    for source in (qem, first, second):
        assert not qem_dask.verify(third, source).complete
    other = DATA.copy()
    other[1, 5, 11, 0] += 1
    with pytest.raises(MismatchError, match=r"at \(1, 5, 1, 0\)"):
        qem_dask.verify(third, other)


def test_a_loaded_scan_is_derived_without_its_file(qem, tmp_path, backend_name):
    (copy := tmp_path / "scan.qem").write_bytes(qem.read_bytes())
    scan = qem_dask.load(copy, backend=backend_name).derive(bin=2)
    copy.unlink()
    assert np.array_equal(scan.to_dask(fill=None).compute(), binned(DATA, 2))
    assert np.array_equal(qem_dask.open(scan.save(tmp_path / "small.qem"))[...], binned(DATA, 2))
    assert "6x9" in scan._repr_html_()


@pytest.mark.parametrize("ending", [".npy", ".zarr", "_master.h5"])
def test_other_formats(qem, tmp_path, ending):
    if ending == ".zarr":
        pytest.importorskip("zarr", "3")
    report = qem_dask.export(qem, tmp_path / f"small{ending}", crop=":3", bin=2, fill="zero", verify=True)
    assert np.array_equal(qem_dask.open(report.output)[...], binned(FILLED["zero"][:3], 2))
    if ending != ".npy":
        notes = report.output / "zarr.json" if ending == ".zarr" else report.output
        assert b'"operation": "detector_binning"' in notes.read_bytes()


@pytest.mark.parametrize(
    ("dtype", "side", "wide"),
    [("u1", 16, "u2"), ("u1", 32, "u4"), ("i1", 16, "i2"), ("i2", 2, "i4"), ("u4", 2, "u8"), ("f2", 4, "f8")],
)
def test_the_type_holds_the_largest_sums(tmp_path, dtype, side, wide):
    limits = (np.finfo if dtype[0] == "f" else np.iinfo)(dtype)
    data = np.broadcast_to(np.array([limits.min, limits.max], dtype)[:, None, None, None], (2, 1, 32, 32))
    scan = qem_dask.open(qem_dask.convert(data.copy(), tmp_path / "scan.qem").output).derive(bin=side)
    saved = qem_dask.open(scan.save(tmp_path / "small.qem"))
    assert (saved.dtype, saved[:, 0, 0, 0].tolist()) == (
        wide,
        [int(limits.min) * side**2, int(limits.max) * side**2],
    )


@pytest.mark.parametrize("last", [65_535, 65_536, 2**32 + 1])
def test_binned_uint32_is_stored_in_the_codec_that_all_readers_know(tmp_path, backend_name, last):
    data = np.where(FLAGS, 2**32 - 1, DATA[:1, :9].astype(np.uint32))
    data[-1, -1, -2:, -2:] = [[0, 0], [last // 2, last - last // 2]]
    qem = qem_dask.convert(data, tmp_path / "scan.qem", mask=FLAGS).output
    small = qem_dask.export(
        qem, tmp_path / "small.qem", bin=2, fill="zero", verify=True, backend=backend_name
    )
    assert qem_dask.info(small.output)["codec"] == ("standard" if last < 2**16 else "typed-lanes")
    scan, expected = qem_dask.load(small.output, backend=backend_name), binned(np.where(FLAGS, 0, data), 2)
    assert scan.dtype == np.uint64
    assert np.array_equal(scan[...], expected)
    assert np.array_equal(scan.virtual_image(scan.valid), expected.sum(axis=(2, 3)))


def test_a_result_that_may_surprise_says_so(qem, tmp_path):
    with pytest.warns(QemWarning, match=r"small\.qem.*65,535.*fill"):
        qem_dask.open(qem).derive(bin=2).save(tmp_path / "small.qem")
    clean = qem_dask.open(qem).derive(fill="zero")
    assert "derived from" in repr(clean)
    with pytest.warns(QemWarning, match="mask="):
        clean.derive(fill="median")
    compact = qem_dask.export(qem, tmp_path / "compact.qem", codec="compact").output
    with pytest.warns(QemWarning) as warnings:
        qem_dask.export(compact, tmp_path / "larger.qem", fill="zero")
    assert ["is not complete" in message for message in messages_of(warnings, QemWarning)] == [True]


def test_sums_that_no_type_holds_are_refused(tmp_path):
    data = np.zeros((2, 1, 2, 2), np.uint64)
    data[0, 0, 0, 0] = data[1] = 2**63
    scan = qem_dask.open(qem_dask.convert(data, tmp_path / "scan.qem").output).derive(bin=2)
    assert scan[:1].item() == 2**63
    with pytest.raises(UsageError, match="uint64"):
        scan[...]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"crop": crop}, "is not a crop") for crop in ("3", "a:b", ":,:,:,:,:", "::0", (3, 4), "")),
        ({"crop": np.s_[:1.5]}, "is not a crop"),
        ({"crop": ":,300:"}, "none of the 190 scan columns"),
        *(({"bin": side}, "from 1 to 12") for side in (0, 13, 2.5, "2")),
        ({"bin": 5}, "Add the crop 0:7,0:190,0:10,0:15"),
        ({"fill": "mean"}, "Choose median or zero"),
    ],
)
def test_bad_requests_are_refused(qem, options, message):
    with pytest.raises(UsageError, match=message):
        qem_dask.open(qem).derive(**options)

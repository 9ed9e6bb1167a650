"""The default codec: standard, unless that would be larger than the source."""

import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from messages import assert_names, warns_naming
from qem_files import body_of

import qem_dask


def counts(mean, dtype=np.uint16, scan=(16, 40)):
    return np.random.default_rng(0).poisson(mean, (*scan, 16, 16)).astype(dtype)


def codec_of(path):
    return qem_dask.info(path)["codec"]


@pytest.fixture
def bright(tmp_path):
    return write_acquisition(tmp_path / "bright", counts(50), 300, stem="bright")


@pytest.fixture(scope="module", params=["standard", "bright", "sparse", "crystal", "phase"])
def preset(request, tmp_path_factory):
    """A ninth of each preset's pixels, and enough frames that no header decides."""
    master = qem_dask.simulate(tmp_path_factory.mktemp("preset"), preset=request.param, scan_shape=(16, 16))
    return qem_dask.open(master)[..., ::3, ::3]


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"])
def test_no_preset_in_any_type_is_larger_than_its_hdf5(tmp_path, preset, dtype):
    master = write_acquisition(tmp_path, preset.astype(dtype))
    report = qem_dask.convert(master, dry=True)
    assert report.output_bytes <= report.source_bytes
    assert (report.codec == "compact") == (report.standard_bytes is not None)


@pytest.mark.parametrize("kind", ["read noise", "analogue noise"])
def test_noisy_values_are_smaller_than_their_hdf5(tmp_path, preset, kind):
    noisy = preset + np.random.default_rng(0).normal(0, 2, preset.shape)
    values = np.rint(noisy).astype(np.int16) if kind == "read noise" else noisy.astype(np.float32)
    report = qem_dask.convert(write_acquisition(tmp_path, values), dry=True)
    assert report.output_bytes < report.source_bytes


def test_a_dim_scan_is_standard(tmp_path):
    master = write_acquisition(tmp_path, counts(2))
    default, standard = (qem_dask.convert(master, dry=True, **each) for each in ({}, {"codec": "standard"}))
    assert (default.codec, default.standard_bytes) == ("standard", None)
    assert default.body_sha256 == standard.body_sha256


def test_a_bright_scan_is_compact_on_every_backend_and_the_report_says_so(bright, backend_name):
    report = qem_dask.convert(bright, verify=True, skip_larger=True, backend=backend_name)
    assert (report.status, report.codec, report.warnings) == ("converted", "compact", ())
    assert report.body_sha256 == qem_dask.convert(bright, dry=True, codec="compact").body_sha256
    assert_names(report, "quantem.gpu", "--codec standard")
    with warns_naming(qem_dask.QemWarning, "--skip-larger"):
        standard = qem_dask.convert(bright, dry=True, codec="standard")
    assert report.standard_bytes == pytest.approx(standard.output_bytes, rel=0.05)


@pytest.mark.filterwarnings("ignore::qem_dask.QemWarning")
@pytest.mark.parametrize("mean", [18, 22, 25, 28, 32])
def test_the_choice_follows_the_real_size(tmp_path, mean):
    master = write_acquisition(tmp_path, counts(mean, scan=(40, 40)))
    standard = qem_dask.convert(master, dry=True, codec="standard")
    if abs(standard.ratio - 1) > 0.03:
        assert (qem_dask.convert(master, dry=True).codec == "standard") == (standard.ratio > 1)


def test_a_dark_start_does_not_decide(tmp_path):
    data = counts(50, scan=(64, 64))
    data[:40] = 0
    report = qem_dask.convert(write_acquisition(tmp_path, data), dry=True)
    assert (report.codec, report.ratio > 1) == ("compact", True)


def test_counts_that_outgrow_uint16_late_are_judged_again(tmp_path):
    data = counts(0.5, np.uint32)
    assert qem_dask.convert(write_acquisition(tmp_path / "a", data), dry=True).codec == "standard"
    data = counts(50, np.uint32, scan=(40, 40))
    data[-1, -1, 0, 0] = 2**20
    report = qem_dask.convert(write_acquisition(tmp_path / "b", data), verify=True)
    assert (report.codec, report.stored_dtype) == ("compact", "uint32")


def test_an_array_is_compared_with_its_own_bytes(tmp_path):
    noise = np.random.default_rng(0).normal(0, 1, (16, 16, 16, 16)).astype(np.float32)
    assert qem_dask.convert(noise, dry=True).codec == "compact"
    assert qem_dask.convert(counts(28), dry=True).codec == "standard"
    assert qem_dask.convert(poisson((2, 2, 3, 3)), dry=True).codec == "standard"


@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
def test_saving_an_original_chooses_as_converting_does(bright, tmp_path, opener, backend_name):
    scan = opener(bright, backend=backend_name)
    with warns_naming(qem_dask.QemWarning, "saved.qem", "--codec standard"):
        saved = scan.save(tmp_path / "saved.qem", verify=True)
    assert body_of(saved) == body_of(qem_dask.convert(bright).output)
    assert codec_of(scan.derive(crop=np.s_[:4]).save(tmp_path / "part.qem", codec="standard")) == "standard"


@pytest.mark.filterwarnings("ignore::qem_dask.QemWarning")
@pytest.mark.parametrize("codec", ["standard", "compact"])
def test_what_is_made_of_a_qem_keeps_its_codec(bright, tmp_path, codec):
    path = qem_dask.convert(bright, codec=codec).output
    qem_dask.amend(path, voltage_kv=80)
    copies = [
        path,
        qem_dask.export(path, tmp_path / "a.qem").output,
        qem_dask.export(path, tmp_path / "b.qem", codec="auto", crop=np.s_[:, :, ::-1]).output,
        qem_dask.load(path).save(tmp_path / "c.qem"),
    ]
    assert [codec_of(each) for each in copies] == [codec] * 4


def test_a_graph_chooses_alike(bright, tmp_path):
    report = qem_dask.conversion_graph(bright, tmp_path / "graph.qem").compute()
    assert (report.codec, report.body_sha256) == ("compact", qem_dask.convert(bright, dry=True).body_sha256)


def test_a_folder_keeps_an_existing_copy_in_either_codec(bright):
    (first,) = qem_dask.convert(bright.parent).reports
    (again,) = qem_dask.convert(bright.parent).reports
    assert (first.codec, again.status, again.warnings) == ("compact", "existing", ())
    with warns_naming(qem_dask.QemWarning, "--codec standard", "--overwrite"):
        qem_dask.convert(bright.parent, codec="standard")
    with warns_naming(qem_dask.QemWarning, "--skip-larger"):
        qem_dask.convert(bright.parent, codec="standard", overwrite=True)
    (kept,) = qem_dask.convert(bright.parent).reports
    assert (kept.status, kept.codec, kept.warnings) == ("existing", "standard", ())

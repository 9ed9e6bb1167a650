"""What other writers of .qem make, put together from the format's description."""

import base64
import hashlib
import json

import faults
import numpy as np
import pytest
from acquisitions import write_acquisition
from layouts import counts
from messages import assert_names, raises_naming, warns_naming
from qem_files import body_of, join, rehash, split

import qem_dask

MARKER = 0xFFFFFFFF
ELEMENT_BYTES = (1, 4, 1, 4, 8, 1)


def foreign(tmp_path, data, **options):
    """The header and body of a file without our extension."""
    header, body = split(qem_dask.convert(data, tmp_path / "made.qem", overwrite=True, **options).output)
    del header["scientific_metadata"]["extensions"]
    return header, body


def laid_out_again(header, body, change):
    """`change` is given the arrays of each chunk, as bytes."""
    result = bytearray()
    for chunk in header["chunks"]:
        places = zip(chunk["arrays"], ELEMENT_BYTES, strict=True)
        arrays, chunk["arrays"] = [body[at["offset"] :][: at["count"] * size] for at, size in places], []
        for array, size in zip(change(arrays), ELEMENT_BYTES, strict=False):
            result += bytes(-len(result) % 8)
            chunk["arrays"].append({"offset": len(result), "count": len(array) // size})
            result += array
    return header | {"bytes": len(result)}, result


def declare(header, operation, changes=True, **details):
    record = {"operation": operation, "changes_measurements": changes, **details}
    header["scientific_metadata"]["processing"].append(record)


@pytest.fixture
def scaled(tmp_path, short_chunks):
    """The file, and its values."""
    codes = counts(30, 40) * 1000
    header, body = laid_out_again(*foreign(tmp_path, codes), lambda arrays: arrays[:3])
    ranges = {"intensity_min": -1, "intensity_max": 1, "storage": "scaled_uint16"}
    regions = [
        {"first_frame": 0, "stop_frame": 512, "scale": 0.1, "offset": -3.3} | ranges,
        {"first_frame": 512, "stop_frame": 1200, "scale": 1e-7, "offset": 2} | ranges,
    ]
    for chunk in header["chunks"]:
        chunk["region"] = min(chunk["first"], 1)
    del header["valid"], header["metadata"]
    declare(header, "scaled_uint16_quantization")
    about = {"version": 2, "storage": "scaled_uint16", "complete": True, "source_shape": header["shape"]}
    header |= dict.fromkeys(("codec", "profile"), "scaled-uint16-column-rans-v1")
    header |= {"intensity_calibration": about | {"regions": regions}, "attributes": {"note": "kept"}}
    first, second = np.split(codes.reshape(1200, 6, 8).astype(np.float64), [512])
    values = np.concatenate([first * 0.1 - 3.3, second * 1e-7 + 2]).astype(np.float32).reshape(codes.shape)
    return rehash(tmp_path / "scaled.qem", header, body), values


@pytest.mark.parametrize("opened", [qem_dask.open, qem_dask.load])
def test_the_scaled_codec_reads_as_float32(scaled, opened, backend_name):
    path, values = scaled
    scan, mask = opened(path, backend=backend_name), np.tri(6, 8, dtype=bool)
    assert scan.dtype == np.float32
    assert np.array_equal(scan[...], values)
    assert np.array_equal(scan[[29, 0], 3, 2:4], values[[29, 0], 3, 2:4])
    assert np.allclose(scan.virtual_image(mask), values[..., mask].sum(axis=-1, dtype=float), rtol=1e-12)
    assert np.allclose(scan.mean_pattern(), values.mean(axis=(0, 1), dtype=float), rtol=1e-12)
    assert qem_dask.validate(path, backend=backend_name).counts_decoded == values.size


def test_a_scaled_file_is_copied_and_exported_but_never_given_out_as_codes(scaled, tmp_path):
    path, values = scaled
    copy = qem_dask.export(path, tmp_path / "copy.qem", verify=True).output
    assert (body_of(copy), split(copy)[0]["attributes"]) == (body_of(path), {"note": "kept"})
    assert np.array_equal(qem_dask.open(copy)[...], values)
    assert np.array_equal(np.load(qem_dask.export(path, tmp_path / "a.npy").output), values)
    with raises_naming(qem_dask.UsageError, "scaled.qem", "--codec"):
        qem_dask.export(path, tmp_path / "other.qem", codec="compact")


@pytest.mark.parametrize(
    "damage",
    [
        lambda header: header["chunks"][1].update(region=0),
        lambda header: header["intensity_calibration"]["regions"][1].update(stop_frame=1199),
        lambda header: header["intensity_calibration"]["regions"][0].update(scale=0),
        lambda header: header["intensity_calibration"].update(complete=False),
        lambda header: header["scientific_metadata"]["processing"].pop(),
    ],
)
def test_a_scaled_file_that_breaks_its_rules(scaled, damage):
    header, body = split(scaled[0])
    damage(header)
    with pytest.raises(qem_dask.DamagedFileError):
        qem_dask.open(join(scaled[0], header, body))


@pytest.mark.parametrize("opened", [qem_dask.open, qem_dask.load])
def test_a_dark_frame_is_subtracted_in_products_alone(tmp_path, opened, backend_name):
    data, dark = counts(3, 4, dtype=np.float32) + 9, counts(1, dtype=np.float32, seed=1)[0] / 8
    header, body = foreign(tmp_path, data)
    background = {"schema": "empad-mean-dark/v1", "values_float32_le": base64.b64encode(dark).decode()}
    header |= dict.fromkeys(("codec", "profile"), "float32-bit-lanes-rans-v1")
    header |= {"logical_sha256": hashlib.sha256(data).hexdigest(), "empad": {"background": background}}
    del header["valid"]
    scan, less, mask = (
        opened(join(tmp_path / "a.qem", header, body), backend=backend_name),
        data - dark,
        np.tri(6, 8) > 0,
    )
    assert np.array_equal(scan[...], data)
    assert np.allclose(scan.virtual_image(mask), less[..., mask].sum(axis=-1))
    assert np.allclose(scan.mean_pattern(), less.mean(axis=(0, 1)))
    moments = [(less * index).sum(axis=(2, 3)) / less.sum(axis=(2, 3)) for index in np.indices((6, 8))]
    assert np.allclose(scan.center_of_mass(), moments)
    assert np.allclose(qem_dask.open(scan.save(tmp_path / "b.qem")).mean_pattern(), less.mean(axis=(0, 1)))
    small = scan.derive(crop=np.s_[..., 2:, :4], bin=2)
    assert np.allclose(small.virtual_image(small.valid), less[..., 2:, :4].sum(axis=(2, 3)))
    with warns_naming(qem_dask.QemWarning, "dark"):
        small.save(tmp_path / "c.qem")
    with raises_naming(qem_dask.OutputError, header["codec"], "mask"):
        opened(scan.path, mask=mask).save(tmp_path / "d.qem")
    background["values_float32_le"] = "AAAA"
    with raises_naming(qem_dask.DamagedFileError, "a.qem", "base64"):
        qem_dask.open(join(tmp_path / "a.qem", header, body))


def test_empty_arrays_that_an_apple_writer_has_padded(tmp_path, backend_name):
    def pad(arrays):
        assert arrays[0] == arrays[3] == b""
        return b"\x07", *arrays[1:3], b"junk", *arrays[4:]

    zeros = np.zeros((2, 3, 6, 8), np.uint16)
    path = rehash(tmp_path / "a.qem", *laid_out_again(*foreign(tmp_path, zeros), pad))
    assert qem_dask.validate(path, backend=backend_name).counts_decoded == zeros.size
    assert qem_dask.verify(path, zeros, backend=backend_name).verified
    assert not qem_dask.load(path, backend=backend_name).virtual_image(np.ones((6, 8))).any()


@pytest.fixture
def marked(tmp_path):
    """A uint32 acquisition with markers on its flagged pixels."""
    data, mask = counts(2, 3, dtype=np.uint32), np.zeros((6, 8), np.uint32)
    mask[:2, :2] = mask[5, 7] = 1
    data[..., mask > 0] = MARKER
    return write_acquisition(tmp_path, data, mask=mask), data, mask > 0


def median_of(values, schema):
    """Of two middle values with an odd sum, the even neighbour; in the older schema, the lower one."""
    ordered = sorted(map(int, values))
    half, is_odd = divmod(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2], 2)
    return half + (is_odd and half % 2 and schema == 3)


@pytest.mark.parametrize(("method", "schema"), [("median", 3), ("median", 2), ("zero", 3)])
def test_replaced_hot_pixels_are_verified_and_the_source_must_be_kept(
    tmp_path, marked, method, schema, backend_name
):
    master, data, flagged = marked
    stored = np.where(flagged, 0, data)
    for row, column in np.argwhere(flagged) if method == "median" else ():
        reach = 2 if row == column == 0 else 1
        square = np.s_[max(row - reach, 0) : row + reach + 1, max(column - reach, 0) : column + reach + 1]
        for position in np.ndindex(2, 3):
            stored[position][row, column] = median_of(data[position][square][~flagged[square]], schema)

    def written(values):
        header, body = foreign(tmp_path, values)
        declare(header, "flagged_pixel_replacement", method=method, pixel_count=5)
        header["metadata"]["hot_pixel_correction"] = {"schema": f"quantem.hot-pixel-correction/{schema}"}
        return join(tmp_path / "a.qem", header, body)

    verdict = qem_dask.verify(written(stored), master, via_hdf5=True, backend=backend_name)
    assert_names(verdict.left_out[0], 5, "flagged")
    assert [path.name for path in verdict.must_keep] == ["scan_data_000001.h5", "scan_master.h5"]
    stored[1, 1, 5, 7] += 1
    with raises_naming(qem_dask.MismatchError, (1, 1, 5, 7)):
        qem_dask.verify(written(stored), master, backend=backend_name)


def test_words_that_are_not_known_refuse_nothing(tmp_path):
    data = counts(2, 3)
    header, body = foreign(tmp_path, data, voltage_kv=80, scan_sampling_a=0.5)
    scientific = header["scientific_metadata"]
    overrides = scientific["calibration_overrides"]
    for override, word in zip(overrides.values(), ["acquisition_system"] * 2 + ["next_year"], strict=True):
        override["provenance"] = word
    overrides["stage/height"] = {
        "value": 2,
        "unit": "um",
        "provenance": "acquisition_system",
        "evidence": "log",
    }
    estimates = [{"method": word, "value": 9, "unit": "angstrom"} for word in ("direct_depth", "weighing")]
    components = {"cap": {"role": "coating", "thickness_estimates": estimates}}
    scientific["sample"] = {"provenance": "notes", "geometry": "needle", "components": components}
    scientific["source_metadata_coverage"] = "partial"
    declare(header, "next_years_step", changes=False)
    path = join(tmp_path / "a.qem", header, body)
    for each in (path, qem_dask.export(path, tmp_path / "copy.qem").output):
        scan = qem_dask.open(each)
        assert np.array_equal(scan[...], data)
        assert scan.calibration.known() == {"voltage_kv": 80, "scan_sampling_a": (0.5, 0.5)}
        assert scan.metadata["sample"] == scientific["sample"]
    qem_dask.amend(path, voltage_kv=60)
    assert qem_dask.open(path).calibration.voltage_kv == 60


def test_the_former_name_of_a_method_is_read_and_never_written(tmp_path):
    def methods_in(path):
        film = split(path)[0]["scientific_metadata"]["sample"]["components"]["film"]
        return [estimate["method"] for estimate in film["thickness_estimates"]]

    estimates = "[{method: ssb_depth, value_nm: 3}, {method: direct_depth, value_nm: 4}]"
    entry = f"{{master: scan_master.h5, thickness: {{film: {estimates}}}}}"
    (tmp_path / "dataset.yaml").write_text(
        f"{{schema: quantem.dataset/2, specimen: {{components: {{film: null}}}}, files: {{a: {entry}}}}}"
    )
    path = qem_dask.convert(write_acquisition(tmp_path, counts(2, 3))).output
    assert methods_in(path) == ["direct_depth"] * 2
    header, body = split(path)
    join(path, json.dumps(header).replace("direct_depth", "ssb_depth").encode(), body)
    assert methods_in(qem_dask.export(path, tmp_path / "copy.qem").output) == ["direct_depth"] * 2


@pytest.mark.parametrize(("is_ours", "version"), [(True, 3), (False, 2)])
def test_only_our_own_older_record_of_replaced_pixels_is_renewed(tmp_path, marked, is_ours, version):
    header, body = split(qem_dask.open(marked[0]).derive(fill="median").save(tmp_path / "filled.qem"))
    header["metadata"]["hot_pixel_correction"]["schema"] = "quantem.hot-pixel-correction/2"
    if not is_ours:
        del header["scientific_metadata"]["extensions"]
    copy = qem_dask.export(join(tmp_path / "old.qem", header, body), tmp_path / "copy.qem").output
    assert split(copy)[0]["metadata"]["hot_pixel_correction"]["schema"].endswith(f"/{version}")


def test_replaced_pixels_are_recorded_in_todays_schema(tmp_path, marked):
    header, _ = split(qem_dask.open(marked[0]).derive(fill="median").save(tmp_path / "filled.qem"))
    assert header["metadata"]["hot_pixel_correction"]["schema"] == "quantem.hot-pixel-correction/3"


@pytest.mark.parametrize("detector", [(6, 8), (6, 6)])
def test_a_transposed_detector_is_verified_as_declared(tmp_path, detector):
    data, mask = counts(2, 3, detector=detector), np.eye(*detector, 2, np.uint32)
    master = write_acquisition(tmp_path, data, mask=mask)
    header, body = foreign(tmp_path, data.swapaxes(2, 3), mask=mask.T)
    with pytest.raises(qem_dask.MismatchError):
        qem_dask.verify(join(tmp_path / "a.qem", header, body), master)
    declare(header, "detector_transpose", changes=False)
    assert qem_dask.verify(join(tmp_path / "a.qem", header, body), master, via_hdf5=True).verified


def test_markers_that_another_writer_stored_as_zero(tmp_path, marked):
    verdict = qem_dask.verify(join(tmp_path / "a.qem", *foreign(tmp_path, marked[0])), marked[0])
    assert (verdict.verified, verdict.complete) == (True, False)


def test_our_file_after_swift_has_saved_it(tmp_path, marked):
    master, data, _ = marked
    header, body = split(qem_dask.convert(master).output)
    header["metadata"] = {"source_path": "/scan.qem", "file_counts_exact": True}
    path = join(tmp_path / "swift.qem", header, body)
    copy = qem_dask.export(path, tmp_path / "copy.qem").output
    for each in (path, copy):
        facts = qem_dask.info(each)
        assert np.array_equal(qem_dask.open(each)[...], data)
        assert (facts["complete"], facts["processing"].count("exact_integer_narrowing")) == (False, 1)
        assert_names(*facts["left_out"], "embedded")
        assert qem_dask.validate(each).dtype == "uint32"
    assert qem_dask.verify(path, master).must_keep == (master,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "side", "codec"),
    [("u2", 2162, "standard"), ("u2", 2162, "compact"), ("u1", 4500, "standard"), ("f8", 2100, "wide-lanes")],
)
def test_large_detectors(tmp_path, dtype, side, codec, backend_name, monkeypatch):
    if backend_name == "boxed":
        pytest.skip("the pretend GPU is too small")
    faults.swap(monkeypatch.setattr, "short block counts", 2 * side**2)
    data = np.random.default_rng(0).integers(3, size=(1, 3, side, side), dtype=np.uint8).astype(dtype)
    np.save(tmp_path / "scan.npy", data)
    choice = codec.replace("wide-lanes", "standard")
    report = qem_dask.convert(tmp_path / "scan.npy", codec=choice, verify=True, backend=backend_name)
    scan = qem_dask.load(report.output, backend=backend_name)
    assert (report.codec, report.complete) == (codec, True)
    assert np.array_equal(scan[0, 2], data[0, 2])
    assert np.array_equal(scan.virtual_image(scan.valid), data.sum(axis=(2, 3)))

"""Files from other writers, and headers that break the rules."""

import hashlib
import json
from functools import reduce
from operator import getitem

import faults
import numpy as np
import pytest
from acquisitions import poisson
from kernel_calls import oracle
from messages import raises_naming, unnamed
from qem_files import body_of, header_of, join, rehash, split

import qem_dask
from qem_dask import DamagedFileError
from qem_dask.codecs import standard

CONFORMANCE = ["u8-interval-boundary", "u16-multiple-chunks", "float32-special-bits"]


@pytest.fixture
def valid_file(tmp_path):
    return qem_dask.convert(poisson((3, 200, 9, 10)), tmp_path / "valid.qem", scan_sampling_a=0.5).output


def edited(header, path, value=None, delete=False):
    holder = reduce(getitem, path[:-1], header)
    if delete:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return header


@pytest.mark.parametrize("name", CONFORMANCE)
def test_conformance_files_decode_exactly(shared, backend_name, name):
    path = shared / "qem/conformance" / f"{name}.qem"
    expected = np.load(path.with_suffix(".npy"))
    assert qem_dask.validate(path, backend=backend_name).counts_decoded == expected.size
    assert qem_dask.verify(path, expected, backend=backend_name).counts_compared == expected.size
    for scan in (qem_dask.open(path, backend=backend_name), qem_dask.load(path, backend=backend_name)):
        assert (scan.dtype, scan[...].tobytes()) == (expected.dtype, expected.tobytes())
        assert scan.calibration.known() == {
            "voltage_kv": 300,
            "scan_sampling_a": (0.4, 0.6),
            "detector_sampling_inv_a": (0.02, 0.03),
        }


@pytest.mark.parametrize("name", CONFORMANCE[:2])
def test_our_writer_reproduces_the_conformance_bodies(shared, backend_name, name, tmp_path, monkeypatch):
    folder = shared / "qem/conformance"
    entries = json.loads((folder / "manifest.json").read_text())["entries"]
    (entry,) = (entry for entry in entries if entry["name"] == name)
    faults.swap(monkeypatch.setattr, "chunk frames", entry["chunk_scans"])
    report = qem_dask.convert(np.load(folder / f"{name}.npy"), tmp_path / "ours.qem", backend=backend_name)
    assert hashlib.sha256(body_of(report.output)).hexdigest() == entry["body_sha256"]


def test_the_frequency_table_is_the_formats(shared):
    table = json.loads((shared / "qem/rans-tables-v1.json").read_text())
    assert standard.frequencies().tolist() == table["frequencies"]


def test_all_nine_invalid_metadata_cases_are_refused(shared, tmp_path):
    cases = json.loads((shared / "qem/invalid-metadata.json").read_text())
    assert len(cases) == 9
    for case in cases:
        header, body = split(shared / "qem/conformance/u16-multiple-chunks.qem")
        assert qem_dask.open(join(tmp_path / "case.qem", header, body)).shape == (3, 179, 9, 9)
        edited(header["scientific_metadata"], case["path"], case.get("value"), case.get("delete"))
        with raises_naming(DamagedFileError, "case.qem"):
            qem_dask.open(join(tmp_path / "case.qem", header, body))


def test_a_wrong_logical_digest_is_refused(shared, tmp_path):
    header, body = split(shared / "qem/conformance/float32-special-bits.qem")
    with raises_naming(DamagedFileError, "bad.qem", "0" * 64):
        qem_dask.validate(join(tmp_path / "bad.qem", header | {"logical_sha256": "0" * 64}, body))


SCIENTIFIC = ("scientific_metadata",)
STEP = (*SCIENTIFIC, "calibration_overrides", "scan_controller/regular_scan/pixel_size_row")
XML = "<!DOCTYPE a><a/>"


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (("container",), "other", "container"),
        (("version",), True, "version"),
        (("codec",), "empad-xor-row-packed-v1", "empad-xor-row-packed-v1"),
        (("profile",), "other", "profile"),
        (("dtype",), "uint32", "dtype"),
        (("interval",), 256, "interval"),
        (("shape", 0), 3.0, "3.0"),
        (("shape", 2), 2**24 - 1, "16777215x10"),
        (("shape", 1), 2**24 - 1, "50,331,645"),
        (("bytes",), 2**62, "truncated"),
        (("sha256",), [], "sha256"),
        (("valid",), "ff", "24"),
        (("metadata",), [], "metadata"),
        (("metadata", "source_dtype"), "uint32", "exact_integer_narrowing"),
        (("metadata", "flagged_markers_stored_as_zero"), 4, "flagged_marker_zeroing"),
        (("metadata", "hot_pixel_correction"), {"applied": True}, "flagged_pixel_replacement"),
        (("chunks", 0, "first"), 1, "gap"),
        (("chunks", 0, "scans"), 2**40, f"{2**40:,}"),
        (("chunks", 0, "arrays", 1, "count"), 7, "size"),
        (("chunks", 0, "arrays", 1, "offset"), 8, "misplaced"),
        ((*SCIENTIFIC, "schema"), "quantem.scientific-metadata/1", "schema"),
        ((*SCIENTIFIC, "axes", 3, "size"), 9, "axes"),
        ((*STEP, "value"), 1e5, "range"),
        ((*STEP, "provenance"), "", "provenance"),
        ((*STEP, "evidence"), "", "evidence"),
        ((*SCIENTIFIC, "sample"), {"provenance": "x", "growth_direction": [0, 0, 0]}, "growth_direction"),
        ((*SCIENTIFIC, "sample"), {"provenance": "x", "components_in_view": ["a"]}, "components_in_view"),
        ((*SCIENTIFIC, "extensions", "qem_dask", "chunk_xxh3"), [], "chunk_xxh3"),
        ((*SCIENTIFIC, "extensions", "qem_dask", "marker_pixels"), [3], "marker"),
        (
            (*SCIENTIFIC, "source_documents"),
            [{"filename": "a.xml", "mediaType": "application/xml", "content": XML,
              "sha256": hashlib.sha256(XML.encode()).hexdigest()}],
            "a.xml",
        ),
    ],
)  # fmt: skip
def test_a_header_that_breaks_a_rule_is_refused(valid_file, path, value, cause):
    header, body = split(valid_file)
    with raises_naming(DamagedFileError, "valid.qem", cause):
        qem_dask.open(join(valid_file, edited(header, path, value), body))


@pytest.mark.parametrize("text", [b'{"a":1,"a":1}', b'{"a":NaN}', b"[]", b"{}\0", b"\xff", b"[" * 10**5])
def test_a_header_must_be_strict_json(valid_file, text):
    with raises_naming(DamagedFileError, "valid.qem", "header"):
        qem_dask.open(join(valid_file, text, body_of(valid_file)))


@pytest.mark.parametrize(
    "path", [("version",), ("container_version",), ("codec",), (*SCIENTIFIC, "schema"), ("chunks",)]
)
def test_a_file_of_a_later_version_is_not_called_damaged(valid_file, path):
    header, body = split(valid_file)
    with raises_naming(qem_dask.QemError, "valid.qem", path[-1]) as caught:
        qem_dask.open(join(valid_file, edited(header, path, "next"), body))
    assert unnamed(caught.value, "damaged", "repair") == ["damaged", "repair"]


@pytest.mark.parametrize(("name", "start"), [("a.npy", b"\x93NUMPY"), ("a.qem", b"QGPUPAIR")])
def test_a_file_of_another_kind_is_not_called_damaged(tmp_path, name, start):
    (tmp_path / name).write_bytes(start + bytes(99))
    with raises_naming(qem_dask.QemError, name) as caught:
        qem_dask.validate(tmp_path / name)
    assert unnamed(caught.value, "damaged", "repair") == ["damaged", "repair"]


def test_a_described_sample_is_accepted(valid_file):
    header, body = split(valid_file)
    estimate = {"method": "nominal", "value": 200, "unit": "angstrom", "region": {"point": [1, 2]}}
    film = {"role": "film", "zone_axis": [1, 1, 0], "thickness_estimates": [estimate]}
    sample = {"provenance": "notes", "components": {"film": film}, "components_in_view": ["film"]}
    scan = qem_dask.open(join(valid_file, edited(header, (*SCIENTIFIC, "sample"), sample), body))
    assert scan.metadata["sample"] == sample


@pytest.mark.parametrize(
    ("array", "position", "cause"),
    [
        (0, 900, "stream"),
        (1, 0, "boundaries"),
        (2, 89, "stream"),
        (3, 0, "sum"),
        (5, 0, "sum"),
    ],
)
def test_validate_finds_damage_that_has_right_checksums(valid_file, backend_name, array, position, cause):
    header, body = split(valid_file)
    body[header["chunks"][0]["arrays"][array]["offset"] + position] ^= 0x41
    with raises_naming(DamagedFileError, "valid.qem", cause):
        qem_dask.validate(rehash(valid_file, header, body), backend=backend_name)


def test_a_value_too_large_for_uint8_is_refused(tmp_path, backend_name):
    path = qem_dask.convert(np.full((2, 2, 3, 3), 256, np.uint16), tmp_path / "wide.qem").output
    header, body = split(path)
    join(path, header | {"dtype": "uint8", "metadata": {}}, body)
    with raises_naming(DamagedFileError, "wide.qem", "uint8"):
        qem_dask.open(path, backend=backend_name)[0, 0]


def test_sums_wider_than_they_need_be_are_valid(tmp_path):
    path = qem_dask.convert(poisson((2, 8, 3, 3)), tmp_path / "wide.qem").output
    header, body = split(path)
    *_, words, boundaries, widths = header["chunks"][0]["arrays"]
    width = body[widths["offset"]]
    sums = oracle.unpack_sums(width, bytes(body[words["offset"] :][: 2 * words["count"]]), 16)
    widened = oracle.pack_sums([*sums, 2**31])[1][:-4]
    body[words["offset"] :] = 2 * widened + np.array([0, 16, 32], "<u8").tobytes() + bytes([32, 32])
    words["count"], boundaries["offset"], widths["offset"] = 32, words["offset"] + 128, words["offset"] + 152
    rehash(path, header | {"bytes": len(body)}, body)
    assert qem_dask.validate(path).counts_decoded == 144


def test_a_stale_extension_is_ignored(tmp_path):
    first, second = (poisson((2, 3, 4, 5), seed=seed) for seed in (1, 2))
    old = header_of(qem_dask.convert(first, tmp_path / "first.qem").output)
    header, body = split(qem_dask.convert(second, tmp_path / "second.qem").output)
    header["scientific_metadata"]["extensions"] = old["scientific_metadata"]["extensions"]
    path = join(tmp_path / "rewritten.qem", header, body)
    assert np.array_equal(qem_dask.open(path)[...], second)
    assert qem_dask.info(path)["complete"] is None

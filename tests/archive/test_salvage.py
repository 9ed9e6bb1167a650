"""Salvage keeps every valid frame, and no other."""

import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from damage import fail_reads, overwrite
from messages import assert_names, raises_naming, unnamed, warns_naming
from numpy.testing import assert_equal
from qem_files import body_offset, flip_bit, header_of, join, split

import qem_dask
from qem_dask import DamagedFileError, QemWarning


def without(counts, lost):
    frames = counts.reshape(-1, *counts.shape[2:]).copy()
    for first, last in lost:
        frames[
            np.ravel_multi_index(first, counts.shape[:2]) : np.ravel_multi_index(last, counts.shape[:2]) + 1
        ] = 0
    return frames.reshape(counts.shape)


def salvaged(path, counts):
    report = qem_dask.export(path, path.with_suffix(".npy"), salvage=True, overwrite=True)
    assert_equal(np.load(report.output), without(counts, report.lost_positions))
    return report


@pytest.mark.parametrize("name", ["out.qem", "out.npy", "out.zarr", "out_master.h5"])
def test_a_bad_sector_costs_one_block(scan, counts, name):
    overwrite(scan, 8192, 4096, 0)
    damaged = scan.read_bytes()
    with raises_naming(DamagedFileError, "(0, 0)", "(15, 63)", "repair", "--salvage"):
        qem_dask.export(scan, scan.with_name(name))
    with warns_naming(QemWarning, scan, "salvaged"):
        report = qem_dask.export(scan, scan.with_name(name), salvage=True, verify=True)
    assert report.lost_positions == (((0, 0), (7, 63)),)
    assert_names(report, "salvaged", "NOT", "(0, 0)", "(7, 63)", 512, "3,072")
    assert unnamed(report, "source") == ["source"]  # zeros are not said to equal it
    assert_equal(qem_dask.open(report.output)[...], without(counts, report.lost_positions))
    assert scan.read_bytes() == damaged


@pytest.mark.parametrize("codec", [None, "compact"])
def test_a_salvaged_qem_says_what_it_lacks_and_so_do_its_copies(scan, codec, backend_name):
    overwrite(scan, 8192, 1)
    out = qem_dask.export(
        scan, scan.with_name("out.qem"), salvage=True, verify=True, codec=codec, backend=backend_name
    ).output
    for path in (out, qem_dask.export(out, scan.with_name("again.qem"), verify=True).output):
        facts = qem_dask.info(path)
        assert (facts["complete"], facts["verified_earlier"]) == (False, False)
        assert_names(facts["left_out"][0], "(0, 0)", "(7, 63)")


@pytest.mark.parametrize("fill", [None, 0])
@pytest.mark.parametrize("foreign", [False, True])
def test_no_damage_to_any_array_gives_a_wrong_count(scan, counts, fill, foreign):
    header, body = split(scan)
    if foreign:
        del header["scientific_metadata"]["extensions"]
    for array in header["chunks"][1]["arrays"]:
        for size in (1, 300, 60_000):
            overwrite(join(scan, header, body), body_offset(scan) + array["offset"] + 9, size, fill)
            for first, last in salvaged(scan, counts).lost_positions:
                assert first >= (16, 0)
                assert size > 1 or last <= (31, 63)


def test_a_flagged_pixel_that_no_sum_covers_is_not_trusted(tmp_path):
    counts, mask = poisson((32, 32, 4, 4)), np.zeros((4, 4))
    counts[..., 0, 0], mask[0, 0] = np.arange(1000, 2024).reshape(32, 32), 1
    path = qem_dask.convert(np.concatenate([counts] * 5), tmp_path / "scan.qem", mask=mask).output
    flip_bit(path, body_offset(path) + 10)
    assert salvaged(path, np.concatenate([counts] * 5)).lost_positions == (((0, 0), (127, 31)),)


@pytest.mark.parametrize(("cut", "first"), [(1, (40, 0)), (100_000, (32, 0))])
def test_truncation(scan, whole, counts, cut, first):
    scan.write_bytes(whole[:-cut])
    assert salvaged(scan, counts).lost_positions == ((first, (47, 63)),)


def test_a_read_error(scan, counts, monkeypatch):
    fail_reads(monkeypatch, scan, 8192, 1)
    assert salvaged(scan, counts).lost_positions == (((0, 0), (7, 63)),)


def test_what_can_be_repaired_is_not_lost(protected, counts):
    flip_bit(protected, 200)
    overwrite(protected, 409_600 + 8192, 100)
    assert salvaged(protected, counts).lacks == ()


def test_a_header_that_fails_its_checksum_is_used_and_reported(scan, whole, counts):
    scan.write_bytes(whole.replace(b"lossless_storage", b"LOSSLESS_storage"))
    report = salvaged(scan, counts)
    assert report.lost_positions == ()
    assert "header" in report.lacks[0]
    overwrite(scan, 0, 4096, 0)
    with raises_naming(DamagedFileError, scan, "header", "--from"):
        salvaged(scan, counts)


@pytest.mark.parametrize("codec", ["standard", "compact"])
def test_narrowed_counts_with_markers(tmp_path, short_chunks, codec):
    counts, mask = poisson((48, 32, 8, 8), np.uint32), np.zeros((8, 8), np.uint32)
    counts[..., 1, 1], mask[1, 1] = 0xFFFFFFFF, 1
    path = qem_dask.convert(write_acquisition(tmp_path, counts, mask=mask), codec=codec).output
    assert header_of(path)["dtype"] == "uint16"
    overwrite(path, body_offset(path) + 100, 3000)
    expected = without(counts, salvaged(path, counts).lost_positions)
    expected[..., 1, 1] = 0xFFFFFFFF
    out = qem_dask.export(path, tmp_path / "out.qem", salvage=True, verify=True).output
    assert_equal(qem_dask.open(out)[...], expected)

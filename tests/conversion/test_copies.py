"""What a .qem says about its source stays true when it is saved, copied or rewritten."""

import json
import os
import sys
import zipfile

import h5py
import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from layouts import REGULAR, write_file, write_nxem_companion, write_stem_companion
from qem_files import header_of, join, split
from systems import literal

import qem_dask
from qem_dask import OutputError, QemWarning, SourceError, UsageError

DATA = poisson((2, 8, 4, 4))


@pytest.fixture
def master(tmp_path):
    return write_acquisition(tmp_path / "source", DATA)


def test_a_loaded_source_is_saved_as_it_was_loaded(master, tmp_path):
    scan, original = qem_dask.load(master), master.read_bytes()
    master.unlink()
    copy = scan.save(tmp_path / "copy.qem")
    master.write_bytes(original)
    assert qem_dask.verify(copy, master).complete


@pytest.mark.parametrize("verb", [qem_dask.open, qem_dask.load])
def test_saving_names_what_is_left_out(tmp_path, verb):
    source = write_file(tmp_path / "two.h5", {"first": DATA, "second": DATA})
    with pytest.warns(QemWarning, match=f"/second.*{literal(source)}"):
        verb(source, dataset="first").save(tmp_path / "copy.qem")


@pytest.mark.parametrize("verb", [qem_dask.open, qem_dask.load])
def test_a_copy_of_an_incomplete_qem_says_so_too(tmp_path, verb):
    source = write_file(tmp_path / "two.h5", {"first": DATA, "second": DATA})
    incomplete = qem_dask.convert(source, dataset="first").output
    with pytest.warns(QemWarning, match=r"copy\.qem.*/second.*two\.h5.*two\.h5"):
        verb(incomplete).save(tmp_path / "copy.qem")


def test_the_master_and_the_companion_come_back_byte_for_byte(master, tmp_path):
    companion = write_stem_companion(master, 2, 8)
    report = qem_dask.export(qem_dask.convert(master).output, tmp_path / "scan_embedded.zip")
    with zipfile.ZipFile(report.output) as archive:
        found = {name: archive.read(name) for name in archive.namelist()}
    assert found == {file.name: file.read_bytes() for file in (master, companion)}


def test_what_lay_beside_the_frames_comes_back(tmp_path):
    source = write_file(tmp_path / "scan.h5", {"frames": DATA})
    with h5py.File(source, "a") as file:
        file["haadf"] = image = np.arange(256.0).reshape(16, 16)
    report = qem_dask.convert(source)
    assert report.complete
    with pytest.warns(QemWarning, match=r"scan\.h5.*restore"):
        qem_dask.export(report.output, tmp_path / "again_master.h5")
    qem_dask.export(report.output, tmp_path / "scan_embedded.zip")
    with zipfile.ZipFile(tmp_path / "scan_embedded.zip") as archive:
        without_frames = archive.extract("without_frames_scan.h5", tmp_path)
    with h5py.File(without_frames) as file:
        assert np.array_equal(file["haadf"], image)


@pytest.mark.parametrize(
    ("name", "safe"), [("../../a.h5", "a.h5"), ("C:\\b\\a.h5", "a.h5"), ("..", "master")]
)
def test_an_embedded_name_cannot_leave_the_archive(master, tmp_path, name, safe):
    copy = qem_dask.convert(master).output
    header, body = split(copy)
    header["metadata"]["source_master_file"]["name"] = name
    qem_dask.export(join(copy, header, body), tmp_path / "scan_embedded.zip")
    with zipfile.ZipFile(tmp_path / "scan_embedded.zip") as archive:
        assert archive.namelist() == [safe]


def test_an_array_embeds_nothing(tmp_path):
    copy = qem_dask.convert(DATA, tmp_path / "array.qem").output
    with pytest.raises(UsageError, match=r"array\.qem"):
        qem_dask.export(copy, tmp_path / "scan_embedded.zip")


def test_markers_that_cannot_be_given_back_are_announced(tmp_path):
    data, mask = DATA.astype(np.uint32), np.eye(4, dtype=np.uint32)
    data[..., 0, 0] = 2**32 - 1
    copy = qem_dask.convert(write_acquisition(tmp_path, data, mask=mask)).output
    header, body = split(copy)
    header["scientific_metadata"]["extensions"]["qem_dask"]["body"] = "stale"
    with pytest.warns(QemWarning, match=rf"{copy.name}.*\b0\b"):
        assert qem_dask.open(join(copy, header, body))[0, 0, 0, 0] == 0


def test_a_copy_of_another_programs_file_claims_no_more_than_it_did(master, tmp_path):
    copy = qem_dask.convert(master).output
    header, body = split(copy)
    del header["scientific_metadata"]["extensions"]
    qem_dask.export(join(copy, header | {"metadata": {}}, body), tmp_path / "again.qem")
    assert header_of(tmp_path / "again.qem")["metadata"] == {}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems insist on Unicode names")
def test_a_name_that_is_not_utf8_leaves_the_header_strict_json(tmp_path):
    master = write_acquisition(tmp_path, DATA).rename(tmp_path / os.fsdecode(b"5\xb5m_master.h5"))
    header = header_of(qem_dask.convert(master, tmp_path / "scan.qem", verify=True).output)
    assert rb"5\\xb5m_master" in json.dumps(header, ensure_ascii=False).encode()


def test_a_file_that_was_replaced_is_not_called_damaged(tmp_path):
    scan = qem_dask.open(qem_dask.convert(DATA, tmp_path / "scan.qem").output)
    qem_dask.convert(DATA[::-1] + 1, scan.path, overwrite=True)
    with pytest.raises(SourceError, match=r"scan\.qem"):
        scan[0, 0]


def test_a_scan_is_not_taken_for_a_bare_array(master, tmp_path):
    with pytest.raises(UsageError, match="save"):
        qem_dask.convert(qem_dask.open(master), tmp_path / "copy.qem")


def test_the_file_behind_a_mapped_array_is_never_replaced(tmp_path):
    path = tmp_path / "counts.bin"  # a name and a size that would not protect any other file
    DATA.tofile(path)
    with pytest.raises(OutputError, match=path.name):
        qem_dask.convert(np.memmap(path, DATA.dtype, "r", shape=DATA.shape), path, overwrite=True)
    assert path.read_bytes() == DATA.tobytes()


@pytest.mark.parametrize("pattern", ["raster", "serpentine"])
def test_an_export_with_two_companions_and_another_shape_reads_back_alike(tmp_path, pattern):
    master = write_acquisition(tmp_path / "source", DATA.reshape(16, 4, 4))
    write_stem_companion(master, 2, 8, **{"High Tension": 8e4})
    write_nxem_companion(master, 2, 8, {f"{REGULAR}/scan_pattern": pattern})
    copy = qem_dask.convert(master, scan_shape=(4, 4)).output
    again = qem_dask.open(qem_dask.export(copy, tmp_path / "again_master.h5").output)
    assert np.array_equal(again[...], qem_dask.open(copy)[...])
    assert again.calibration.voltage_kv == 80

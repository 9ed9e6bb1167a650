"""Amending changes what a file says, keeps what it said, and never a count."""

import os
import shutil
import subprocess
import sys
import warnings
from datetime import UTC, datetime
from pathlib import Path

import faults
import numpy as np
import pytest
from acquisitions import names_in, poisson, write_acquisition
from damage import parity_of
from messages import raises_naming
from numpy.testing import assert_equal
from qem_files import body_of, flip_bit, header_of

import qem_dask
from qem_dask import DamagedFileError, SourceError, UsageError

COUNTS = poisson((12, 12, 16, 16))
YAML = """schema: quantem.dataset/2
microscope: {semiangle_mrad: 21.4}
specimen: {name: %s, components: {oxide: {cif: %s.cif}}}
files: {1: {master: scan_master.h5, scan_sampling_A: [0.2, 0.3]}}
"""


def flags(*pixels):
    mask = np.zeros((16, 16), np.uint32)
    for pixel in pixels:
        mask[pixel] = 1
    return mask


@pytest.fixture
def master(tmp_path):
    return write_acquisition(tmp_path / "source", COUNTS.reshape(-1, 16, 16), 50, mask=flags((0, 0)))


@pytest.fixture
def path(master, tmp_path):
    (tmp_path / "archive").mkdir()
    path = qem_dask.convert(master, tmp_path / "archive/kept.qem", verify=True).output
    qem_dask.protect(path)
    return path


def test_shape_calibration_and_notes_with_the_originals_gone(path, master):
    body, metadata = body_of(path), header_of(path)["metadata"]
    shutil.rmtree(master.parent)
    report = qem_dask.amend(path, scan_shape="9x16", voltage_kv=80, scan_sampling_a=0.5, note="Å, \x1b[2J")
    assert report.changes["voltage_kv"] == {"earlier": 300, "now": 80}
    assert "\x1b" not in str(report)
    qem_dask.amend(path, voltage_kv=60)
    facts = qem_dask.info(path)
    assert (facts["complete"], facts["verified_earlier"], facts["scan_shape_from"]) == (True, True, "user")
    assert (facts["calibration"]["voltage_kv"], facts["calibration"]["scan_sampling_a"]) == (60, [0.5, 0.5])
    assert [note["text"] for note in facts["notes"]] == ["Å, \x1b[2J"]
    first, _, last = facts["amendments"]
    assert (first["earlier"]["scan_shape"], first["earlier"]["scan_shape_from"]) == ([12, 12], "guess")
    assert (first["earlier"]["voltage_kv"], last["earlier"]["voltage_kv"]) == (300, 80)
    assert datetime.fromisoformat(first["date"]) <= datetime.now(UTC)
    assert (body_of(path), header_of(path)["metadata"]) == (body, metadata)
    assert_equal(qem_dask.open(path)[...], COUNTS.reshape(9, 16, 16, 16))
    assert qem_dask.validate(path).protected
    assert names_in(path.parent) == ["kept.qem", "kept.qem.parity"]
    copy = qem_dask.export(path, path.with_name("copy.qem"), codec="compact").output
    assert qem_dask.info(copy)["amendments"] == facts["amendments"]


@pytest.mark.parametrize("kind", ["hdf5", "npy", "fortran"])
def test_it_still_matches_and_restores_its_source(master, tmp_path, kind):
    if kind != "hdf5":
        np.save(master := tmp_path / "scan.npy", COUNTS if kind == "npy" else np.asfortranarray(COUNTS))
    path = qem_dask.convert(
        master, tmp_path / "scan.qem", axes=None if kind == "hdf5" else "y,x,ky,kx"
    ).output
    qem_dask.amend(path, scan_shape=(16, 9), mask=flags((3, 4)))
    assert not qem_dask.info(path)["verified_earlier"]
    assert qem_dask.verify(path, master).complete
    restored = qem_dask.restore(path, tmp_path / "back").output
    assert restored.read_bytes() == master.read_bytes()


def test_a_mask_gives_the_body_of_converting_with_it_and_can_be_undone(path, master, tmp_path):
    body, more = body_of(path), flags((3, 4), (15, 15))
    qem_dask.amend(path, mask=more)
    assert (
        body_of(path) == body_of(qem_dask.convert(master, tmp_path / "direct.qem", mask=more).output) != body
    )
    assert qem_dask.validate(path).protected
    assert qem_dask.amend(path, unmask=more).changes == {"flagged_pixels": {"earlier": 3, "now": 1}}
    assert body_of(path) == body
    assert qem_dask.verify(path, master).complete


def test_narrowed_counts_keep_their_markers(tmp_path):
    counts = COUNTS.astype(np.uint32)
    counts[..., 0, 0] = 0xFFFFFFFF
    path = qem_dask.convert(write_acquisition(tmp_path, counts, mask=flags((0, 0)))).output
    qem_dask.amend(path, mask=flags((1, 1)))
    assert_equal(qem_dask.open(path)[...], counts)
    with raises_naming(UsageError, "--unmask", path.name):
        qem_dask.amend(path, unmask=flags((0, 0)))


def test_a_specimen_replaces_the_earlier_one(path, tmp_path):
    file = tmp_path / "corrected.yaml"
    for name in ("titanate", "zirconate"):
        file.write_text(YAML % (name, name))
        file.with_name(f"{name}.cif").write_text(f"data_{name}")
        qem_dask.amend(path, dataset_yaml=file)
    assert not qem_dask.amend(path, dataset_yaml=file).amended
    facts, documents = qem_dask.info(path), header_of(path)["scientific_metadata"]["source_documents"]
    assert (facts["sample"]["name"], facts["calibration"]["scan_sampling_a"]) == ("zirconate", [0.2, 0.3])
    assert [each["filename"] for each in documents] == ["dataset.json", "zirconate.cif.json"]
    assert facts["amendments"][1]["earlier"]["sample"]["name"] == "titanate"
    assert "data_titanate" in str(facts["amendments"][1]["earlier"]["source_documents"])


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        ({}, ["mask", "note", "dataset.yaml"]),
        ({"note": " "}, ["note", "empty"]),
        ({"scan_shape": "10x10"}, [144, "10x10", "12x12"]),
        ({"voltage_kv": -1}, ["--voltage-kv", -1]),
        ({"mask": np.zeros((3, 3))}, ["16x16"]),
        ({"dataset_yaml": "absent.yaml"}, ["absent.yaml"]),
        ({"note": "x" * 2**24}, ["16 MiB"]),
    ],
)
def test_what_cannot_be_changes_nothing(path, options, facts):
    before = path.read_bytes()
    with raises_naming(qem_dask.QemError, *facts):
        qem_dask.amend(path, **options)
    assert path.read_bytes() == before
    assert names_in(path.parent) == ["kept.qem", "kept.qem.parity"]


def test_a_damaged_file_keeps_the_parity_that_repairs_it(path):
    before = path.read_bytes()
    flip_bit(path, -100)
    with pytest.raises(DamagedFileError, match="repair"):
        qem_dask.amend(path, note="too late")
    qem_dask.repair(path)
    assert path.read_bytes() == before


def test_of_two_at_once_neither_is_lost_unnoticed(path, monkeypatch):
    def overtaken(_):
        monkeypatch.undo()
        qem_dask.amend(path, note="quicker")

    faults.at(monkeypatch.setattr, "amend", overtaken)
    with pytest.raises(SourceError):
        qem_dask.amend(path, note="slower")
    assert [note["text"] for note in qem_dask.info(path)["notes"]] == ["quicker"]


def test_files_of_other_writers(shared, tmp_path):
    amended = 0
    for original in sorted((shared / "qem").rglob("*.qem")):
        path = Path(shutil.copyfile(original, tmp_path / "foreign.qem"))
        if qem_dask.validate([path]).failures:
            continue
        before = qem_dask.open(path)[...]
        qem_dask.amend(path, scan_shape=(1, before.shape[0] * before.shape[1]), note="ours")
        assert qem_dask.open(path)[...].tobytes() == before.tobytes()
        assert qem_dask.info(path)["notes"][0]["text"] == "ours"
        amended += 1
    assert amended


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
@pytest.mark.parametrize("step", ["seal", "publish", "publish parity", "unlock"])
def test_a_kill_leaves_a_whole_and_protected_file(path, step):
    arguments = [step, "die", "amend", path, "--note", "once", "--voltage-kv", "80"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        subprocess.run([sys.executable, "-m", "faulty_driver", *arguments], env=environment).returncode == -9
    )
    assert qem_dask.validate(path).protected
    assert bool(qem_dask.info(path)["notes"]) == (step in ("publish parity", "unlock"))
    qem_dask.amend(path, note="once", voltage_kv=80)
    assert len(qem_dask.info(path)["amendments"]) == 2
    assert names_in(path.parent) == [path.name, parity_of(path).name]
    assert qem_dask.validate(path).protected


CORRECTIONS = {"scan_shape": "9x16", "voltage_kv": 80, "mask": flags((5, 5)), "unmask": flags((0, 0), (3, 4))}


@pytest.mark.filterwarnings("error::qem_dask.errors.QemWarning")
@pytest.mark.parametrize(
    "nightly",
    [{}, {"scan_shape": "12x12", "voltage_kv": 200}, {"scan_shape": "12x12", "mask": flags((3, 4))}],
)
def test_the_nightly_run_knows_an_amended_copy(master, tmp_path, nightly):
    def run(**more):
        batch = qem_dask.convert(master.parent, tmp_path / "out", **nightly, **more)
        assert not batch.failures
        return batch.reports[0]

    master.with_name("dataset.yaml").write_text("schema: quantem.dataset/2\nspecimen: {name: gold}")
    (corrected := tmp_path / "corrected.yaml").write_text(
        "schema: quantem.dataset/2\nspecimen: {name: silver}"
    )
    with warnings.catch_warnings(action="ignore"):  # of the guessed shape
        path = run(verify=True).output
    qem_dask.amend(path, dataset_yaml=corrected, **CORRECTIONS)
    amended, report = path.read_bytes(), run()
    assert (report.status, report.shape[:2], report.counts_compared) == ("existing", (9, 16), 0)
    assert qem_dask.verify(path, master).complete
    if sys.platform == "linux":
        assert master in run(delete_source=True, patience=0).deleted
    assert path.read_bytes() == amended

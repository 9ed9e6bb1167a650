"""The rotation and the mirroring between scan and detector are recorded, and stay with every copy."""

import numpy as np
import pytest
from command_line import run
from detectors import write_emd
from layouts import counts, edit
from messages import assert_names, raises_naming
from qem_files import header_of

import qem_dask
from qem_dask import UsageError

SCAN = counts(2, 3)


def orientation_of(path):
    with qem_dask.open(path) as scan:
        return scan.calibration.rotation_deg, scan.calibration.mirrored


@pytest.fixture
def source(tmp_path):
    np.save(tmp_path / "scan.npy", SCAN)
    return tmp_path / "scan.npy"


def test_flags_are_stored_where_other_readers_ignore_them(source):
    run("convert", source, "--rotation-deg", "-12.5", "--mirrored", "--verify")
    path = source.with_suffix(".qem")
    assert orientation_of(path) == (-12.5, True)
    scientific = header_of(path)["scientific_metadata"]
    assert (scientific["calibration_overrides"], scientific["electron_microscope"]) == ({}, {})
    assert list(scientific["extensions"]) == ["qem_dask"]
    assert_names(run("info", path).stdout, -12.5)


def test_amend_keeps_the_earlier_values_and_what_it_is_not_given(source):
    path = qem_dask.convert(source).output
    assert orientation_of(path) == (None, None)
    qem_dask.amend(path, rotation_deg=60, mirrored=True)
    assert qem_dask.amend(path, rotation_deg=0).changes == {"rotation_deg": {"earlier": 60, "now": 0}}
    assert orientation_of(path) == (0, True)
    run("amend", path, "--no-mirrored", "--voltage-kv", "80")
    assert orientation_of(path) == (0, False)
    assert not qem_dask.amend(path, rotation_deg=0, mirrored=False).amended


def test_copies_and_exports_carry_them_on(source, tmp_path):
    with qem_dask.open(qem_dask.convert(source, rotation_deg=170, mirrored=False).output) as scan:
        scan.save(tmp_path / "saved.qem")
        scan.derive(crop=np.s_[:1]).save(tmp_path / "cropped.qem")
        qem_dask.convert(scan.to_xarray(), tmp_path / "handed.qem")
    qem_dask.export(tmp_path / "saved.qem", tmp_path / "exported.zarr")
    for name in ("saved.qem", "cropped.qem", "handed.qem", "exported.zarr"):
        assert orientation_of(tmp_path / name) == (170, False), name


@pytest.mark.parametrize("given", [{"rotation_deg": np.nan}, {"rotation_deg": "left"}, {"mirrored": "no"}])
def test_what_is_no_orientation(source, given):
    with raises_naming(UsageError, *map(repr, given.values())):
        qem_dask.convert(source, **given)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [("{}", (-30, True)), ("{scan_detector_rotation_deg: 0, mirrored: no}", (0, False))],
)
def test_dataset_yaml_where_the_entry_wins(source, entry, expected):
    source.with_name("dataset.yaml").write_text(
        "schema: quantem.dataset/2\nmicroscope: {rotation_deg: -30, mirrored: true}\n"
        f"files: {{1: {{master: scan.npy, <<: {entry}}}}}\n"
    )
    report = qem_dask.convert(source)
    assert orientation_of(report.output) == expected
    assert qem_dask.info(source)["warnings"] == []


@pytest.mark.parametrize(
    ("known", "expected"),
    [
        ({"QR_rotation": np.pi / 2, "QR_rotation_degrees": 90.0, "QR_flip": True}, (0, True)),
        ({"QR_rotation": -np.pi / 2, "QR_flip": False}, (-90, False)),
        ({"QR_flip": False}, (None, None)),
    ],
)
def test_py4dstem(tmp_path, known, expected):
    axes = [(name, 1, "pixels") for name in ("Rx", "Ry", "Qx", "Qy")]
    path = write_emd(tmp_path / "scan.h5", SCAN, axes, first=0, group="root/datacube")
    edit(path, {f"root/metadatabundle/calibration/{key}": value for key, value in known.items()})
    assert orientation_of(qem_dask.convert(path).output) == expected

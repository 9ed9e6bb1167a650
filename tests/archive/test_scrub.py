"""Validating folders and parity, and the archive's commands."""

import json
import shutil

import pytest
from damage import overwrite, parity_of
from qem_files import flip_bit, rehash, split
from typer.testing import CliRunner

import qem_dask
from qem_dask import DamagedFileError
from qem_dask.archive import scrubbing
from qem_dask.cli import app
from qem_dask.storage import system


def run(*words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_all_damage_is_named_by_scan_position(scan):
    flip_bit(scan, 5000)
    flip_bit(scan, -1)
    lost = r"\(0, 0\) to \(15, 63\), \(32, 0\) to \(47, 63\) \(2,048 of 3,072\)"
    with pytest.raises(DamagedFileError, match=f"{lost}.*repair.*--salvage"):
        qem_dask.validate(scan)


@pytest.mark.parametrize("place", [0, 40, 119, 120, 9000, -200, -130, -1, "cut", "longer"])
def test_any_damage_to_parity_is_noticed(protected, place):
    parity = parity_of(protected)
    if isinstance(place, int):
        flip_bit(parity, place)
    else:
        parity.write_bytes(parity.read_bytes()[:-1] if place == "cut" else parity.read_bytes() * 2)
    with pytest.raises(DamagedFileError, match=r"parity is damaged.*itself is valid: run protect"):
        qem_dask.validate(protected)
    assert qem_dask.protect(protected).written
    assert qem_dask.validate(protected).protected


def test_one_line_scrubs_a_tree(scan, tmp_path):
    names = ["bare", "damaged", "gone", "intact", "stale"]
    (folder := tmp_path / "archive/2026/01").mkdir(parents=True)
    _, damaged, gone, _, stale = paths = [shutil.copy(scan, folder / f"{name}.qem") for name in names]
    assert json.loads(run("protect", tmp_path / "archive", "--json").stdout)["failures"] == []
    parity_of(paths[0]).unlink()
    overwrite(damaged, 5000, 100)
    gone.unlink()
    qem_dask.amend(scan, note="other")
    shutil.copy(scan, stale)
    (folder / "._intact.qem").write_text("macOS")
    (folder / "new.qem.partial-0123456789abcdef").write_text("under way")

    report = qem_dask.validate(tmp_path / "archive")
    assert [(each.path.stem, each.protected) for each in report.reports] == [
        ("bare", False),
        ("intact", True),
    ]
    assert [each.source for each in report.failures] == [damaged, gone, stale]
    for failure, cause in zip(report.failures, ("scan positions", "is missing", "is stale"), strict=True):
        assert cause in failure.error
    result = run("validate", *folder.glob("intact*"), tmp_path / "archive", status=1)
    assert result.stderr.count("Error: ") == 3
    assert result.stdout.splitlines()[-1].startswith("5 files, 3 failed, 1 without parity, ")

    assert json.loads(run("repair", damaged, "--json").stdout)["positions_repaired"] == [[[0, 0], [15, 63]]]
    run("protect", folder, status=1)
    parity_of(gone).unlink()
    assert run("validate", folder).stderr == ""


def test_only_what_was_verified_and_is_unchanged_goes_undecoded(scan, counts):
    verified = qem_dask.convert(counts, scan.with_name("verified.qem"), verify=True).output
    assert [each.counts_decoded for each in qem_dask.validate(scan.parent).reports] == [counts.size, 0]
    assert qem_dask.validate(verified).counts_decoded == counts.size
    header, body = split(verified)
    body[100] ^= 1
    rehash(scan, header, body)
    flip_bit(verified, -1)
    assert ["scan positions" in each.error for each in qem_dask.validate(scan.parent).failures] == [True] * 2


def test_a_folder_without_files_is_no_success(tmp_path):
    assert str(tmp_path) in run("validate", tmp_path, status=1).stderr
    assert [each.source for each in qem_dask.validate(tmp_path).failures] == [tmp_path]


def test_a_scrub_reads_the_disk(protected, monkeypatch):
    dropped = []
    monkeypatch.setattr(system, "drop_cached", lambda *arguments: dropped.append(arguments[1:]))
    qem_dask.validate(protected.parent)
    assert len(dropped) == 2


def test_the_commands_take_their_flags(scan, whole):
    other = shutil.copy(scan, scan.with_name("other.qem"))
    overwrite(scan, 5000, 100)
    assert "--from" in json.loads(run("repair", scan, "--json", status=1).stdout)["error"]
    saved = json.loads(run("export", scan, scan.with_suffix(".npy"), "--salvage", "--json").stdout)
    assert saved["lost_positions"] == [[[0, 0], [7, 63]]]
    assert "(0, 0) to (15, 63)" in run("repair", scan, "--from", other, "--from", other).stdout
    assert scan.read_bytes() == whole
    amended = json.loads(
        run("amend", scan, "--note", "a", "--note", "b", "--scan-shape", "64x48", "--json").stdout
    )
    assert (amended["notes"], amended["changes"]["scan_shape"]["now"]) == (["a", "b"], [64, 48])
    run("amend", scan, status=2)


@pytest.mark.parametrize("moment", ["_header_of", "find_damage", "parity_fault"])
def test_an_amendment_meanwhile_raises_no_alarm(protected, monkeypatch, moment):
    step, notes = getattr(scrubbing, moment), ["Meanwhile " * 1000]

    def with_an_amendment(*given):
        before = step(*given) if moment == "_header_of" else None
        if notes:
            qem_dask.amend(protected, note=notes.pop())
        return before or step(*given)

    qem_dask.verify(protected, qem_dask.open(protected)[...])
    monkeypatch.setattr(scrubbing, moment, with_an_amendment)
    report = qem_dask.validate(protected.parent)
    assert (notes, report.failures, report.reports[0].protected) == ([], (), True)

"""Listing and searching an archive."""

import json
import os
import re
import shutil
from datetime import date
from pathlib import Path

import faults
import numpy as np
import pytest
from acquisitions import SPECIFIC, poisson, write_acquisition
from command_line import run, run_json
from layouts import edit, write_stem_companion
from qem_files import flip_bit, header_of, join, split
from systems import CAN_LINK

import qem_dask
from qem_dask import UsageError

SCANS = {
    "2025/gold": ("2025-12-31T23:59:30.5+01:00", "Gold on Straße", True),
    "2026/march/oxide": ("2026-03-01T00:00:10", "SrTiO₃ \x1b[31mlamella", False),
    "2026/undated": (None, None, True),
}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("gold_and_oxide")
    for name, (moment, specimen, verify) in SCANS.items():
        master = write_acquisition(root / "raw" / name, poisson((2, 4, 6, 6)))
        if moment:
            edit(master, {f"{SPECIFIC}/data_collection_date": moment})
            master.with_name("dataset.yaml").write_text(
                json.dumps({"schema": "quantem.dataset/2", "specimen": {"name": specimen}})
            )
        (root / "archive" / name).parent.mkdir(parents=True, exist_ok=True)
        qem_dask.convert(master, root / "archive" / f"{name}.qem", verify=verify)
    return root / "archive"


def found(paths, **query):
    return [Path(facts["path"]).stem for facts in qem_dask.catalog(paths, **query).files]


def test_each_file_has_what_info_gives(tree):
    files = run_json("catalog", tree, tree / "2025")["files"]
    assert files == [qem_dask.info(tree / f"{name}.qem") for name in SCANS]
    assert [
        (each["verified_earlier"], each["complete"], each["protected"], each["notes"]) for each in files
    ] == [(verified, True, False, []) for verified in (True, False, True)]
    assert [each["acquired"] for each in files] == ["2025-12-31T23:59:30+01:00", "2026-03-01T00:00:10", None]


def test_the_table(tree):
    text = run("catalog", tree).stdout
    row = text.splitlines()[1].split()
    assert row[:7] == ["2025-12-31", "23:59", "2x4x6x6", "300", "Gold", "on", "Straße"]
    assert row[9:12] == ["yes", "yes", "no"]
    assert "\x1b" not in text
    assert "3 files" in text


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"match": "GOLD"}, ["gold"]),  # not by the folders above the archive
        ({"match": "on  STRASSE"}, ["gold"]),
        ({"match": "srtio3"}, ["oxide"]),
        ({"match": "March/"}, ["oxide"]),
        ({"match": "name"}, []),
        ({"since": "2026"}, ["oxide"]),
        ({"until": "2025-12-31"}, ["gold"]),
        ({"since": date(2025, 12, 31), "until": "2026-03"}, ["gold", "oxide"]),
        ({"since": "2026-03-01 00:01"}, []),
        ({"since": "2026-01-01", "match": "gold"}, []),
    ],
)
def test_finding(tree, query, expected):
    assert found(tree, **query) == expected


def test_a_search_by_date_says_what_it_could_not_judge(tree):
    report = qem_dask.catalog(tree, since="2020")
    assert (len(report.files), report.undated) == (2, 1)
    assert re.search(r"\b1 file\b.*date", str(report))


@pytest.mark.parametrize(
    "query", [{"since": "03/04/2026"}, {"until": "2026-13"}, {"since": "2026", "until": "2025"}]
)
def test_wrong_dates(tree, query):
    with pytest.raises(UsageError, match="202"):
        qem_dask.catalog(tree, **query)


def test_bad_files_are_named_and_the_rest_listed(tree, tmp_path):
    for name in ("good.qem", "bad.qem", "._good.qem", "good.qem.partial-0123abcd"):
        shutil.copy(tree / "2025/gold.qem", tmp_path / name)
    flip_bit(tmp_path / "bad.qem", 100)
    flip_bit(tmp_path / "good.qem", os.path.getsize(tmp_path / "good.qem") - 9)  # only headers are read
    if CAN_LINK:
        (tmp_path / "circle").symlink_to(tmp_path)
    report = qem_dask.catalog([tmp_path, tmp_path / "missing"])
    assert [facts["path"] for facts in report.files] == [str(tmp_path / "good.qem")]
    assert [failure.source.name for failure in report.failures] == ["bad.qem", "missing"]
    run("catalog", tmp_path, status=1)


def test_a_file_of_an_earlier_release_has_a_date_and_no_verdict(tree, tmp_path):
    header, body = header_of(tree / "2025/gold.qem"), split(tree / "2025/gold.qem")[1]
    del (
        header["metadata"]["acquisition_date"],
        header["scientific_metadata"]["extensions"]["qem_dask"]["verified"],
    )
    join(tmp_path / "old.qem", header, body)
    (facts,) = qem_dask.catalog(tmp_path, until="2025").files
    assert facts["verified_earlier"] is None


def test_processes_share_a_large_archive(tree, monkeypatch):
    expected = qem_dask.catalog(tree).files
    faults.swap(monkeypatch.setattr, "catalog files per process", 1)
    faults.swap(monkeypatch.setattr, "catalog cores", lambda: 2)
    assert qem_dask.catalog(tree).files == expected


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("2025/gold", {}, True),
        ("2025/gold", {"codec": "compact"}, False),
        ("2025/gold", {"codec": "compact", "verify": True}, True),
        ("2026/march/oxide", {"codec": "compact", "verify": True}, False),
        ("2026/march/oxide", {"verify": True}, False),
    ],
)
def test_a_copy_is_no_surer_than_its_source(tree, tmp_path, name, options, expected):
    qem_dask.export(tree / f"{name}.qem", tmp_path / "copy.qem", **options)
    assert qem_dask.info(tmp_path / "copy.qem")["verified_earlier"] is expected


@pytest.mark.parametrize("verify", [False, True])
def test_a_rerun_does_not_call_verified_what_it_has_not_read(tree, tmp_path, verify):
    (first,) = qem_dask.convert(tree.with_name("raw") / "2025", tmp_path, verify=True).reports
    flip_bit(first.output, -40)
    batch = qem_dask.convert(tree.with_name("raw") / "2025", tmp_path, verify=verify)
    (report,) = batch.as_dict()["reports"]
    facts = [report[key] for key in ("status", "verified", "verified_earlier", "counts_compared")]
    assert facts == ["existing", False, True, 0]
    flags = ["--verify"] if verify else []
    printed = run("convert", tree.with_name("raw") / "2025", "--out", tmp_path, *flags).stdout
    assert "verified" not in f"{batch}{printed}".replace(str(tmp_path), "")


@pytest.mark.parametrize("later", ["verify", "graph", "folder run", "deletion"])
def test_a_later_verification_is_remembered(tmp_path, later):
    def remembered():
        return [each["verified_earlier"] for each in qem_dask.catalog(tmp_path / "out").files]

    master = write_acquisition(tmp_path / "raw", poisson((2, 4, 6, 6)))
    copy = qem_dask.convert(master, f"{tmp_path}/out/").output
    written = copy.read_bytes()
    qem_dask.verify(copy, master, from_cache=True)
    qem_dask.verify(copy, qem_dask.export(copy, tmp_path / "twin.qem").output)
    assert remembered() == [False]
    if later == "verify":
        qem_dask.verify(copy, master)
    elif later == "graph":
        qem_dask.verification_graph(copy, master).compute(scheduler="threads")
    else:
        qem_dask.convert(
            master.parent, copy.parent, verify=True, delete_source=later == "deletion", patience=0
        )
    assert (remembered(), copy.read_bytes()) == ([True], written)
    assert qem_dask.validate(copy.parent).reports[0].counts_decoded == 0
    qem_dask.amend(copy, mask=np.eye(6))
    assert remembered() == [True]


def test_what_is_remembered_is_not_inherited_by_the_next_file_of_that_name(tmp_path):
    data = poisson((2, 4, 6, 6))
    qem_dask.verify(copy := qem_dask.convert(data, tmp_path / "scan.qem").output, data)
    assert qem_dask.info(copy)["verified_earlier"]
    copy.unlink()
    assert qem_dask.info(qem_dask.convert(data, copy).output)["verified_earlier"] is False


def test_what_a_later_verification_finds_missing_is_remembered_too(tmp_path):
    master = write_acquisition(tmp_path, poisson((2, 4, 6, 6)))
    copy = qem_dask.convert(master, verify=True).output
    write_stem_companion(master, 2, 4)
    assert qem_dask.info(copy)["complete"]
    verdict = qem_dask.verify(copy, master)
    (facts,) = qem_dask.catalog(tmp_path).files
    assert (facts["complete"], facts["left_out"]) == (False, list(verdict.left_out))

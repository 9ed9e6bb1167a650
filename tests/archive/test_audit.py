"""`validate --catalog` names what has vanished or changed since a catalog was saved."""

import json
import os
import shutil
from pathlib import Path, PureWindowsPath

import h5py
import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from command_line import run, run_json
from damage import parity_of
from messages import assert_names, raises_naming, unnamed, warns_naming
from qem_files import flip_bit
from systems import needs_symlinks

import qem_dask
from qem_dask import QemWarning, SourceError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::qem_dask.QemWarning")]
SHAPE = (4, 8, 12, 12)
GOLD, OXIDE, NAMESAKE = NAMES = ["monday/gold.qem", "monday/öxide 5%.qem", "tuesday/gold.qem"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("audited")
    for seed, name in enumerate([*NAMES, "../other.qem"]):
        master = write_acquisition(root / f"raw{seed}", poisson(SHAPE, seed=seed))
        (path := root / "archive" / name).parent.mkdir(parents=True, exist_ok=True)
        qem_dask.convert(master, path, codec="standard", verify=True, parity=True, backend="cpu")
    return root


@pytest.fixture
def archive(originals, tmp_path):
    return shutil.copytree(originals / "archive", tmp_path / "archive")


@pytest.fixture
def saved(archive):
    return save(archive)


@pytest.fixture(params=["with checksums", "as 0.2.0 saved it"])
def either(request, saved):
    if request.param != "with checksums":
        document = json.loads(saved.read_text())
        del document["checksums"], document["copied_files"]
        for facts in document["files"]:
            facts["verified"] = facts.pop("verified_earlier")
            del facts["series"]
            ledger = facts["byte_ledger"]
            facts["byte_ledger"] = {
                name if name == "header" else f"old {name}": ledger[name] for name in ledger
            }
        saved.write_text(json.dumps(document))
    return saved


def save(*folders):
    (path := folders[0].with_name("catalog.json")).write_text(json.dumps(qem_dask.catalog(folders).as_dict()))
    return path


def audit(folder, catalog, paths=None):
    """Return the kind of each change, and the files that failed, by their paths below `folder`."""

    def name(path):
        return Path(path).relative_to(folder).as_posix()

    report = qem_dask.validate(paths or folder, catalog=catalog, backend="cpu")
    kinds = {name(change.path): change.kind for change in report.changes}
    return kinds, sorted(name(failure.source) for failure in report.failures)


def remove(path):
    path.unlink()
    parity_of(path).unlink()


def move(path, to):
    parity_of(path).replace(parity_of(to))
    path.replace(to)


def put(copy, path):
    shutil.copy(copy, path)
    qem_dask.protect(path)


def test_an_archive_that_is_as_it_was_says_nothing_to_cron(archive, either):
    assert run("validate", archive, "--catalog", either).stderr == ""
    report = run_json("validate", archive, "--catalog", either)
    assert (report["changes"], report["failures"], len(report["reports"])) == ([], [], 3)


def test_a_scan_that_vanished_with_its_parity_or_its_folder(archive, either):
    remove(archive / GOLD)
    shutil.rmtree(archive / "tuesday")
    assert audit(archive, either) == ({GOLD: "vanished", NAMESAKE: "vanished"}, [GOLD, NAMESAKE])
    result = run("validate", archive, "--catalog", either, status=1)
    assert unnamed(result.stderr, *(archive / name for name in NAMES), either) == [archive / OXIDE]


def test_a_scan_whose_parity_is_left_fails_once(archive, saved):
    (archive / GOLD).unlink()
    assert audit(archive, saved) == ({GOLD: "vanished"}, [GOLD])


@pytest.mark.parametrize("is_left_empty", [False, True])
def test_a_whole_archive_that_vanished(archive, saved, is_left_empty):
    shutil.rmtree(archive)
    if is_left_empty:
        archive.mkdir()
    assert audit(archive, saved) == (dict.fromkeys(NAMES, "vanished"), [".", *NAMES])


def test_a_valid_file_of_other_counts_is_a_failure(archive, either, originals):
    put(originals / "other.qem", archive / GOLD)
    assert qem_dask.validate(archive).failures == ()
    assert audit(archive, either) == ({GOLD: "replaced"}, [GOLD])


def test_a_file_that_made_way_for_another_is_found(archive, saved, originals):
    move(archive / GOLD, archive / "aside.qem")
    put(originals / "other.qem", archive / GOLD)
    (failure,) = qem_dask.validate(archive, catalog=saved).failures
    assert_names(failure.error, archive / GOLD, archive / "aside.qem")


def test_two_files_that_swapped_names(archive, either):
    move(archive / GOLD, archive / "spare.qem")
    move(archive / OXIDE, archive / GOLD)
    move(archive / "spare.qem", archive / OXIDE)
    assert audit(archive, either) == ({GOLD: "replaced", OXIDE: "replaced"}, [GOLD, OXIDE])


def test_one_changed_count_under_the_same_names_and_dates(archive, saved, originals, tmp_path):
    counts = poisson(SHAPE)
    counts[0, 0, -1, -1] += 1
    master = write_acquisition(tmp_path / "raw", counts)
    for path in master.parent.iterdir():
        shutil.copystat(originals / "raw0" / path.name, path)
    put(qem_dask.convert(master, codec="standard").output, archive / GOLD)
    assert audit(archive, saved) == ({GOLD: "replaced"}, [GOLD])


def test_what_loses_no_count_is_named_and_no_failure(archive, either, originals):
    move(archive / GOLD, archive / "renamed.qem")
    qem_dask.amend(archive / OXIDE, voltage_kv=80)
    parity_of(archive / NAMESAKE).unlink()
    shutil.copy(originals / "other.qem", archive)
    kinds = {"renamed.qem": "moved", OXIDE: "amended", NAMESAKE: "unprotected", "other.qem": "new"}
    assert audit(archive, either) == (kinds, [])
    result = run("validate", archive, "--catalog", either)
    assert_names(result.stdout, archive / GOLD, *kinds.values())
    assert unnamed(result.stderr, "renamed.qem", archive / OXIDE, "other.qem") == ["other.qem"]


def test_another_codec_mask_or_shape_keeps_the_counts(archive, saved, tmp_path):
    put(qem_dask.export(archive / GOLD, tmp_path / "small.qem", codec="compact").output, archive / GOLD)
    qem_dask.amend(archive / OXIDE, mask=np.eye(12))
    qem_dask.amend(archive / NAMESAKE, scan_shape=(8, 4))
    move(archive / OXIDE, archive / "masked.qem")
    assert audit(archive, saved) == ({GOLD: "re-encoded", "masked.qem": "moved", NAMESAKE: "amended"}, [])


@pytest.mark.parametrize("how", ["another scan", "derived", "an array"])
def test_another_codec_does_not_hide_other_counts(archive, originals, tmp_path, how):
    path, other = archive / GOLD, tmp_path / "other.qem"
    if how == "an array":
        put(qem_dask.convert(poisson(SHAPE), tmp_path / "first.qem", codec="standard").output, path)
        qem_dask.convert(poisson(SHAPE, seed=9), other, codec="compact")
    elif how == "derived":
        qem_dask.export(path, other, codec="compact", crop=np.s_[::-1])
    else:
        qem_dask.export(originals / "other.qem", other, codec="compact")
    saved = save(archive)
    put(other, path)
    assert audit(archive, saved) == ({GOLD: "replaced"}, [GOLD])


def test_a_backup_that_undoes_an_amendment_is_a_failure(archive, originals):
    qem_dask.amend(archive / GOLD, voltage_kv=80)
    saved = save(archive)
    put(originals / "archive" / GOLD, archive / GOLD)
    assert audit(archive, saved) == ({GOLD: "replaced"}, [GOLD])


def test_the_other_files_that_were_copied_are_audited_too(tmp_path):
    raw, archive = tmp_path / "raw", tmp_path / "archive"
    write_acquisition(raw, poisson(SHAPE))
    for name in ("kept", "gone", "rotten", "edited", "grown"):
        (raw / f"{name}.txt").write_text(name)
    qem_dask.convert(raw, archive, copy_other_files=True, backend="cpu")
    saved = save(archive)
    (raw / "grown.txt").write_text("grown longer")
    qem_dask.convert(raw, archive, copy_other_files=True, backend="cpu")
    (archive / "gone.txt").unlink()
    (archive / "edited.txt").write_text("another text")
    flip_bit(archive / "rotten.txt", 0)
    shutil.copystat(raw / "rotten.txt", archive / "rotten.txt")
    kinds = {
        "gone.txt": "vanished",
        "edited.txt": "replaced",
        "rotten.txt": "replaced",
        "grown.txt": "updated",
    }
    assert audit(archive, saved) == (kinds, ["edited.txt", "gone.txt", "rotten.txt"])
    # A new catalog accepts what was done on purpose, but not damage.
    assert audit(archive, save(archive)) == ({"rotten.txt": "replaced"}, ["rotten.txt"])
    (archive / "qem_dask-copied.log").unlink()
    assert audit(archive, saved)[0]["kept.txt"] == "replaced"


@needs_symlinks
def test_private_hidden_linked_and_newer_copies_are_judged_rightly(tmp_path):
    raw, archive = tmp_path / "raw", tmp_path / "archive"
    write_acquisition(raw, poisson(SHAPE))
    (raw / ".sync").mkdir()
    for name in ("private", "rotten", ".sync/id"):
        (raw / name).write_text(name)
        (raw / name).chmod(0o600)
    (raw / "latest").symlink_to("private")
    qem_dask.convert(raw, archive, copy_other_files=True, backend="cpu")
    saved = save(archive)
    assert audit(archive, saved) == ({}, [])
    (raw / "private").write_text("another text")
    (raw / "newer").write_text("newer")
    qem_dask.convert(raw, archive, copy_other_files=True, backend="cpu")
    flip_bit(archive / "rotten", 0), flip_bit(archive / "newer", 0)
    (archive / ".sync/id").unlink(), (archive / "latest").unlink()
    kinds, failed = audit(archive, saved)
    assert (kinds["private"], failed) == ("updated", [".sync/id", "latest", "newer", "rotten"])


def test_a_companion_that_came_a_night_later_is_no_loss_but_its_absence_is(tmp_path):
    raw, archive = tmp_path / "raw", tmp_path / "archive"
    write_acquisition(raw, poisson(SHAPE))
    earlier = qem_dask.convert(raw, archive, verify=True).reports[0].output.read_bytes()
    saved = save(archive)
    with h5py.File(raw / "scan_em_metadata.h5", "w") as file:
        file["operator"] = 1
    qem_dask.convert(raw, archive, verify=True)
    assert audit(archive, saved) == ({"scan.qem": "updated"}, [])
    saved = save(archive)
    (archive / "scan.qem").write_bytes(earlier)
    assert audit(archive, saved) == ({"scan.qem": "replaced"}, ["scan.qem"])


def test_the_file_of_an_array_is_known_again_after_it_is_rewritten_in_place(tmp_path):
    (archive := tmp_path / "archive").mkdir()
    qem_dask.convert(poisson(SHAPE), archive / "array.qem", codec="standard")
    saved = save(archive)
    qem_dask.export(archive, archive, codec="compact")
    assert audit(archive, saved) == ({"array.qem": "re-encoded"}, [])
    qem_dask.amend(archive, mask=np.eye(12))
    qem_dask.export(archive, archive, codec="standard")
    assert audit(archive, saved) == ({"array.qem": "amended"}, [])


def test_remounted_folders_of_equal_files_are_told_apart_by_their_names(archive, tmp_path):
    put(archive / GOLD, archive / NAMESAKE), remove(archive / OXIDE)
    saved = save(archive)
    mounted = archive.rename(tmp_path / "mounted")
    remove(mounted / GOLD)
    assert audit(mounted, saved, [mounted / "tuesday"]) == ({GOLD: "vanished"}, [GOLD])


def test_one_of_two_equal_copies_is_missed(archive):
    put(archive / GOLD, archive / "copy.qem")
    saved = save(archive)
    remove(archive / GOLD)
    assert audit(archive, saved) == ({GOLD: "vanished"}, [GOLD])


@pytest.mark.parametrize("place", [100, -100])
def test_damage_is_not_called_a_change(archive, saved, place):
    flip_bit(archive / GOLD, place)
    assert audit(archive, saved) == ({}, [GOLD])


def test_a_file_that_was_damaged_already_is_still_missed(archive):
    flip_bit(archive / GOLD, 100)
    saved = save(archive)
    remove(archive / GOLD)
    assert audit(archive, saved) == ({GOLD: "vanished"}, [GOLD])


@pytest.mark.parametrize("bring", [shutil.move, shutil.copytree])
def test_an_archive_that_is_elsewhere_now(archive, either, originals, tmp_path, monkeypatch, bring):
    bring(archive, elsewhere := tmp_path / "mounted" / "disk 2")
    monkeypatch.chdir(elsewhere)
    assert audit(elsewhere, os.path.relpath(either), ".") == ({}, [])
    shutil.rmtree(elsewhere / "tuesday")
    put(originals / "other.qem", elsewhere / OXIDE)
    assert audit(elsewhere, either) == ({OXIDE: "replaced", NAMESAKE: "vanished"}, [OXIDE, NAMESAKE])


def test_a_catalog_that_was_saved_on_windows(archive, saved):
    def on_windows(path):
        return str(PureWindowsPath(r"\\server\share", Path(path).relative_to(archive)))

    document = json.loads(saved.read_text())
    document["files"] = [facts | {"path": on_windows(facts["path"])} for facts in document["files"]]
    document["checksums"] = {on_windows(path): each for path, each in document["checksums"].items()}
    saved.write_text(json.dumps(document))
    remove(archive / OXIDE)
    assert audit(archive, saved) == ({OXIDE: "vanished"}, [OXIDE])


@pytest.mark.parametrize("is_elsewhere", [False, True])
@pytest.mark.parametrize(("part", "unchecked"), [("monday", 1), (GOLD, 2)])
def test_a_part_of_the_archive_still_misses_a_folder_beside_it(archive, saved, is_elsewhere, part, unchecked):
    if is_elsewhere:
        (mounted := archive.with_name("mounted")).mkdir()
        archive = archive.rename(mounted / "disk")
    with warns_naming(QemWarning, saved, unchecked):
        report = qem_dask.validate(archive / part, catalog=saved)
    assert (report.changes, report.failures, report.unchecked) == ((), (), unchecked)
    shutil.rmtree(archive / "tuesday")
    assert audit(archive, saved, [archive / part]) == ({NAMESAKE: "vanished"}, [NAMESAKE])


def test_the_catalog_of_another_archive_is_refused(archive):
    saved = save(archive / "monday")
    with raises_naming(SourceError, saved, archive / "tuesday"):
        qem_dask.validate(archive / "tuesday", catalog=saved)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_catalog_as_powershell_saves_it(archive, saved, encoding):
    text = json.dumps(json.loads(saved.read_text()), indent=4, sort_keys=True, ensure_ascii=False)
    saved.write_text(text + "\n", encoding, newline="\r\n")
    remove(archive / OXIDE)
    assert audit(archive, saved) == ({OXIDE: "vanished"}, [OXIDE])


@pytest.mark.parametrize(
    "kind", ["absent", "empty", "cut", "table", "qem", "info", "validate", "list", "odd"]
)
def test_a_file_that_is_no_catalog_is_refused(archive, saved, kind):
    contents = {
        "empty": lambda: b"",
        "cut": lambda: saved.read_bytes()[:-100],
        "table": lambda: run("catalog", archive).stdout_bytes,
        "qem": (archive / GOLD).read_bytes,
        "info": lambda: run("info", archive / GOLD, "--json").stdout_bytes,
        "validate": lambda: run("validate", archive, "--json").stdout_bytes,
        "list": lambda: b"[1]",
        "odd": lambda: b'{"files": [], "failures": [{"source": 3}]}',
    }
    wrong = saved.with_name("wrong.json")
    if kind != "absent":
        wrong.write_bytes(contents[kind]())
    with raises_naming(SourceError, wrong):
        qem_dask.validate(archive, catalog=wrong)

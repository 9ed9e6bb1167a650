"""A header names no folder of the source, however its files were reached, and whoever wrote the first one."""

import base64
import hashlib
import json
import os
import shutil
import zlib

import h5py
import numpy as np
import pytest
from acquisitions import shard_of, write_acquisition
from layouts import DATA, assert_converts, counts, edit, write_stem_companion
from qem_files import flip_bit, header_of, join, split
from systems import needs_symlinks

import qem_dask

SCAN, SECRET = counts(4, 4), "patient_0042"


@pytest.fixture
def master(tmp_path):
    master = write_acquisition(tmp_path / SECRET, SCAN, 8)
    write_stem_companion(master, 4, 4)
    return master


def assert_no_folder(copy):
    """Only the source's own files, which are embedded as they are, may name one."""
    header = header_of(copy)
    files = header["scientific_metadata"]["extensions"]["qem_dask"].get("embedded", [])
    text = json.dumps(header) + str([zlib.decompress(base64.b64decode(file["data"])) for file in files])
    assert (SECRET in text, copy.parent.name in text) == (False, False)


def location_in(copy):
    return header_of(copy)["scientific_metadata"]["extensions"]["qem_dask"]["location"]


def digest_of(path):
    """Compute `location` as docs/reference/format.md specifies it."""
    return hashlib.sha256(json.dumps(os.path.realpath(path), ensure_ascii=False).encode()).hexdigest()


def move_shard(master, number, folder, link):
    folder.mkdir(parents=True, exist_ok=True)
    moved = edit(shutil.move(shard_of(master, number), folder / "frames.h5"), {"@temperature": 4})
    edit(master, {f"{DATA}_{number:06}": h5py.ExternalLink(link(moved), DATA)})
    return moved


def as_of_version_0_2(copy, source):
    header, body = split(copy)
    del header["scientific_metadata"]["extensions"]["qem_dask"]["location"]
    header["metadata"] |= {"source_path": str(source.parent / "latest" / source.name)}
    header["metadata"] |= {"source_real_path": os.path.realpath(source)}
    return join(copy, header, body)


def test_a_copy_and_what_is_made_from_it(master, tmp_path):
    copy = qem_dask.convert(master, tmp_path / "scan.qem").output
    assert header_of(copy)["metadata"]["source_path"] == master.name
    assert_no_folder(copy)
    assert_no_folder(qem_dask.export(copy, tmp_path / "binned.qem", bin=2).output)
    assert_no_folder(qem_dask.open(master).derive(bin=2).save(tmp_path / "saved.qem"))


def test_the_digest_tells_one_place_from_another(master, tmp_path):
    elsewhere = shutil.copytree(master.parent, tmp_path / "elsewhere") / master.name
    here, there = (location_in(qem_dask.convert(each).output) for each in (master, elsewhere))
    assert (here, there) == (digest_of(master), digest_of(elsewhere))
    assert here != there


@pytest.mark.parametrize(
    "link", [str, lambda path: "/".join(["..", *path.parts[-3:]])], ids=["full", "relative"]
)
def test_shards_in_other_folders(tmp_path, link):
    master = write_acquisition(tmp_path / "masters", SCAN, 8)
    for number in (1, 2):
        move_shard(master, number, tmp_path / SECRET / f"module{number}", link)
    assert_no_folder(
        assert_converts(master, SCAN, out=tmp_path / "scan.qem", restores=link is not str).output
    )


@needs_symlinks
def test_a_link_to_the_master(master, tmp_path):
    (tmp_path / "links").mkdir()
    (link := tmp_path / "links" / master.name).symlink_to(master)
    assert_no_folder(assert_converts(link, SCAN, out=tmp_path / "scan.qem").output)


def test_an_aborted_run(tmp_path):
    master = write_acquisition(tmp_path / "masters", SCAN, 8)
    move_shard(master, 2, tmp_path / SECRET, lambda path: f"../{SECRET}/{path.name}").write_bytes(b"")
    assert_no_folder(qem_dask.convert(master, tmp_path / "scan.qem", allow_incomplete=True).output)


def test_a_salvaged_copy(tmp_path, short_chunks):
    (tmp_path / SECRET).mkdir()
    np.save(source := tmp_path / SECRET / "scan.npy", counts(32, 32))
    flip_bit(copy := as_of_version_0_2(qem_dask.convert(source).output, source), -100)
    assert_no_folder(qem_dask.export(copy, tmp_path / "salvaged.qem", salvage=True).output)


def test_an_older_file_loses_its_folders_when_it_is_written_anew(master, tmp_path):
    old = as_of_version_0_2(qem_dask.convert(master, tmp_path / "old.qem").output, master)
    new = qem_dask.export(old, tmp_path / "new.qem").output
    assert qem_dask.verify(new, old).complete
    qem_dask.amend(old, note="kept")
    for copy in (old, new):
        assert_no_folder(copy)
        assert location_in(copy) == digest_of(master)

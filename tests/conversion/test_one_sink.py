"""Whatever writes a .qem gets the lock, verification and safe publishing. A .qem is a source too."""

import copy
import errno
import json
import pickle

import faults
import file_systems
import numpy as np
import pytest
from acquisitions import cli, names_in, poisson, shard_of, write_acquisition
from dask.utils import key_split
from layouts import write_file
from qem_files import body_of, flip_bit, join, split
from systems import literal, needs_symlinks

import qem_dask
from qem_dask import DamagedFileError, MismatchError, OutputError, SourceError, UsageError

DATA = poisson((5, 500, 6, 7))
pytestmark = pytest.mark.usefixtures("short_chunks", "small_segments")


@pytest.fixture
def master(tmp_path):
    return write_acquisition(tmp_path / "source", DATA, 700)


@pytest.fixture
def first(master, tmp_path):
    return qem_dask.convert(master, tmp_path / "first.qem").output


WRITERS = {
    "convert": lambda master, first, out: qem_dask.convert(master, out),
    "export": lambda master, first, out: qem_dask.export(first, out),
    "re-encode": lambda master, first, out: qem_dask.export(first, out, codec="compact"),
    "save": lambda master, first, out: qem_dask.open(first).save(out),
    "save loaded": lambda master, first, out: qem_dask.load(master).save(out),
    "graph": lambda master, first, out: qem_dask.conversion_graph(master, out).compute(),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_no_writer_publishes_while_another_run_has_the_lock(master, first, output, writer):
    def try_to_write(_):
        before = names_in(output.parent)
        with pytest.raises(OutputError, match=literal(output)):
            WRITERS[writer](master, first, output)
        assert names_in(output.parent) == before
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        faults.at(patch.setattr, "begin", try_to_write)
        with pytest.raises(KeyboardInterrupt):
            qem_dask.convert(DATA, output)
    WRITERS[writer](master, first, output)
    assert names_in(output.parent) == [output.name]
    assert qem_dask.verify(output, master).complete


@pytest.mark.parametrize("kind", ["uint8", "uint16", "narrowed", "wide"])
def test_a_re_encoded_copy_is_verified_with_the_hdf5_gone(tmp_path, backend_name, kind):
    data, mask = DATA.astype(kind if kind.startswith("uint") else "uint32"), np.zeros((6, 7), np.uint32)
    if data.itemsize == 4:
        mask[0, 1], data[..., 0, 1], data[-1, -1, 3, 3] = 1, 2**32 - 1, 70_000 if kind == "wide" else 7
    master = write_acquisition(tmp_path / "source", data, mask=mask)
    a = qem_dask.convert(master, tmp_path / "a.qem").output
    direct = qem_dask.convert(master, dry=True, codec="compact").body_sha256
    shard_of(master, 1).unlink()
    options = {"backend": backend_name, "verify": True}
    report = qem_dask.export(a, b := tmp_path / "b.qem", codec="compact", **options)
    assert (report.verified, report.counts_compared) == (True, data.size)
    assert tuple(split(b)[0]["sha256"]) == direct
    for pair in ((b, a), (a, b)):
        verdict = qem_dask.verify(*pair, backend=backend_name)
        assert (verdict.counts_compared, verdict.complete, verdict.frames_via_hdf5) == (data.size, True, 0)
    assert body_of(qem_dask.export(b, tmp_path / "c.qem", codec="standard", **options).output) == body_of(a)


def test_one_count_between_two_files_is_found(first, tmp_path, backend_name):
    other = DATA.copy()
    other[4, 499, 5, 6] += 1
    second = qem_dask.convert(other, tmp_path / "second.qem", codec="compact").output
    values = rf"{DATA[4, 499, 5, 6]}\D+source\D+{other[4, 499, 5, 6]}\b"
    with pytest.raises(MismatchError, match=rf"(?s)\b1\D+105,000.*\(4, 499, 5, 6\)\D+{values}"):
        qem_dask.verify(second, first, backend=backend_name)


def test_damage_is_blamed_on_the_file_that_has_it(first, tmp_path, backend_name):
    second = qem_dask.export(first, tmp_path / "second.qem", codec="compact").output
    flip_bit(first, -3000)
    for pair in ((first, second), (second, first)):
        with pytest.raises(DamagedFileError, match=r"first\.qem") as damage:
            qem_dask.verify(*pair, backend=backend_name)
        assert second.name not in str(damage.value)
    with pytest.raises(DamagedFileError, match=r"first\.qem") as damage:
        qem_dask.export(first, tmp_path / "third.qem")
    assert "third.qem" not in str(damage.value)
    assert names_in(tmp_path) == ["first.qem", "second.qem", "source"]


@needs_symlinks
def test_a_file_cannot_vouch_for_itself(first, tmp_path):
    (tmp_path / "link.qem").symlink_to(first)
    with pytest.raises(UsageError, match=r"first\.qem"):
        qem_dask.verify(first, tmp_path / "link.qem")


def test_equal_counts_without_the_header_are_not_complete(first, tmp_path):
    verdict = qem_dask.verify(qem_dask.convert(DATA, tmp_path / "bare.qem").output, first)
    assert (verdict.verified, verdict.complete, verdict.must_keep) == (True, False, (first,))
    for lacking in ("master", "electron_microscope"):
        assert any(lacking in each and first.name in each for each in verdict.left_out)


def test_a_copy_lacks_what_its_source_lacked(tmp_path):
    a = qem_dask.convert(write_file(tmp_path / "two.h5", {"one": DATA, "two": DATA}), dataset="one").output
    verdict = qem_dask.verify(qem_dask.export(a, tmp_path / "b.qem").output, a)
    (lacking,) = verdict.left_out
    assert (verdict.complete, "/two" in lacking, "two.h5" in lacking) == (False, True, True)


def test_another_programs_file_is_re_encoded_and_verified(first, tmp_path):
    header, body = split(first)
    del header["scientific_metadata"]["extensions"]
    join(first, header, body)
    assert (
        qem_dask.export(first, tmp_path / "b.qem", codec="compact", verify=True).counts_compared == DATA.size
    )


def miscount_in_encoding(patch):
    """Make the backend encode pixel 3 of the first frame one too high."""
    wrong = DATA.reshape(2500, 42).copy()
    wrong[0, 3] += 1
    faults.encode_instead(patch, wrong)


def miscount_in_decoding(patch):
    """Make the backend decode pixel 3 of the first frame one too high, the first time only."""
    decode = faults.current("decode")

    def decode_wrongly(backend, frames, pixels, into, rows):
        decode(backend, frames, pixels, into, rows)
        if frames.positions[0] == 0:
            into[rows[0], 3] += 1
            faults.swap(patch, "decode", decode)

    faults.swap(patch, "decode", decode_wrongly)


@pytest.mark.parametrize("name", ["out.npy", "out.zarr", "out_master.h5", "out.qem"])
def test_an_export_that_does_not_read_back_is_not_published(first, output, monkeypatch, name):
    if name.endswith(".zarr"):
        pytest.importorskip("zarr")
    report = qem_dask.export(first, output.parent.parent / name, verify=True)
    assert (report.verified, report.counts_compared) == (True, DATA.size)
    assert "105,000" in str(report)
    miscount = miscount_in_encoding if name.endswith(".qem") else miscount_in_decoding
    miscount(monkeypatch.setattr)
    with pytest.raises(MismatchError, match=r"(?s)\b1\D+105,000.*\(0, 0, 0, 3\)"):
        qem_dask.export(
            first, output.with_name(name), verify=True, codec="compact" if "qem" in name else None
        )
    assert names_in(output.parent) == []


@pytest.mark.slow
def test_the_commands(master, tmp_path):
    cli("convert", master, "--out", first := tmp_path / "first.qem")
    exported = cli("export", first, tmp_path / "b.qem", "--codec", "compact", "--verify", "--json")
    assert json.loads(exported.stdout)["counts_compared"] == DATA.size
    verdict = json.loads(cli("verify", tmp_path / "b.qem", first, "--json").stdout)
    assert (verdict["verified"], verdict["counts_compared"]) == (True, DATA.size)
    assert "  verified" in cli("export", first, tmp_path / "a_embedded.zip", "--verify").stdout


def test_a_conversion_is_one_graph_whose_edges_bound_the_memory(master, output, monkeypatch):
    faults.narrow_window(monkeypatch.setattr)
    graph = qem_dask.conversion_graph(master, output).dask
    needs = {
        (key_split(key), key[1]): {(key_split(each), each[1]) for each in needed}
        for key, needed in graph.get_all_dependencies().items()
    }
    assert {name for name, _ in needs} == {"encode", "sink", "seal", "publish"}
    # The first task of the sink only opens it.
    assert [needs["encode", index] for index in range(4)] == [set(), set(), {("sink", 1)}, {("sink", 2)}]
    assert needs["sink", 3] == {("sink", 0), ("sink", 2), ("encode", 2)}


def test_a_graph_holds_the_lock_and_resumes(master, first, output, monkeypatch):
    def fill_the_disk(_):
        with pytest.raises(OutputError, match=literal(output)):
            qem_dask.convert(master, output)
        file_systems.fail(patch.setattr, "write all", errno.ENOSPC, lambda *_: True)

    graph = qem_dask.conversion_graph(master, output)
    with monkeypatch.context() as patch:
        faults.at(patch.setattr, "record", fill_the_disk, skipped=2)
        with pytest.raises(OutputError, match=literal(f"{output}.qem_dask.journal")):
            graph.compute(scheduler="sync")
    assert graph.compute().resumed_frames == 1024
    assert (body_of(output), names_in(output.parent)) == (body_of(first), [output.name])


def test_a_graph_starts_again_if_a_count_does_not_fit(tmp_path, output):
    data = DATA.astype(np.uint32)
    data[-1, -1, 0, 0] = 70_000
    report = qem_dask.conversion_graph(write_acquisition(tmp_path / "wide", data), output).compute()
    assert (report.stored_dtype, names_in(output.parent)) == ("uint32", [output.name])
    assert np.array_equal(qem_dask.open(output)[...], data)


@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_graph_is_computed_again_after_a_failure(master, first, output, fault):
    graph, shard = qem_dask.conversion_graph(master, output), shard_of(master, 3)
    content = shard.read_bytes()
    if fault == "missing":
        shard.unlink()
    else:
        shard.write_bytes(content.replace(bytes.fromhex("0000000000000054"), b"\xff" * 8))
    with pytest.raises(SourceError, match=shard.name):
        graph.compute()
    assert not output.exists()
    shard.write_bytes(content)
    assert body_of(graph.compute().output) == body_of(first)
    assert names_in(output.parent) == [output.name]


def test_a_conversion_graph_chains_into_its_verification(master, output):
    chained = qem_dask.verification_graph(qem_dask.conversion_graph(master, output), master)
    assert not output.exists()
    verdict = chained.compute()
    assert (verdict.output, verdict.counts_compared, verdict.complete) == (output, DATA.size, True)


@pytest.mark.parametrize(
    "change",
    [
        lambda metadata: metadata.update(note="x"),
        lambda metadata: metadata["source_metadata"].__setitem__("note", "x"),
        lambda metadata: metadata["processing"].append({}),
        lambda metadata: metadata["axes"][0].pop("size"),
    ],
)
def test_metadata_refuses_a_change_that_saving_would_drop(first, change):
    metadata = qem_dask.open(first).metadata
    with pytest.raises(TypeError, match="read-only"):
        change(metadata)
    for own in (
        copy.deepcopy(metadata),
        pickle.loads(pickle.dumps(metadata)),
        json.loads(json.dumps(metadata)),
    ):
        change(own)
        assert own != metadata == qem_dask.open(first).metadata

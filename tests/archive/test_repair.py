"""Repair gives back the exact bytes, or changes nothing."""

import shutil
import struct

import faults
import pytest
from acquisitions import names_in, poisson
from clusters import finish, start_driver
from damage import fail_reads, overwrite, parity_of
from messages import raises_naming, warns_naming
from qem_files import body_offset, flip_bit, join, split
from systems import KILLED, needs_symlinks

import qem_dask
from qem_dask import DamagedFileError, QemWarning, SourceError


def assert_foretold(path, is_repairable):
    """What `validate` says of the damage must be what `repair` then finds."""
    with pytest.raises(DamagedFileError) as raised:
        qem_dask.validate(path, backend="cpu")
    assert raised.value.repairable is is_repairable


def assert_repaired(path, whole, *copies, foretold=True):
    if foretold and not copies:
        assert_foretold(path, True)
    report = qem_dask.repair(path, copies=copies)
    assert report.repaired
    assert path.read_bytes() == whole
    assert not [name for name in names_in(path.parent) if "partial" in name or "journal" in name]
    return report


def assert_left_alone(path, facts, *copies, kind=DamagedFileError, foretold=True):
    before = {each: each.read_bytes() for each in path.parent.iterdir()}
    if foretold and not copies:
        assert_foretold(path, False)
    with raises_naming(kind, *facts):
        qem_dask.repair(path, copies=copies)
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before


def copy_of(path, name):
    return shutil.copy(path, path.with_name(name))


@pytest.mark.parametrize("start", [0, 8, 20, 24, 56, 57, 1000, 4095, 170_000, 333_333, -1])
@pytest.mark.parametrize("fill", [None, 0])
def test_a_run_of_one_percent(protected, whole, start, fill):
    run, written = len(whole) // 100, parity_of(protected).read_bytes()
    overwrite(protected, start % (len(whole) - run + 1), run, fill)
    assert assert_repaired(protected, whole).header_repaired == (0 <= start < 4096)
    assert parity_of(protected).read_bytes() == written


@pytest.mark.parametrize("change", [-5000, -1, 1, 5000])
def test_a_wrong_length(protected, whole, change):
    protected.write_bytes(whole[:change] if change < 0 else whole + b"x" * change)
    assert_repaired(protected, whole)


def test_scattered_sectors_unless_two_are_whole_rows_apart(protected, whole):
    length, columns = struct.unpack_from("<QQ", parity_of(protected).read_bytes(), 16)
    row = length * columns
    for sector in range(row // 4096):
        overwrite(protected, 7 * sector * row + 4096 * sector, 4096)
    assert assert_repaired(protected, whole).header_repaired
    overwrite(protected, row, 4096)
    overwrite(protected, 2 * row, 4096)
    assert_left_alone(protected, ["(0, 0)", "(15, 63)", "1,024", "3,072", "--from", "--salvage"])


@pytest.mark.parametrize("start", [0, 245_760])
def test_a_read_error_is_damage(protected, whole, monkeypatch, start):
    fail_reads(monkeypatch, protected, start, 4096)
    if start:
        with raises_naming(DamagedFileError, "(16, 0)", "(31, 63)"):
            qem_dask.validate(protected)
    assert_repaired(protected, whole, foretold=start > 0)  # validate reads a header by other calls


def test_a_valid_file_is_not_rewritten(protected):
    inode = protected.stat().st_ino
    assert not qem_dask.repair(protected).repaired
    assert protected.stat().st_ino == inode


@pytest.mark.parametrize("place", [3, 3000, -200, -130, -1], ids=["label", "piece", "table", "digest", "end"])
def test_damaged_parity_gives_what_it_can_and_is_renewed(protected, whole, place):
    flip_bit(parity_of(protected), place)
    overwrite(protected, 8192, 4096)
    with warns_naming(QemWarning, parity_of(protected), "damaged"):
        assert assert_repaired(protected, whole).parity_renewed
    assert qem_dask.validate(protected).protected


def test_useless_parity_changes_nothing(protected):
    overwrite(parity_of(protected), 120, 16_000)
    flip_bit(protected, 8192)
    assert_left_alone(protected, ["(0, 0)", "(15, 63)", "--from"])
    parity_of(protected).write_bytes(b"")
    assert_left_alone(protected, [parity_of(protected), "--from"])


@pytest.mark.parametrize("damage", [None, (0, 100), (60, 20), (200_000, 10)])
def test_stale_parity_never_undoes_an_amendment(protected, damage):
    stale = parity_of(protected).read_bytes()
    qem_dask.amend(protected, voltage_kv=80)
    amended = protected.read_bytes()
    parity_of(protected).write_bytes(stale)
    if damage:
        overwrite(protected, *damage)
        assert_left_alone(protected, [parity_of(protected), "stale"])
    else:
        with warns_naming(QemWarning, parity_of(protected), "stale"):
            assert not qem_dask.repair(protected).repaired
        assert protected.read_bytes() == amended
        assert qem_dask.validate(protected).protected


def test_a_result_that_does_not_validate_replaces_nothing(protected, monkeypatch):
    flip_bit(protected, -1)
    faults.wrap(
        monkeypatch.setattr, "write", lambda append, file, data, offset: append(file, data ^ 1, offset)
    )
    assert_left_alone(protected, ["checksum"], foretold=False)


@pytest.mark.parametrize("place", [0, 9, 17, 30, 56, 57, 300, 700, 1500, 4095])
def test_one_bit_of_the_header_needs_no_parity(scan, whole, place):
    flip_bit(scan, place)
    assert assert_repaired(scan, whole).header_repaired


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([(0, 200_000, None)], [(300_000, 200_000, None)]),
        ([(20_000, 1, None), (90_000, 3000, None)], [(20_100, 1, None), (50_000, 9000, None)]),
        (
            [(at, 4096, 0) for at in range(0, 245_760, 8192)],
            [(at, 4096, 255) for at in range(4096, 245_760, 8192)],
        ),
        ([(100, 200, None)], [(900, 200, None)]),
    ],
    ids=["other chunks", "one chunk", "alternate sectors", "both headers"],
)
def test_two_damaged_copies(scan, ours, theirs, foreign, small_segments):
    qem_dask.convert(poisson((48, 64, 24, 24)), scan, overwrite=True)
    if foreign:
        header, body = split(scan)
        del header["scientific_metadata"]["extensions"]
        join(scan, header, body)
    whole, other = scan.read_bytes(), copy_of(scan, "other.qem")
    for path, runs in ((scan, ours), (other, theirs)):
        for run in runs:
            overwrite(path, *run)
    damaged = other.read_bytes()
    assert_repaired(scan, whole, other)
    assert other.read_bytes() == damaged


def test_three_copies_outvote_any_noise(scan, whole):
    paths = [scan, copy_of(scan, "b.qem"), copy_of(scan, "c.qem")]
    for number in range(60):
        overwrite(paths[number % 3], 10_000 + 3000 * number, 1000)
    assert_repaired(scan, whole, *paths[1:])


def test_a_copy_and_parity_add_up(protected, whole):
    other = copy_of(protected, "other.qem")
    overwrite(protected, 100_000, 100_000)
    overwrite(other, 195_000, 100_000)
    assert_repaired(protected, whole, other)


def test_an_emptied_file_and_a_copy_amended_at_another_time(scan, whole):
    other = copy_of(scan, "other.qem")
    scan.write_bytes(b"")
    assert_repaired(scan, whole, other)
    qem_dask.amend(other, note="long " * 2000)
    assert body_offset(other) > body_offset(scan)
    overwrite(scan, 5000, 500_000)
    assert_repaired(scan, whole, other)


@pytest.mark.parametrize(("damage", "named"), [((9000, 1), "other.qem"), ((0, 4096), "rename")])
def test_another_scan_is_no_copy(scan, damage, named):
    other = qem_dask.convert(poisson((48, 64, 24, 24), seed=1), scan.with_name("other.qem")).output
    overwrite(scan, *damage)
    assert_left_alone(scan, [scan, named], other, kind=SourceError)


@needs_symlinks
def test_a_link_leads_to_the_file_and_its_parity(protected, whole):
    (link := protected.with_name("latest.qem")).symlink_to(protected)
    flip_bit(protected, -1)
    assert_repaired(link, whole)
    assert link.is_symlink()


def test_damaged_parity_may_be_named_in_place_of_its_file(protected, whole):
    overwrite(parity_of(protected), 1_000, 1)
    assert qem_dask.repair(parity_of(protected)).parity_renewed
    assert (protected.read_bytes(), qem_dask.validate(protected).protected) == (whole, True)


@pytest.mark.slow
@pytest.mark.parametrize("step", ["publish", "unlock"])
def test_after_a_kill_the_same_command_leaves_nothing_behind(protected, whole, step):
    flip_bit(protected, -100)
    assert finish(start_driver(step, "die", "repair", protected))[0] == KILLED
    qem_dask.repair(protected)
    assert (protected.read_bytes(), names_in(protected.parent)) == (whole, ["scan.qem", "scan.qem.parity"])

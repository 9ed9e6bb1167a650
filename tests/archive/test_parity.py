"""Writing parity, and its specification."""

import hashlib
import itertools
import os
import shutil
import struct
import subprocess
import sys
from functools import reduce
from pathlib import Path

import faults
import numpy as np
import pytest
import xxhash
from acquisitions import names_in, poisson, write_acquisition
from damage import overwrite, parity_of
from messages import raises_naming
from qem_files import flip_bit

import qem_dask
from qem_dask import DamagedFileError
from qem_dask.format.parity import Label, ParityLayout


def repaired_by_the_manual(damaged, parity):
    """Written from docs/reference/parity.md, with none of the package."""
    label = next(x for x in (parity[:120], parity[-120:]) if hashlib.sha256(x[:88]).digest() == x[88:])
    magic, size, length, columns, prefix = struct.unpack("<8sQQQ56s", label[:88])
    count = -(-size // length)
    table, digest = parity[120 + columns * length : -152], parity[-152:-120]
    assert (magic, len(table), digest) == (b"QEMPAR01", 8 * (count + columns), hashlib.sha256(table).digest())
    assert (columns - 1) * length >= size / 100
    content = damaged[:size].ljust(count * length, b"\0") + parity[120 : 120 + columns * length]
    pieces = [int.from_bytes(content[at : at + length]) for at in range(0, len(content), length)]

    def holds(index, piece):
        return xxhash.xxh3_64_intdigest(piece.to_bytes(length)) == int.from_bytes(table[8 * index :][:8])

    for column in range(columns):
        members = [*range(column, count, columns), count + column]
        error = reduce(int.__xor__, (pieces[index] for index in members))
        sectors = [part for at in range(0, length, 4096) if (part := error & (2**32768 - 1) << 8 * at)]
        subsets = [sum(x) for n in range(len(sectors) + 1) for x in itertools.combinations(sectors, n)]
        for index in members:
            pieces[index] ^= next(each for each in subsets if holds(index, pieces[index] ^ each))
    result = b"".join(piece.to_bytes(length) for piece in pieces)[:size]
    assert result.startswith(prefix)
    return result


def assert_follows_the_manual(path):
    whole, written = path.read_bytes(), parity_of(path).read_bytes()
    run = len(whole) // 100
    for damaged in (whole[:-run], bytes(run) + whole[run:], whole[:4321] + b"x" * run + whole[4321 + run :]):
        assert repaired_by_the_manual(damaged, written) == whole


def test_protect_leaves_the_file_alone_and_follows_the_manual(scan, whole):
    before, report = scan.stat(), qem_dask.protect(scan)
    assert (scan.stat().st_ino, scan.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert (report.written, report.parity, report.file_bytes) == (True, parity_of(scan), len(whole))
    assert 0.017 < report.parity_bytes / len(whole) < 0.025
    assert names_in(scan.parent) == ["scan.qem", "scan.qem.parity"]
    assert_follows_the_manual(scan)
    assert not qem_dask.protect(scan).written


def test_the_manual_tells_two_bad_sectors_of_one_column_apart(scan, whole, monkeypatch):
    faults.swap(monkeypatch.setattr, "parity columns", 1)
    qem_dask.protect(scan)
    length, columns = struct.unpack_from("<QQ", parity_of(scan).read_bytes(), 16)
    assert length > 4096
    overwrite(scan, length * columns, 4096)
    overwrite(scan, 5 * length * columns + 4096, 4096)
    assert repaired_by_the_manual(scan.read_bytes(), parity_of(scan).read_bytes()) == whole
    assert qem_dask.repair(scan).repaired
    assert scan.read_bytes() == whole


def test_every_size_keeps_the_promise_at_about_two_percent():
    for size in np.geomspace(4097, 2**40, 3000).astype(int).tolist():
        layout = ParityLayout.for_size(size)
        assert layout.longest_run >= size / 100
        assert size < 2**20 or 0.017 < layout.parity_bytes / size < 0.025


@pytest.mark.parametrize("codec", ["standard", "compact"])
def test_convert_writes_parity_without_reading_the_file(counts, output, codec, monkeypatch):
    plain = qem_dask.convert(counts, output.with_name("plain.qem"), codec=codec).output
    faults.swap(monkeypatch.setattr, "read file for parity", None)
    qem_dask.convert(counts, output, codec=codec, parity=True)
    assert output.read_bytes() == plain.read_bytes()
    assert 0.011 < parity_of(output).stat().st_size / output.stat().st_size < 0.03
    assert_follows_the_manual(output)


def test_a_scan_that_outgrows_every_estimate_keeps_the_promise(counts, output):
    blanked = np.concatenate([np.zeros_like(counts[:8]), counts])
    qem_dask.convert(blanked, output, parity=True)
    assert_follows_the_manual(output)


def test_a_resumed_run_sums_what_was_written_earlier(counts, output, monkeypatch):
    master = write_acquisition(output.parent.parent, counts)
    with monkeypatch.context() as patch:
        faults.at(patch.setattr, "seal", faults.interrupt)
        with pytest.raises(KeyboardInterrupt):
            qem_dask.convert(master, output, parity=True)
    assert qem_dask.convert(master, output, parity=True).resumed_frames
    assert_follows_the_manual(output)


def test_a_restart_with_wider_counts(counts, output):
    wide = counts.astype(np.uint32)
    wide[-1, -1, 0, 0] = 70_000
    qem_dask.convert(wide, output, parity=True)
    assert_follows_the_manual(output)


def test_parity_of_a_release_still_repairs(tmp_path):
    frozen = Path(__file__).parents[1] / "format/frozen/standard-uint16.qem"
    path = Path(shutil.copy(frozen, tmp_path))
    shutil.copy(parity_of(frozen), tmp_path)
    overwrite(path, 0, path.stat().st_size // 100)
    assert not qem_dask.repair(path).parity_renewed
    assert path.read_bytes() == frozen.read_bytes()


def test_large_parity_is_summed_on_disk(protected, counts, monkeypatch):
    expected = parity_of(protected).read_bytes()
    parity_of(protected).unlink()
    faults.swap(monkeypatch.setattr, "parity row bytes", 8192)
    faults.swap(monkeypatch.setattr, "parity step bytes", 8192)
    qem_dask.protect(protected)
    assert parity_of(protected).read_bytes() == expected
    assert_follows_the_manual(qem_dask.convert(counts, protected.with_name("new.qem"), parity=True).output)


def test_a_file_that_is_overwritten_gets_new_parity(protected):
    qem_dask.convert(poisson((8, 8, 16, 16)), protected, overwrite=True)
    assert qem_dask.validate(protected).protected
    assert names_in(protected.parent) == ["scan.qem", "scan.qem.parity"]


def test_a_folder_run_protects_what_it_converted_earlier(tmp_path):
    qem_dask.convert(qem_dask.simulate(tmp_path, scan_shape=(4, 4)), parity=False)
    (report,) = qem_dask.convert(tmp_path, parity=True).reports
    assert report.status == "existing"
    assert qem_dask.validate(report.output).protected


def test_damage_is_never_protected(protected, whole):
    written = parity_of(protected).read_bytes()
    flip_bit(protected, -100)
    flip_bit(parity_of(protected), -1)
    with raises_naming(DamagedFileError, "(32, 0)", "(47, 63)"):
        qem_dask.protect(protected)
    assert parity_of(protected).read_bytes()[:-1] == written[:-1]
    assert names_in(protected.parent) == ["scan.qem", "scan.qem.parity"]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
def test_a_private_file_stays_private(scan):
    scan.chmod(0o640)
    qem_dask.protect(scan)
    flip_bit(scan, -1)
    qem_dask.repair(scan)
    qem_dask.amend(scan, note="private")
    assert {path.stat().st_mode & 0o777 for path in (scan, parity_of(scan))} == {0o640}


def test_a_damaged_file_is_refused_though_its_parity_is_valid(protected):
    before = parity_of(protected).read_bytes()
    flip_bit(protected, -100)
    with raises_naming(DamagedFileError, protected, "repair"):
        qem_dask.protect(protected)
    assert parity_of(protected).read_bytes() == before


CAPPED = """
import resource, signal, sys, qem_dask
resource.setrlimit(resource.RLIMIT_DATA, (1536 * 2**20,) * 2)
signal.setitimer(signal.ITIMER_PROF, 20)
for path in sys.argv[1:]:
    try:
        qem_dask.repair(path, backend="cpu")
    except qem_dask.DamagedFileError:
        print("refused")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps the memory of a process")
def test_small_parity_that_claims_a_huge_file_is_refused_at_once(scan):
    """Each is 240 bytes or a few megabytes, with a valid label."""
    claims = [
        (ParityLayout.for_size(4 * 10**12), 0),
        (ParityLayout(4 * 10**12, 2**18, 1), 0),
        (ParityLayout(10**11, 2**18, 1), 2**22),
    ]
    paths = []
    for number, (layout, filling) in enumerate(claims):
        paths.append(path := Path(shutil.copy(scan, scan.with_name(f"{number}.qem"))))
        label = Label(layout, path.read_bytes()[:56]).pack()
        parity_of(path).write_bytes(label + bytes(filling) + label)
        flip_bit(path, -100)
    result = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    assert result.stdout.split() == ["refused"] * len(claims), result.stderr

"""Seeded mutations of headers and journals. QEM_DASK_FUZZ_RUNS sets how many are made of each."""

import hashlib
import json
import random
import shutil
import subprocess
import sys
from contextlib import suppress

import faults
import numpy as np
import pytest
import xxhash
from acquisitions import names_in, poisson, write_acquisition
from clusters import environment
from fuzzing import RUNS, mutate
from qem_files import body_of, join, split

import qem_dask
from qem_dask.conversion.journal import parse_journal

pytestmark = pytest.mark.timeout(300 + RUNS)


def document(name, kind, content):
    digest = hashlib.sha256(content.encode()).hexdigest()
    return {"filename": name, "mediaType": f"application/{kind}", "content": content, "sha256": digest}


CIF = document("film.json", "json", '{"cif": "data_film"}')
THICKNESS = {"method": "nominal", "unit": "angstrom", "value": 90, "range": [80, 100], "preferred": False}
REGIONS = ["film", {"rows": [0, 1], "cols": [0, 2]}, {"point": [1, 1]}]
FILM = {
    "role": "film",
    "zone_axis": [0, 0, 1],
    "cif": {"document": CIF["filename"], "sha256": CIF["sha256"]},
    "thickness_estimates": [THICKNESS | {"region": region} for region in REGIONS],
}
OPTIONAL_SECTIONS = {
    "source_documents": [CIF, document("scan.xml", "xml", "<scan/>")],
    "sample": {"provenance": "user", "components": {"film": FILM}, "components_in_view": ["film"]},
}


def fuzz_headers(folder, runs):
    command = [sys.executable, "-m", "fuzzing", folder, "seed", str(runs)]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_only_our_errors_come_out_of_a_mutated_header(tmp_path):
    counts, mask = poisson((3, 4, 5, 6), np.uint32), np.zeros((5, 6), np.uint32)
    counts[..., 1, 2], mask[1, 2] = 2**32 - 1, 16
    master = write_acquisition(tmp_path / "source", counts, 7, mask=mask)
    qem_dask.convert(master, tmp_path / "narrowed.qem", source_hashes=True, scan_sampling_a=0.5)
    qem_dask.convert(poisson((2, 2100, 2, 2), np.uint8), tmp_path / "two_chunks.qem")
    qem_dask.convert(poisson((3, 4, 5, 6), np.float32), tmp_path / "typed.qem")
    header, body = split(tmp_path / "typed.qem")
    header["scientific_metadata"] |= OPTIONAL_SECTIONS
    join(tmp_path / "described.qem", header, body)
    fuzz_headers(tmp_path, RUNS)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_only_our_errors_come_out_of_other_writers_mutated_headers(tmp_path, shared):
    for index, path in enumerate(sorted((shared / "qem").rglob("*.qem"))):
        with suppress(qem_dask.QemError):  # some are invalid on purpose
            qem_dask.validate(path)
            shutil.copyfile(path, tmp_path / f"{index}.qem")
    fuzz_headers(tmp_path, RUNS // 5)


def sealed(items):
    text = json.dumps(items).encode()
    return text + b" " + xxhash.xxh3_64_hexdigest(text).encode()


def mutated_journal(content, rng):
    lines, way = content.splitlines(), rng.randrange(6)
    at = rng.randrange(len(lines))
    if way == 0:
        return content[: rng.randrange(len(content))]
    if way == 1:
        at = rng.randrange(len(content))
        return content[:at] + rng.randbytes(rng.randrange(3)) + content[at + 1 :]
    if way == 2:
        lines.insert(rng.randrange(len(lines)), lines[at] if rng.randrange(2) else lines.pop(at))
    else:  # a lie under a right checksum
        items = json.loads(lines[at].rpartition(b" ")[0])
        mutate(items, rng)
        lines[at] = sealed(items)
    return b"\n".join(lines)


@pytest.fixture
def unpublished(tmp_path, monkeypatch):
    """A master, the body that it gives, and the files of a run that stopped just short of publishing."""
    faults.shrink(monkeypatch.setattr)
    master = write_acquisition(tmp_path / "source", poisson((4, 512, 3, 3)))
    (tmp_path / "out").mkdir()
    with monkeypatch.context() as patch:
        faults.at(patch.setattr, "publish", lambda draft: sys.exit())
        with pytest.raises(SystemExit):
            qem_dask.convert(master, tmp_path / "out")
    files = {path: path.read_bytes() for path in sorted((tmp_path / "out").iterdir(), reverse=True)}
    return master, body_of(qem_dask.convert(master).output), files


def test_a_cut_journal_gives_the_chunks_before_the_cut(unpublished):
    content, _ = unpublished[2].values()
    whole = parse_journal(content)
    assert len(whole.chunks) == 4
    for size in range(len(content)):
        lines, found = content[: size + 1].count(b"\n"), parse_journal(content[:size])
        assert found == (whole._replace(chunks=whole.chunks[: lines - 1]) if lines else None)


@pytest.mark.slow
def test_any_journal_resumes_to_the_right_body(unpublished):
    master, body, files = unpublished
    (journal, content), (partial, written) = files.items()
    for run in range(RUNS // 2):
        rng, harmed = random.Random(run), bytearray(written)
        if not rng.randrange(4):
            harmed[rng.randrange(len(harmed))] ^= 1
        journal.write_bytes(mutated_journal(content, rng))
        partial.write_bytes(harmed + rng.randbytes(rng.randrange(2) * 100))
        output = qem_dask.convert(master, journal.parent, backend="cpu").output
        assert (body_of(output), names_in(output.parent)) == (body, [output.name]), f"run {run}"
        output.unlink()

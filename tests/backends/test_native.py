"""The C kernels outside Python: under sanitizers, and on another processor."""

import os
import shutil
import struct
import subprocess
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from kernel_calls import ORACLE, matrix_of
from streams import dim_values, random_values, stored_chunks

from qem_dask.codecs.compact import fitted_tables
from qem_dask.codecs.standard import rans_tables, word_tables
from qem_dask.sources.hdf5.checked import CheckedDataset

ROOT = Path(__file__).parents[2]
SOURCES = [
    ROOT / "tests/backends/native/fuzz.c",
    *(path for path in ROOT.glob("kernels/cpu/*.c") if path.name != "module.c"),
]
RUNS = int(os.environ.get("QEM_DASK_FUZZ_RUNS", "1000"))
FILTERS = [
    {"compression": "lzf"},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    hdf5plugin.LZ4(nbytes=5000),
    hdf5plugin.Zstd(),
    *(hdf5plugin.Bitshuffle(cname=name) for name in ("lz4", "zstd", "none")),
    *(hdf5plugin.Blosc(name) for name in ("blosclz", "lz4", "snappy", "zlib", "zstd")),
    hdf5plugin.Blosc(shuffle=hdf5plugin.Blosc.BITSHUFFLE),
]


def btree_node(level, children):
    keys = [*children, (children[-1][0] + 64**level, 0)]
    entries = b"".join(struct.pack("<II5Q", 8, 0, first, 0, 0, 0, address) for first, address in keys)
    return (b"TREE\x01" + struct.pack("<BH16x", level, len(children)) + entries).ljust(4096, b"\0")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    values = random_values(1, 90, 7 * 41)
    values[:, :64] = dim_values(90, 64)
    matrix = matrix_of(ORACLE, values)
    (streams, sums), _ = ORACLE.encode_streams(matrix, np.ones((7, 41), bool))
    statistics = ORACLE.measure_lanes(matrix)
    compact_tables = fitted_tables(statistics.histograms)[0]
    payload, lengths = ORACLE.encode_compact(matrix, statistics, compact_tables)
    compact = (payload, np.cumsum([0, *lengths]).astype("<u4"), statistics.choices)
    leaves = [btree_node(0, [(slot, 8 * slot) for slot in range(first, first + 64)]) for first in (0, 64)]
    files = {"tables": rans_tables(), "compact-tables": compact_tables, "values": values}
    files["word-tables"] = word_tables()
    files["tree"] = btree_node(1, [(0, 4096), (64, 8192)]) + b"".join(leaves)
    for name, arrays in {"streams": streams, "sums": sums, "compact": compact}.items():
        files |= {f"{name}-{index}": array for index, array in enumerate(arrays)}
    frame = np.random.default_rng(0).poisson(np.geomspace(0.001, 9, 4403))
    files |= {f"chunk-{size}": stored_chunks(frame.astype(f"u{size}")[None], 520)[0] for size in (1, 2, 4)}
    folder = tmp_path_factory.mktemp("corpus")
    with h5py.File(folder / "filtered.h5", "w") as file:
        for index, filters in enumerate(FILTERS):
            dataset = file.create_dataset(str(index), data=values % 7, chunks=values.shape, **filters)
            steps, (skipped, chunk) = CheckedDataset(dataset).filters, dataset.id.read_direct_chunk((0, 0))
            assert not skipped
            settings = np.array([len(steps), *np.ravel([step[:4] for step in steps])], "<u4").tobytes()
            files[f"filtered-{index}"] = settings.ljust(4 + 3 * 16, b"\0") + chunk
    for name, content in files.items():
        (folder / name).write_bytes(bytes(content))
    return folder


def build(compiler, folder, *flags):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    command = [
        compiler,
        "-std=gnu11",
        "-Wall",
        "-Werror",
        "-DQEM_EXACT_WORKSPACES",
        *flags,
        *SOURCES,
        "-o",
        folder / compiler,
    ]
    subprocess.run(command, check=True)
    return folder / compiler


def run(*command):
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return int(finished.stdout.split()[0]), finished.stdout.split()[-1]


@pytest.fixture(scope="module")
def sanitized(corpus):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    probe = subprocess.run(
        ["cc", "-fsanitize=address,undefined", "-xc", "-", "-o", os.devnull],
        input=b"int main(){}",
        capture_output=True,
    )
    if probe.returncode and not os.environ.get("CI"):
        pytest.skip("this C compiler has no sanitizers")
    return build("cc", corpus, "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


@pytest.mark.timeout(300 + RUNS // 100)
@pytest.mark.slow
def test_damaged_input_stays_in_bounds(sanitized, corpus):
    assert run(sanitized, corpus, 0, 1)[0] == 0
    refused, _ = run(sanitized, corpus, RUNS, os.environ.get("QEM_DASK_FUZZ_SEED", 1))
    assert 3 * RUNS < refused < 14 * RUNS  # of about 15 inputs a run: both outcomes occur


@pytest.mark.slow
def test_arm64_gives_the_same_bytes(sanitized, corpus):
    if not shutil.which("qemu-aarch64"):
        pytest.skip("qemu-aarch64 is not installed")
    on_arm = build("aarch64-linux-gnu-gcc", corpus, "-O3", "-static")
    assert run("qemu-aarch64", on_arm, corpus, 100, 1) == run(sanitized, corpus, 100, 1)

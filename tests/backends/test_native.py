"""The C kernels: on frames that are still packed, under sanitizers, and on another processor."""

import os
import shutil
import struct
import subprocess
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from kernel_calls import ORACLE, matrix_of, on_host
from streams import dim_values, random_values, stored_chunks

from qem_dask import _native
from qem_dask.backends.cpu.kernels import CpuKernels
from qem_dask.codecs.compact import fitted_tables
from qem_dask.codecs.constants import RANS_ROWS
from qem_dask.codecs.kernels import DoesNotFitError, PackedFrames, blocks_of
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


@pytest.fixture(params=range(_native.best_vectors() + 1))
def cpu(request):
    """The CPU's kernels, with each instruction set that this processor has."""
    return CpuKernels("cpu", request.param)


def packed_frames(counts, block_elements, repeats=1):
    chunks = stored_chunks(counts, block_elements)
    sizes = np.array([len(chunk) for chunk in chunks])
    places = (np.tile(each, repeats) for each in (np.cumsum(sizes) - sizes, sizes))
    data, rows = np.frombuffer(b"".join(chunks), np.uint8), np.arange(repeats * len(counts))
    return PackedFrames(data, *places, rows, block_elements * counts.itemsize or 8192, LookupError)


def all_encodings(kernels, values, valid):
    ragged, maxima = kernels.encode_streams(values, valid)
    statistics = kernels.measure_lanes(values)
    compact = kernels.encode_compact(values, statistics, fitted_tables(statistics.histograms)[0])
    return [*(array for each in ragged for array in each), maxima, *statistics, *compact]


@pytest.mark.parametrize(
    ("dtype", "is_cast", "detector", "block_elements"),
    [
        ("u1", True, (95, 97), 0),
        ("u2", True, (3, 3000), 0),
        ("u2", True, (4099, 1), 8),
        ("u2", True, (1, 5), 0),
        ("u2", True, (99, 50), 65536),
        ("u4", True, (70, 67), 520),
        ("u4", False, (50, 45), 0),
        ("u8", False, (33, 35), 0),
    ],
)
def test_frames_encode_alike_while_they_are_unpacked(cpu, dtype, is_cast, detector, block_elements):
    pixels = detector[0] * detector[1]
    counts = dim_values(5, pixels).astype(dtype)
    counts[:, -3:] = np.iinfo(dtype).max >> (16 if is_cast and dtype == "u4" else 0)
    lanes, markers = counts.astype("u2") if is_cast else counts.view("u2"), None
    if is_cast and dtype == "u4":
        markers = np.zeros(pixels, np.uint32)
        counts[:, 4000] = markers[4000] = 0xFFFFFFFF
        lanes[:, 4000] = 0
    lanes, valid = (
        np.tile(lanes, (103, 1)),
        np.random.default_rng(0).random(detector) > 0.1 if is_cast else None,
    )
    packed = packed_frames(counts, block_elements, repeats=103)
    values = cpu.packed_lanes([packed], pixels, counts.itemsize, lanes.shape[1], markers)
    expected = all_encodings(cpu, matrix_of(cpu, lanes), valid)
    assert all(map(np.array_equal, all_encodings(cpu, values, valid), expected))
    if valid is not None:
        first = ORACLE.encode_sums(matrix_of(ORACLE, lanes[:3]), valid)
        assert all(map(np.array_equal, cpu.encode_streams(values.part(slice(0, 3)), valid)[0][1], first))
    taken = cpu.new_matrix(len(lanes), 2)
    cpu.take(values, None, np.array([4, 0]), taken)
    assert np.array_equal(on_host(cpu, taken), lanes[:, [4, 0]])


def test_encoding_names_a_damaged_frame_and_refuses_a_count_that_does_not_fit(cpu):
    counts = dim_values(5, 5000).astype(np.uint32)
    packed = packed_frames(counts, 0, repeats=110)
    packed.sizes[531] -= 1
    with pytest.raises(LookupError) as raised:
        cpu.encode_streams(cpu.packed_lanes([packed], 5000, 4, 5000, None), None)
    assert raised.value.args == (531,)
    counts[3, -1] = 65536
    with pytest.raises(DoesNotFitError):
        cpu.measure_lanes(cpu.packed_lanes([packed_frames(counts, 0)], 5000, 4, 5000, None))


@pytest.mark.parametrize("frames", [511, 512])
def test_streams_of_zeros_and_escapes_decode_whatever_else_turns_up(cpu, frames):
    values = np.random.default_rng(0).poisson(0.1, (frames, 96)).astype(np.uint16) * np.uint16(9001)
    values[[0, 99, 100, frames - 1], [33, 40, 41, 63]] = [1, 31, 32, 7]
    values[200:300, 64:] = 0  # a stretch without escapes
    (streams,), _ = cpu.encode_streams(matrix_of(cpu, values), None)
    assert streams.tags.max() < RANS_ROWS
    decoded = cpu.new_matrix(*values.shape)
    cpu.decode_streams(blocks_of(streams, 96, range(frames), 512), None, decoded)
    assert np.array_equal(on_host(cpu, decoded), values)


def btree_node(level, children):
    keys = [*children, (children[-1][0] + 64**level, 0)]
    entries = b"".join(struct.pack("<II5Q", 8, 0, first, 0, 0, 0, address) for first, address in keys)
    return (b"TREE\x01" + struct.pack("<BH16x", level, len(children)) + entries).ljust(4096, b"\0")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    values = random_values(1, 90, 7 * 41)
    values[:, :64] = dim_values(90, 64)
    values[:, 64:96] = 1001 * dim_values(90, 32)  # zeros and escapes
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
    # For this check GCC 13 moves locals to where AVX-512's lose their alignment.
    variables = os.environ | {"ASAN_OPTIONS": "detect_stack_use_after_return=0"}
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=variables)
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
    no_inlining = "-Dalways_inline=unused"  # instrumenting every inlined copy takes three times as long
    return build(
        "cc", corpus, "-O1", "-g1", no_inlining, "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    )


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

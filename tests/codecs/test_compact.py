"""The compact codec: equal bytes on every backend, pinned files, and no trust in damaged input."""

from pathlib import Path

import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kernel_calls import ORACLE, decoded, matrix_of, on_host, oracle
from qem_files import header_of, rehash, split
from streams import random_values

import qem_dask
from qem_dask import DamagedFileError, UsageError
from qem_dask.codecs.base import EncodedChunk, Encoding
from qem_dask.codecs.compact import COMPACT
from qem_dask.util.fields import FormatError


def encoded(kernels, values):
    with kernels.working():
        arrays, maxima = COMPACT.encode(kernels, None, matrix_of(kernels, values))
        assert np.array_equal(maxima, values.max(axis=0, keepdims=True))
        return [np.concatenate([on_host(kernels, piece) for piece in pieces]) for pieces in arrays]


def decoded_or_none(kernels, arrays, shape, lanes=None):
    dtype, data = np.dtype(np.uint16), np.concatenate(arrays)
    encoding = Encoding(COMPACT, (1, shape[0], 1, shape[1]), dtype, dtype, np.ones((1, shape[1]), bool))
    chunk = COMPACT.place(EncodedChunk(0, shape[0], None, [array.size for array in arrays]))
    try:
        with kernels.working():
            tables = list(map(kernels.upload, COMPACT.tables(encoding, chunk, data)))
            blocks, _ = COMPACT.blocks(encoding, chunk, kernels.upload(data), tables)
            return decoded(kernels, blocks, lanes, "decode_compact").tolist()
    except FormatError:
        return None


def test_the_example_of_the_specification():
    frequencies = (1536, 384) + (0,) * 18 + (128,) + (0,) * 43
    values = [0, 1, 0, 0, 37, 0, 1, 1, 0, 0, 33, 0, 1, 0, 39, 1]
    stream = oracle.compact.encode(values, 0, 0, frequencies)
    assert (
        f"`{stream.hex(' ')}`" in (Path(__file__).parents[2] / "docs/reference/compact-codec.md").read_text()
    )
    assert oracle.compact.decode(stream, 0, frequencies, len(values)) == values


@settings(max_examples=30)
@given(
    st.integers(0, 2**32),
    st.sampled_from([1, 2, 15, 17, 64, 513, 2048]),
    st.sampled_from([1, 7, 32, 33, 70]),
    st.sampled_from([15, 65535]),
)
@example(0, 200, 300, 65535)
def test_chunks_equal_the_oracle_and_decode(kernels, seed, frames, lanes, highest):
    values = random_values(seed, frames, lanes, highest)
    expected = encoded(ORACLE, values)
    assert all(map(np.array_equal, encoded(kernels, values), expected))
    assert decoded_or_none(kernels, expected, values.shape) == values.tolist()
    chosen = np.random.default_rng(seed).permutation(lanes)[: lanes // 2 + 1]
    assert decoded_or_none(kernels, expected, values.shape, chosen) == values[:, chosen].tolist()


def test_damaged_chunks_get_the_verdict_of_the_oracle(kernels):
    rng, values, refused = np.random.default_rng(0), random_values(3, 60, 70), 0
    intact = encoded(ORACLE, values)
    assert decoded_or_none(ORACLE, intact, values.shape) == values.tolist()
    for _ in range(200):
        arrays = [array.copy() for array in intact]
        array = arrays[rng.choice([0, 0, 0, 1, 2, 3])]
        at = rng.integers(array.size - 1)
        array[at : at + 2] = rng.choice([array[at : at + 2][::-1], rng.integers(0, 256, 2), [0, 0]])
        expected = decoded_or_none(ORACLE, arrays, values.shape)
        assert decoded_or_none(kernels, arrays, values.shape) == expected
        refused += expected is None
    assert 80 < refused < 200


def test_a_stream_at_its_worst_stays_within_its_bound():
    frequencies = [2047] + [0] * 62 + [1]
    assert (
        3 * 2048
        <= len(oracle.compact.encode([65535] * 2048, 0, 0, frequencies))
        <= COMPACT.stream_bound(2048)
    )


@pytest.mark.parametrize(
    ("name", "draw", "most_bits"),
    [
        ("mean 5000", lambda rng, shape: rng.poisson(5000, shape), 8.19 * 1.02),
        (
            "pedestals",
            lambda rng, shape: rng.integers(500, 60000, shape[2:]) + rng.poisson(9, shape),
            3.62 * 1.04,
        ),
        ("rare events", lambda rng, shape: rng.poisson(0.02, shape), 0.1417 * 1.2),
        ("gain 4", lambda rng, shape: 4 * rng.poisson(0.5, shape), 1.338 * 1.04),
        ("uniform", lambda rng, shape: rng.integers(0, 65536, shape), 16 * 1.01),
    ],
)
def test_other_data_come_close_to_their_entropy(tmp_path, name, draw, most_bits):
    data = draw(np.random.default_rng(0), (32, 64, 16, 16)).astype(np.uint16)
    report = qem_dask.convert(data, tmp_path / "other.qem", codec="compact", verify=True)
    assert 8 * header_of(report.output)["bytes"] / data.size <= most_bits


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize(
    ("dtype", "last", "narrow"),
    [("u1", 255, False), ("u2", 65535, False), ("u2", 255, True), ("u4", 65535, False), ("u4", 65536, False)],
)
def test_conversion_and_both_ways_of_exporting(tmp_path, backend_name, dtype, last, narrow):
    data, mask = poisson((30, 50, 5, 9), dtype), np.zeros((5, 9), np.uint32)
    mask[1, 2], data[-1, -1, 0, 0] = 1, last
    if not narrow:
        data[..., 1, 2] = np.iinfo(dtype).max
    master = write_acquisition(tmp_path, data, 400, mask=mask)
    options = {"narrow": narrow, "voltage_kv": 80, "backend": backend_name}
    direct = {
        codec: qem_dask.convert(master, tmp_path / f"{codec}.qem", codec=codec, verify=True, **options)
        for codec in ("standard", "compact")
    }
    assert direct["compact"].codec == "compact"
    assert np.array_equal(qem_dask.open(direct["compact"].output, backend=backend_name)[...], data)
    for start, goal in (("standard", "compact"), ("compact", "standard")):
        exported = qem_dask.export(
            direct[start].output, tmp_path / f"to-{goal}.qem", codec=goal, verify=True, backend=backend_name
        )
        assert split(exported.output) == split(direct[goal].output)


def test_an_unknown_codec_is_refused():
    with pytest.raises(UsageError, match=r"'tiny'.*compact"):
        qem_dask.convert(poisson((4, 4, 3, 3)), dry=True, codec="tiny")


@pytest.mark.parametrize("array", ["payload", "length", "choice", "law"])
def test_damage_with_right_checksums_is_named(tmp_path, backend_name, array):
    path = qem_dask.convert(poisson((20, 20, 5, 5)), tmp_path / "scan.qem", codec="compact").output
    header, body = split(path)
    body[header["chunks"][0][f"{array}_offset"] + 8] ^= 0x55
    rehash(path, header, body)
    for read in (
        lambda: qem_dask.validate(path, backend=backend_name),
        lambda: qem_dask.load(path, backend=backend_name).mean_pattern(),
        lambda: qem_dask.open(path, backend=backend_name)[0],
    ):
        with pytest.raises(DamagedFileError, match=r"scan\.qem.*\(0, 0\)"):
            read()

"""One contract for every backend: the same bytes as the oracle, and no trust in damaged input."""

import struct
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kernel_calls import ORACLE, decoded, encoded_streams, matrix_of, on_host, oracle, uploaded_blocks
from streams import dim_values, random_values, stored_chunks

from qem_dask.codecs.base import field_count
from qem_dask.codecs.kernels import Block, DamagedStreamError, DoesNotFitError, PackedFrames, RaggedArray

seeds = st.integers(0, 2**32)
frame_counts = st.sampled_from([1, 2, 3, 7, 100, 511, 512, 513, 1030])


def test_the_examples_of_the_specification():
    values = (0, 1, 0, 2, 1, 0, 0, 40, 1, 0, 3, 1)
    assert oracle.encode_stream(values) == (48, bytes.fromhex("10 18 54 01 71 fb 01 ff 6e 28 00 4e"))
    assert oracle.encode_stream((0, 0, 5, 0, 0, 0, 128, 0)) == (252, bytes.fromhex("04 01 7f 03"))
    assert oracle.pack_sums([5, 0, 7, 2]) == (3, bytes.fromhex("c5 05 00 00"))


def test_integer_thresholds_pick_the_row_of_the_logarithm_for_every_stream():
    for frames in range(1, 513):
        sums = np.arange(32 * frames + 1)
        rows = np.round(63 * np.log(np.maximum(sums / frames, 0.002) / 0.002) / np.log(16000))
        assert np.array_equal(oracle.choose_rows(sums, frames), rows.clip(0, 63))


@settings(max_examples=40)
@given(seeds, frame_counts, st.sampled_from([1, 5, 31, 32, 33, 70]), st.sampled_from([31, 65535]))
@example(0, 512, 300, 31)
@example(1, 513, 257, 65535)
def test_streams_equal_the_oracle_and_decode(kernels, seed, frames, lanes, highest):
    values = random_values(seed, frames, lanes, highest)
    expected, expected_maxima = encoded_streams(ORACLE, values)
    chosen = np.random.default_rng(seed).permutation(lanes)[: lanes // 2 + 1]
    with kernels.working():
        streams, maxima = encoded_streams(kernels, values)
        blocks = uploaded_blocks(kernels, expected, lanes, frames)
        found = [*streams, decoded(kernels, blocks), decoded(kernels, blocks, chosen), maxima]
    for array, wanted in zip(found, [*expected, values, values[:, chosen], expected_maxima], strict=True):
        assert np.array_equal(array, wanted)


@pytest.mark.parametrize("lanes", [1000, 16385, 16416])  # only the last is stored past the processor's cache
def test_dim_streams_decode(kernels, lanes):
    values = dim_values(512, lanes)
    with kernels.working():
        blocks = uploaded_blocks(kernels, encoded_streams(kernels, values)[0], lanes, 512)
        assert np.array_equal(decoded(kernels, blocks), values)


@pytest.mark.parametrize("highest", range(1, 10))
def test_dim_streams_equal_the_oracle(kernels, highest):
    values = np.minimum(dim_values(512, 96), np.uint16(highest))
    with kernels.working():
        found = encoded_streams(kernels, values)[0]
    assert all(map(np.array_equal, found, encoded_streams(ORACLE, values)[0]))


def test_the_oracle_decodes_what_it_encodes():
    values = random_values(0, 600, 40)
    blocks = uploaded_blocks(ORACLE, encoded_streams(ORACLE, values)[0], 40, 600)
    assert np.array_equal(decoded(ORACLE, blocks), values)


@settings(max_examples=30)
@given(seeds, frame_counts, st.sampled_from([(1, 1), (3, 5), (8, 8), (9, 17), (33, 7), (32, 65), (41, 70)]))
def test_sums_equal_the_oracle_and_add_up(kernels, seed, frames, detector):
    rng = np.random.default_rng(seed)
    highest = rng.choice([1, 2, 9, 65536])
    values = rng.integers(0, highest, (frames, detector[0] * detector[1]), np.uint16)
    valid = rng.random(detector) < 0.9
    expected, fields = ORACLE.encode_sums(matrix_of(ORACLE, values), valid), field_count(detector)
    with kernels.working():
        sums = kernels.encode_sums(matrix_of(kernels, values), valid)
        totals = kernels.total_fields(uploaded_blocks(kernels, expected, fields, frames), np.arange(fields))
        found, totals = on_host(kernels, sums), on_host(kernels, totals, np.int64)
    assert all(map(np.array_equal, found, expected))
    assert np.array_equal(totals, 2 * values[:, valid.ravel()].sum(axis=1))  # both tilings cover it all


def decode_or_none(kernels, ragged, lanes, frames):
    with kernels.working():
        try:
            blocks = [Block(RaggedArray(*map(kernels.upload, ragged)), 0, lanes, 0, frames)]
            return decoded(kernels, blocks).tolist()
        except DamagedStreamError:
            return None


@pytest.mark.parametrize("values", [random_values(3, 90, 40), dim_values(90, 40)], ids=["mixed", "dim"])
def test_damaged_streams_get_the_verdict_of_the_oracle(kernels, values):
    rng, refused = np.random.default_rng(0), 0
    intact, _ = encoded_streams(ORACLE, values)
    for _ in range(300):
        ragged = [array.copy() for array in intact]
        array = ragged[rng.choice([0, 0, 1, 2])]
        array[rng.integers(array.size)] = rng.choice([rng.integers(256), rng.integers(252, 256)])
        expected = decode_or_none(ORACLE, ragged, 40, 90)
        assert decode_or_none(kernels, ragged, 40, 90) == expected
        refused += expected is None
    assert 50 < refused < 300


def totals_or_none(kernels, ragged, fields, frames):
    with kernels.working():
        try:
            blocks = uploaded_blocks(kernels, ragged, fields, frames)
            return on_host(kernels, kernels.total_fields(blocks, np.arange(fields)), np.int64).tolist()
        except DamagedStreamError:
            return None


def test_damaged_sums_get_the_verdict_of_the_oracle(kernels):
    rng, valid, refused = np.random.default_rng(0), np.ones((9, 17), bool), 0
    intact = on_host(ORACLE, ORACLE.encode_sums(matrix_of(ORACLE, random_values(3, 45, valid.size)), valid))
    for _ in range(100):
        ragged = [array.copy() for array in intact]
        array = ragged[rng.integers(3)]
        array[rng.integers(array.size)] = rng.integers(rng.choice([40, 256]))
        expected = totals_or_none(ORACLE, ragged, field_count(valid.shape), 45)
        assert totals_or_none(kernels, ragged, field_count(valid.shape), 45) == expected
        refused += expected is None
    assert 30 < refused < 100


def test_damage_is_named_by_its_stream_and_block(kernels):
    values, valid = dim_values(1030, 5 * 16), np.ones((5, 16), bool)
    streams, sums = (
        on_host(ORACLE, ragged) for ragged in ORACLE.encode_streams(matrix_of(ORACLE, values), valid)[0]
    )
    streams.tags[80 + 33] = sums.tags[2 * 3 + 1] = 200
    with pytest.raises(DamagedStreamError, match=r"stream 33\b.*512-1023"), kernels.working():
        decoded(kernels, uploaded_blocks(kernels, streams, 80, 1030), np.array([70, 33, 2]))
    with pytest.raises(DamagedStreamError, match=r"sum 1\b.*1024-1029"), kernels.working():
        kernels.total_fields(uploaded_blocks(kernels, sums, 3, 1030), np.array([2, 0, 1]))


def unpack_or_none(kernels, chunks, like, block_bytes):
    sizes = np.array([len(chunk) for chunk in chunks])
    data, rows = np.frombuffer(b"".join(chunks), np.uint8), np.arange(len(chunks))[::-1].copy()
    packed = PackedFrames(data, np.cumsum(sizes) - sizes, sizes, rows, block_bytes, LookupError)
    with kernels.working():
        frames = matrix_of(kernels, np.full_like(like, 0x55))
        try:
            kernels.unpack(packed, frames)
            return on_host(kernels, frames)[::-1].tolist()
        except LookupError:
            return None


@settings(max_examples=60)
@given(
    seeds,
    st.sampled_from([np.uint8, np.uint16, np.uint32]),
    st.sampled_from([1, 7, 8, 9, 255, 576, 4096, 4103, 9216, 40_001]),
    st.sampled_from([0, 8, 72, 1024, 32768]),
)
def test_unpacking_equals_what_the_plugin_was_given(kernels, seed, dtype, pixels, block_elements):
    rng, top = np.random.default_rng(seed), np.iinfo(dtype).max
    kinds = [
        rng.poisson(0.01, pixels),
        rng.poisson(9, pixels),
        rng.integers(0, top, pixels, endpoint=True),
        np.resize(rng.integers(0, top, 8 * rng.integers(1, 50)), pixels),
        np.full(pixels, top),
    ]
    frames = np.array(kinds, dtype)
    chunks = stored_chunks(frames, block_elements)
    block_bytes = int.from_bytes(chunks[0][8:12], "big")
    assert unpack_or_none(kernels, chunks, frames, block_bytes) == frames.tolist()


def lz4_sequence(literals, distance=0, match=4):
    """Without a distance, a block's last sequence."""

    def continued(length):
        return b"\xff" * ((length - 15) // 255) + bytes([(length - 15) % 255]) if length >= 15 else b""

    start = bytes([min(len(literals), 15) << 4 | min(match - 4, 15)]) + continued(len(literals)) + literals
    return start + distance.to_bytes(2, "little") + continued(match - 4) if distance else start


@pytest.mark.parametrize("longest", [(0, 4), (20, 40), (70, 300)], ids=["densest", "short", "long"])
def test_sequences_of_every_length_and_distance_unpack_as_in_the_oracle(kernels, longest):
    rng, size, chunks = np.random.default_rng(0), 4096, []
    for farthest in (2, 5, 40, size):
        block, made = lz4_sequence(rng.bytes(3), 3), 7
        while made + sum(longest) < size - 12:
            literals, match = rng.integers((0, 4), longest, endpoint=True).tolist()
            distance = int(rng.integers(1, min(farthest, made + literals), endpoint=True))
            block += lz4_sequence(rng.bytes(literals), distance, match)
            made += literals + match
        block += lz4_sequence(rng.bytes(size - made))
        chunks.append(struct.pack(">QII", size, size, len(block)) + block)
    like = np.empty((len(chunks), size), np.uint8)
    expected = unpack_or_none(ORACLE, chunks, like, size)
    assert expected is not None
    assert unpack_or_none(kernels, chunks, like, size) == expected


def test_damaged_chunks_get_the_verdict_of_the_oracle(kernels):
    rng, refused = np.random.default_rng(0), 0
    frames = rng.poisson(0.05, (2, 1003)).astype(np.uint16)
    intact = stored_chunks(frames, 256)
    assert unpack_or_none(ORACLE, intact, frames, 512) == frames.tolist()
    for _ in range(400):
        chunk = bytearray(intact[1])
        chunk[rng.integers(len(chunk))] = rng.choice([0, 255, rng.integers(256)])
        chunks = [intact[0], bytes(chunk[: rng.choice([len(chunk), len(chunk), rng.integers(len(chunk))])])]
        expected = unpack_or_none(ORACLE, chunks, frames, 512)
        assert unpack_or_none(kernels, chunks, frames, 512) == expected
        refused += expected is None
    assert 100 < refused < 390


@pytest.mark.parametrize(
    ("pixel", "value", "fits"),
    [(0, 65535, True), (0, 65536, False), (0, 2**32 - 1, False), (36, 0, False), (36, 2**32 - 2, False)],
)
def test_narrowing_sees_one_count_in_the_last_frame(kernels, pixel, value, fits):
    frames, markers = np.ones((130, 37), np.uint32), np.zeros(37, np.uint32)
    frames[:, 36] = markers[36] = 2**32 - 1
    frames[-1, pixel] = value
    for each in (kernels, ORACLE):
        with nullcontext() if fits else pytest.raises(DoesNotFitError), each.working():
            narrowed = on_host(each, each.recast(matrix_of(each, frames), 2, markers))
            assert np.array_equal(narrowed, np.where(markers, 0, frames))


@pytest.mark.parametrize("size", [1, 15, 16, 4099])
def test_comparing_sees_one_bit_anywhere(kernels, size):
    left = np.arange(size, dtype=np.uint8)
    with kernels.working():
        assert kernels.same_bytes([(kernels.upload(left), kernels.upload(left.copy()))])
        for position in {0, size // 2, size - 1}:
            right = left.copy()
            right[position] ^= 0x80
            assert not kernels.same_bytes([(kernels.upload(left), kernels.upload(right))])


@pytest.mark.parametrize("itemsize", [1, 4, 8])
def test_values_are_recast_both_ways(kernels, itemsize):
    values = np.random.default_rng(0).integers(0, 256 if itemsize == 1 else 65536, (131, 37), np.uint16)
    with kernels.working():
        other = kernels.recast(matrix_of(kernels, values), itemsize)
        assert np.array_equal(on_host(kernels, other), values)
        assert itemsize == 8 or np.array_equal(on_host(kernels, kernels.recast(other, 2)), values)
    values[-1, -1] = 256
    with pytest.raises(DoesNotFitError), kernels.working():
        kernels.recast(matrix_of(kernels, values), 1)


def test_only_a_stored_zero_becomes_the_marker(kernels):
    values, markers = np.array([[0, 0], [1, 1]], np.uint16), np.array([0, 2**32 - 1], np.uint32)
    with kernels.working():
        assert on_host(kernels, kernels.recast(matrix_of(kernels, values), 4, markers)).tolist() == [
            [0, 2**32 - 1],
            [1, 0],
        ]


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("columns", [None, np.array([23, 0, 0, 7, 9])])
def test_taking_rows_and_columns(kernels, dtype, columns):
    table = np.random.default_rng(0).integers(1, np.iinfo(dtype).max, (300, 24), dtype)
    rows, places = np.array([299, 5, 5, 0]), np.array([2, 0, 5, 3])
    expected = np.zeros((6, 24 if columns is None else 5), dtype)
    with kernels.working():
        into = matrix_of(kernels, expected.copy())
        kernels.take(matrix_of(kernels, table), rows, columns, into, places)
        expected[places] = table[rows] if columns is None else table[rows][:, columns]
        assert np.array_equal(on_host(kernels, into), expected)

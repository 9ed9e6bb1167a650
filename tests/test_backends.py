"""One contract for every backend: the same bytes as the reference, and no trust in damaged input."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from streams import dim_values, random_values, stored_chunks

from qem_dask.backends.base import Block, DamagedRunError, DoesNotFitError, Runs
from qem_dask.backends.choice import get_backend
from qem_dask.backends.decoder import blocks_of
from qem_dask.backends.reference import encode_stream, pack_run
from qem_dask.format import rans
from qem_dask.format.tiles import field_count
from qem_dask.sources.stored import PackedFrames

REFERENCE = get_backend("reference")
seeds = st.integers(0, 2**32)
frame_counts = st.sampled_from([1, 2, 3, 7, 100, 511, 512, 513, 1030])


def downloaded(backend, arrays):
    return [backend.download(array).copy() for array in arrays]


def uploaded_blocks(backend, runs, count, frames):
    return blocks_of(Runs(*map(backend.upload, runs)), count, range(frames), 512)


def test_the_examples_of_the_specification():
    values = [0, 1, 0, 2, 1, 0, 0, 40, 1, 0, 3, 1]
    assert encode_stream(values) == (48, bytes.fromhex("10 18 54 01 71 fb 01 ff 6e 28 00 4e"))
    assert encode_stream([0, 0, 5, 0, 0, 0, 128, 0]) == (252, bytes.fromhex("04 01 7f 03"))
    assert pack_run([5, 0, 7, 2]) == (3, bytes.fromhex("c5 05 00 00"))


def test_integer_thresholds_pick_the_row_of_the_logarithm_for_every_stream():
    for frames in range(1, 513):
        sums = np.arange(32 * frames + 1)
        rows = np.round(63 * np.log(np.maximum(sums / frames, 0.002) / 0.002) / np.log(16000))
        assert np.array_equal(rans.choose_rows(sums, frames), rows.clip(0, 63))


@settings(max_examples=40)
@given(seeds, frame_counts, st.sampled_from([1, 5, 31, 32, 33, 70]), st.sampled_from([31, 65535]))
@example(0, 512, 300, 31)
@example(1, 513, 257, 65535)
def test_streams_equal_the_reference_and_decode(backend, seed, frames, lanes, highest):
    values = random_values(seed, frames, lanes, highest)
    expected, expected_peaks = REFERENCE.encode_streams(values)
    chosen = np.random.default_rng(seed).permutation(lanes)[: lanes // 2 + 1]
    with backend.working(0):
        (streams,), peaks = backend.encode(backend.upload(values), None)
        blocks = uploaded_blocks(backend, expected, lanes, frames)
        decoded = backend.decode_streams(blocks), backend.decode_streams(blocks, chosen)
        found = [*downloaded(backend, [*streams, *decoded]), peaks]
    for array, wanted in zip(found, [*expected, values, values[:, chosen], expected_peaks], strict=True):
        assert np.array_equal(array, wanted)


@pytest.mark.parametrize("lanes", [1000, 16385, 16416])  # only the last is stored past the processor's cache
def test_dim_streams_decode(backend, lanes):
    values = dim_values(512, lanes)
    with backend.working(0):
        (streams,), _ = backend.encode(backend.upload(values), None)
        decoded = backend.download(backend.decode_streams(blocks_of(streams, lanes, range(512), 512)))
    assert np.array_equal(decoded, values)


@pytest.mark.parametrize("highest", range(1, 10))
def test_dim_streams_equal_the_reference(backend, highest):
    values = np.minimum(dim_values(512, 96), np.uint16(highest))
    with backend.working(0):
        found = downloaded(backend, backend.encode(backend.upload(values), None).runs[0])
    assert all(map(np.array_equal, found, REFERENCE.encode_streams(values)[0]))


def test_the_reference_decodes_what_it_encodes():
    values = random_values(0, 600, 40)
    blocks = uploaded_blocks(REFERENCE, REFERENCE.encode_streams(values)[0], 40, 600)
    assert np.array_equal(REFERENCE.decode_streams(blocks), values)


@settings(max_examples=30)
@given(seeds, frame_counts, st.sampled_from([(1, 1), (3, 5), (8, 8), (9, 17), (33, 7), (32, 65), (41, 70)]))
def test_sums_equal_the_reference_and_add_up(backend, seed, frames, detector):
    rng = np.random.default_rng(seed)
    highest = rng.choice([1, 2, 9, 65536])
    values = rng.integers(0, highest, (frames, detector[0] * detector[1]), np.uint16)
    valid = rng.random(detector) < 0.9
    expected, fields = REFERENCE.encode_sums(values, valid), field_count(detector)
    with backend.working(0):
        sums = backend.encode_sums(backend.upload(values), valid)
        totals = backend.total_fields(uploaded_blocks(backend, expected, fields, frames), np.arange(fields))
        *found, totals = downloaded(backend, [*sums, totals])
    assert all(map(np.array_equal, found, expected))
    assert np.array_equal(totals, 2 * values[:, valid.ravel()].sum(axis=1))  # both tilings cover it all


def decode_or_none(backend, runs, lanes, frames):
    with backend.working(0):
        try:
            blocks = [Block(Runs(*map(backend.upload, runs)), 0, lanes, 0, frames)]
            return backend.download(backend.decode_streams(blocks)).tolist()
        except DamagedRunError:
            return None


@pytest.mark.parametrize("values", [random_values(3, 90, 40), dim_values(90, 40)], ids=["mixed", "dim"])
def test_damaged_streams_get_the_verdict_of_the_reference(backend, values):
    rng, refused = np.random.default_rng(0), 0
    intact, _ = REFERENCE.encode_streams(values)
    for _ in range(300):
        runs = [array.copy() for array in intact]
        array = runs[rng.choice([0, 0, 1, 2])]
        array[rng.integers(array.size)] = rng.choice([rng.integers(256), rng.integers(252, 256)])
        expected = decode_or_none(REFERENCE, runs, 40, 90)
        assert decode_or_none(backend, runs, 40, 90) == expected
        refused += expected is None
    assert 50 < refused < 300


def unpack_or_none(backend, chunks, like, block_bytes):
    sizes = np.array([len(chunk) for chunk in chunks])
    data, rows = np.frombuffer(b"".join(chunks), np.uint8), np.arange(len(chunks))[::-1].copy()
    packed = PackedFrames(data, np.cumsum(sizes) - sizes, sizes, rows, block_bytes, LookupError)
    with backend.working(0):
        frames = backend.empty(like.shape, like.dtype)
        frames.fill(0x55)
        try:
            backend.unpack(packed, frames)
            return backend.download(frames)[::-1].tolist()
        except LookupError:
            return None


@settings(max_examples=60)
@given(
    seeds,
    st.sampled_from([np.uint8, np.uint16, np.uint32]),
    st.sampled_from([1, 7, 8, 9, 255, 576, 4096, 4103, 9216, 40_001]),
    st.sampled_from([0, 8, 72, 1024, 32768]),
)
def test_unpacking_equals_what_the_plugin_was_given(backend, seed, dtype, pixels, block_elements):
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
    assert unpack_or_none(backend, chunks, frames, block_bytes) == frames.tolist()


def test_damaged_chunks_get_the_verdict_of_the_reference(backend):
    rng, refused = np.random.default_rng(0), 0
    frames = rng.poisson(0.05, (2, 1003)).astype(np.uint16)
    intact = stored_chunks(frames, 256)
    assert unpack_or_none(REFERENCE, intact, frames, 512) == frames.tolist()
    for _ in range(400):
        chunk = bytearray(intact[1])
        chunk[rng.integers(len(chunk))] = rng.choice([0, 255, rng.integers(256)])
        chunks = [intact[0], bytes(chunk[: rng.choice([len(chunk), len(chunk), rng.integers(len(chunk))])])]
        expected = unpack_or_none(REFERENCE, chunks, frames, 512)
        assert unpack_or_none(backend, chunks, frames, 512) == expected
        refused += expected is None
    assert 100 < refused < 390


@pytest.mark.parametrize(
    ("pixel", "value", "fits"),
    [(0, 65535, True), (0, 65536, False), (0, 2**32 - 1, False), (36, 0, False), (36, 2**32 - 2, False)],
)
def test_narrowing_sees_one_count_in_the_last_frame(backend, pixel, value, fits):
    frames, markers = np.ones((130, 37), np.uint32), np.zeros(37, np.uint32)
    frames[:, 36] = markers[36] = 2**32 - 1
    frames[-1, pixel] = value
    for each in (backend, REFERENCE):
        with nullcontext() if fits else pytest.raises(DoesNotFitError), each.working(0):
            narrowed = each.download(each.narrow(each.upload(frames), markers))
            assert np.array_equal(narrowed, np.where(markers, 0, frames))


@pytest.mark.parametrize("lanes", [4096, 4099])
def test_reductions_are_exact_at_the_largest_values(backend, lanes):
    values = np.random.default_rng(0).integers(65000, 65536, (70, lanes), np.uint16)
    weights = np.stack([np.full(lanes, 32767), np.full(lanes, -32768), np.arange(lanes)])
    with backend.working(0):
        held = backend.upload(values)
        weighed, totals = downloaded(
            backend, [backend.weigh_frames(held, weights), backend.total_lanes(held)]
        )
    assert np.array_equal(weighed, values.astype(np.int64) @ weights.T)
    assert np.array_equal(totals, values.sum(axis=0, dtype=np.int64))


@pytest.mark.parametrize("size", [1, 15, 16, 4099])
def test_the_diff_sees_one_bit_anywhere(backend, size):
    left = np.arange(size, dtype=np.uint8)
    with backend.working(0):
        assert backend.same_bytes([(backend.upload(left), backend.upload(left.copy()))])
        for position in {0, size // 2, size - 1}:
            right = left.copy()
            right[position] ^= 0x80
            assert not backend.same_bytes([(backend.upload(left), backend.upload(right))])

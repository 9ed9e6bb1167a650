"""One contract for every device's sums: the oracle's results, for each type and each form of the counts."""

from functools import cache, partial

import numpy as np
import pytest
from kernel_calls import ORACLE, encoded_streams, matrix_of, uploaded_blocks
from streams import dim_values, random_values

from qem_dask.backends.choice import get_backend
from qem_dask.codecs.compact import fitted_tables
from qem_dask.codecs.kernels import Block, DamagedStreamError, DoesNotFitError, RaggedArray
from qem_dask.codecs.reductions import LARGEST_WEIGHT, Counts, Streams, Weights

TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
FORMS = ["dense", "standard", "compact"]
CPU = get_backend("cpu")._kernels


@cache
def lanes_of(dtype, frames, pixels):
    """Lanes of every kind: dim ones first, and floats that are no numbers in a few pixels."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        rng = np.random.default_rng(0)
        values = rng.normal(3, 100, (frames, pixels)).astype(dtype)
        values[:, : pixels // 3] = dim_values(frames, pixels // 3)
        values[:, -3::2] = rng.choice([np.nan, np.inf, -np.inf, -0.0, 1e-7, 5], values[:, -3::2].shape)
        values[:, pixels // 2] = np.nan
        return values.view(np.uint16)
    count, highest = pixels * max(dtype.itemsize // 2, 1), 255 if dtype.itemsize == 1 else 65535
    lanes = random_values(frames, frames, count, highest)
    lanes[:, : count // 2] = dim_values(frames, count // 2).clip(0, highest)
    return lanes


def streams_of(kernels, lanes, form, wanted=None, change=lambda ragged: None):
    frames, count = lanes.shape
    if form == "standard":
        ragged = encoded_streams(CPU, lanes)[0]
        change(ragged)
        blocks, step = uploaded_blocks(kernels, ragged, count, frames), kernels.decode_streams
    else:
        statistics = CPU.measure_lanes(matrix_of(CPU, lanes))
        tables = fitted_tables(statistics.histograms)[0]
        payload, lengths = CPU.encode_compact(matrix_of(CPU, lanes), statistics, tables)
        ragged = RaggedArray(payload, np.cumsum([0, *lengths]).astype("<u4"), statistics.choices)
        change(ragged)
        arrays = RaggedArray(*map(kernels.upload, ragged))
        blocks, step = [Block(arrays, 0, count, 0, frames, kernels.upload(tables))], kernels.decode_compact

    def decode():
        values = kernels.new_matrix(frames, count if wanted is None else wanted.size)
        step(blocks, wanted, values)
        return values

    return Streams(blocks, wanted, frames, decode)


def counts_of(kernels, form, dtype, lanes, pixels=None, cut=None):
    """Some pixels of the lanes, in two batches if there is a `cut`."""
    width = max(np.dtype(dtype).itemsize // 2, 1)
    wanted = None if pixels is None else (pixels[:, None] * width + np.arange(width)).ravel()
    parts = [lanes[:cut], lanes[cut:]] if cut else [lanes]
    if form == "dense":
        batches = (matrix_of(kernels, part if wanted is None else part[:, wanted].copy()) for part in parts)
    else:
        batches = (streams_of(kernels, part, form, wanted) for part in parts)
    count = lanes.shape[1] // width if pixels is None else pixels.size
    return Counts(np.dtype(dtype), len(lanes), count, batches)


def check(kernels, form, operand, method, *arguments):
    expected = getattr(ORACLE, method)(counts_of(ORACLE, "dense", *operand), *arguments)
    with kernels.working():
        found = getattr(kernels, method)(counts_of(kernels, form, *operand), *arguments)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-8)
    else:
        np.testing.assert_array_equal(found, expected)


def weights_for(dtype, sets, pixels):
    """A set of extremes, one of a few pixels, one without the last pixels, and then masks."""
    rng = np.random.default_rng(sets)
    rows = rng.integers(0, 2, (sets, pixels))
    rows[:1] = rng.choice([-LARGEST_WEIGHT, LARGEST_WEIGHT, 77], pixels)
    rows[1:2, 5:] = 0
    rows[2:3, pixels // 2 :] = 0
    return Weights(rows * 0.37 if dtype[0] == "f" else rows.astype(np.int16))


def check_every_sum(kernels, form, operand, pixels, sets):
    dtype = operand[0]
    edges = np.sort(np.random.default_rng(0).integers(0, pixels + 1, 9).repeat([1, 1, 2, 1, 1, 1, 1, 1, 1]))
    origin = np.linspace(-5, 5, pixels) if dtype[0] == "f" else None
    check(kernels, form, operand, "sum_weighted", weights_for(dtype, sets, pixels))
    check(kernels, form, operand, "sum_segments", edges)
    check(kernels, form, operand, "sum_frames", False)
    check(kernels, form, operand, "sum_frames", True, origin)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_gives_the_sums_of_the_oracle(kernels, dtype, form):
    check_every_sum(kernels, form, (dtype, lanes_of(dtype, 45, 301), None, 11), 301, sets=7)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
@pytest.mark.parametrize(("frames", "chosen", "sets"), [(1, 70, 1), (515, 33, 3), (1030, 1, 2), (17, 65, 70)])
def test_chosen_pixels_and_awkward_sizes(kernels, dtype, form, frames, chosen, sets):
    pixels = np.random.default_rng(0).permutation(70)[:chosen]
    check_every_sum(kernels, form, (dtype, lanes_of(dtype, frames, 70), pixels), chosen, sets)


@pytest.mark.parametrize("highest", [1, 255, 256, 32767, 32768, 65535])
@pytest.mark.parametrize("weight", [1, 127, 128, LARGEST_WEIGHT, -LARGEST_WEIGHT])
def test_the_largest_sums_are_exact(kernels, highest, weight):
    lanes = np.full((9, 1100), highest, np.uint16)
    weights = Weights(np.full((4, 1100), weight, np.int16))
    check(kernels, "standard", ("u2", lanes), "sum_weighted", weights)
    check(kernels, "dense", ("u2", lanes.reshape(1100, 9).repeat(2, axis=0)), "sum_frames", True)


@pytest.mark.parametrize("pixels", [0, 40])
def test_weighted_sums_are_added_to_a_start(kernels, pixels):
    operand = ("u2", lanes_of("u2", 45, 301), np.arange(pixels))
    weights, start = weights_for("u2", 3, pixels), np.arange(3 * 45).reshape(1, 3, 45) - 2**40
    expected = start + (operand[1][:, :pixels].astype(np.int64) @ weights.rows.T).T
    with kernels.working():
        found = kernels.sum_weighted(
            counts_of(kernels, "standard", *operand), weights, kernels.upload(start.copy())
        )
    np.testing.assert_array_equal(found, expected)


SUMS = {
    "weighted": lambda kernels, counts: kernels.sum_weighted(counts, Weights(np.ones((2, 70), np.int16))),
    "segments": lambda kernels, counts: kernels.sum_segments(counts, np.array([0, 9, 70])),
    "frames": lambda kernels, counts: kernels.sum_frames(counts, False),
}


def shorten_last_stream(ragged):
    ragged.boundaries.view("<u4")[-1] -= 3


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("form", ["standard", "compact"])
def test_a_malformed_stream_and_a_count_beyond_its_type_are_refused(kernels, form, name):
    lanes = np.random.default_rng(0).poisson(2, (100, 70)).astype(np.uint16)
    lanes[50, 40] = 256
    streams = partial(streams_of, kernels, lanes, form)
    with pytest.raises(DamagedStreamError), kernels.working():
        SUMS[name](kernels, Counts(np.dtype("u2"), 100, 70, [streams(change=shorten_last_stream)]))

    def as_bytes():
        each = streams()
        yield each._replace(decode=lambda: kernels.recast(kernels.recast(each.decode(), 1), 2))

    with pytest.raises(DoesNotFitError), kernels.working():
        SUMS[name](kernels, Counts(np.dtype("u1"), 100, 70, as_bytes()))

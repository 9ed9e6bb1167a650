"""A device may keep its work from one chunk for the next. Nothing of the first may show in the second."""

from dataclasses import replace

import numpy as np
import pytest
from streams import stored_chunks

from qem_dask.backends.choice import get_backend
from qem_dask.backends.frames import RawFrames
from qem_dask.codecs.base import Encoding, codec_for
from qem_dask.codecs.kernels import DoesNotFitError, PackedFrames

FRAMES, DETECTOR = 24, (8, 12)
PIXELS = DETECTOR[0] * DETECTOR[1]


class DamageError(Exception):
    pass


def counts_of(seed, dtype):
    """Random bytes, so that the chunks of every seed have about one size."""
    return np.random.default_rng(seed).integers(0, 256, (FRAMES, PIXELS)).astype(dtype)


def encoding_of(dtype, codec="standard", detector=DETECTOR):
    stored = np.dtype(np.uint8 if dtype == np.uint8 else np.uint16)
    shape, valid = (1, FRAMES, *detector), np.ones(detector, bool)
    return Encoding(codec_for(codec, stored, PIXELS), shape, np.dtype(dtype), stored, valid)


def packed(counts, cut=0, damaged=None):
    """Compress frames, as two shards if there is a `cut`."""
    chunks = stored_chunks(counts, 32)
    if damaged is not None:
        chunks[damaged] = chunks[damaged][:-1]

    def piece(rows):
        data = np.frombuffer(b"".join(chunks[row] for row in rows), np.uint8)
        sizes = np.array([len(chunks[row]) for row in rows], np.int64)
        layout = (np.cumsum(sizes) - sizes, sizes, rows, 32 * counts.itemsize)
        return PackedFrames(data, *layout, lambda index: DamageError(int(rows[index])))

    pieces = [piece(rows) for rows in np.split(np.arange(FRAMES, dtype=np.int64), [cut]) if rows.size]
    return RawFrames(range(FRAMES), PIXELS, counts.dtype, None, pieces)


def assert_encodes(backend, encoding, counts, cut=0):
    dense = RawFrames(range(FRAMES), PIXELS, counts.dtype, counts)
    expected = get_backend("cpu").encode(encoding, dense)
    found = backend.encode(encoding, packed(counts, cut))
    assert (found.data.tobytes(), found.statistics) == (expected.data.tobytes(), expected.statistics)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_counts_shards_masks_shapes_and_codecs_may_change(backend, dtype):
    plain = encoding_of(dtype)
    masked = replace(plain, valid=np.arange(PIXELS).reshape(DETECTOR) % 5 > 0)
    turned, compact = encoding_of(dtype, detector=DETECTOR[::-1]), encoding_of(dtype, "compact")
    for seed, encoding in enumerate(
        [plain, plain, plain, masked, masked, plain, turned, compact, compact, plain]
    ):
        assert_encodes(backend, encoding, counts_of(seed, dtype), cut=seed % 3 * 7)


def test_damage_is_found_in_a_later_chunk_and_not_in_the_one_after(backend):
    encoding = encoding_of(np.uint16)
    for frame in (3, 10, FRAMES - 1):
        assert_encodes(backend, encoding, counts_of(frame, np.uint16))
        with pytest.raises(DamageError) as caught:
            backend.encode(encoding, packed(counts_of(0, np.uint16), cut=10, damaged=frame))
        assert caught.value.args == (frame,)


def test_a_later_chunk_must_fit_and_have_its_markers(backend):
    plain = encoding_of(np.uint32)
    marked, counts = replace(plain, marker_pixels=np.array([5])), counts_of(0, np.uint32)
    with_markers = np.where(np.arange(PIXELS) == 5, np.uint32(2**32 - 1), counts)
    for encoding, fitting, other in [(plain, counts, with_markers), (marked, with_markers, counts)] * 2:
        assert_encodes(backend, encoding, fitting)
        with pytest.raises(DoesNotFitError):
            backend.encode(encoding, packed(other))

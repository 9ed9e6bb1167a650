"""Verifying while writing: it is early, it reads storage, and it misses nothing."""

import os
import sys
import threading

import faults
import numpy as np
import pytest
from acquisitions import names_in, poisson, write_acquisition
from qem_files import body_of, flip_bit

import qem_dask
from qem_dask.codecs.base import checksum
from qem_dask.format import envelope
from qem_dask.pipeline import behind, convert, partial, verify
from qem_dask.pipeline.partial import PartialFile
from qem_dask.pipeline.plan import Plan
from qem_dask.pipeline.sink import Sink
from qem_dask.sources.qem import BodyReader
from qem_dask.support import system

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows what its page cache holds")
DATA = poisson((12, 512, 12, 12))


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    return write_acquisition(tmp_path_factory.mktemp("source"), DATA, 2000)


@pytest.fixture(autouse=True)
def any_file_system(monkeypatch):
    """Small stretches may not leave the cache, where the system keeps it in larger pieces."""
    monkeypatch.setattr(system, "cached_pages", lambda *_: np.zeros(1, bool))
    monkeypatch.setattr(system, "is_in_memory", lambda _: False)


def test_checking_begins_before_the_seal_and_covers_every_byte_after_dropping_it(
    master, output, monkeypatch, backend_name
):
    dropped, read, checked, fill, seal = [], [], threading.Event(), BodyReader._fill, Sink.seal

    def noting(self, data, offset):
        places = np.arange(offset, offset + data.size) + self.body_offset
        assert np.any([(places >= start) & (places < start + size) for start, size in dropped], axis=0).all()
        read.append(places)
        checked.set()
        fill(self, data, offset)

    monkeypatch.setattr(system, "drop_cached", lambda _, *stretch: dropped.append(stretch))
    monkeypatch.setattr(BodyReader, "_fill", noting)
    monkeypatch.setattr(Sink, "seal", lambda *given: checked.wait(faults.DEADLINE) and seal(*given))
    monkeypatch.setattr(verify, "compare_counts", None)
    report = qem_dask.convert(master, output, verify=True, backend=backend_name)
    assert (report.verified, report.counts_compared) == (True, DATA.size)
    times = np.bincount(np.concatenate(read), minlength=report.output_bytes)
    assert set(times[times.nonzero()[0][0] :]) == {2}  # for its chunk, and for its block's SHA-256


@pytest.mark.parametrize("chunk", [0, 3, 11])
def test_a_byte_that_storage_has_wrong(master, output, monkeypatch, chunk):
    append, calls = PartialFile.append, iter(range(99))

    def faulty(self, data, offset):
        wrong = data.copy()
        wrong[9] ^= next(calls) == chunk
        return append(self, wrong, offset)

    monkeypatch.setattr(PartialFile, "append", faulty)
    with pytest.raises(qem_dask.DamagedFileError, match=r"scan\.qem is damaged"):
        qem_dask.convert(master, output, verify=True)
    assert names_in(output.parent) == []


def lag_until_sealed(monkeypatch, chunks, then=lambda sink: None):
    """The checks hear of so many chunks only once the header is there."""
    sealed, seal, counts = threading.Event(), Sink.seal, iter([chunks, None])

    def sealing(sink, header):
        path = seal(sink, header)
        then(sink)
        sealed.set()
        return path

    monkeypatch.setattr(Sink, "seal", sealing)
    monkeypatch.setattr(
        behind.ReadBehind, "_latest_count", lambda _: sealed.wait(faults.DEADLINE) and next(counts)
    )


def test_a_wrong_byte_found_after_the_seal_blames_the_new_file(master, output, monkeypatch):
    output.write_bytes(b"an older file")
    lag_until_sealed(
        monkeypatch,
        8,
        lambda sink: flip_bit(sink.target.path, sink.target.body_offset + sink.chunks[1].offset),
    )
    with pytest.raises(
        qem_dask.DamagedFileError, match=r"^The new .*scan\.qem is damaged.*not kept"
    ) as raised:
        qem_dask.convert(master, output, verify=True, overwrite=True)
    assert "repair" not in str(raised.value)
    assert (names_in(output.parent), output.read_bytes()) == (["scan.qem"], b"an older file")


def test_a_chunk_that_ends_with_a_segment_and_a_page(output, monkeypatch):
    data = poisson((3, 512, 8, 8))
    half, odd = divmod(len(body_of(qem_dask.convert(data, output).output)), 2)
    assert not odd
    monkeypatch.setattr(envelope, "SEGMENT_BYTES", half)
    monkeypatch.setattr(partial, "_FOLIO_BYTES", 1)
    lag_until_sealed(monkeypatch, 3)
    assert qem_dask.convert(data, output, verify=True, overwrite=True).counts_compared == data.size


@pytest.mark.parametrize(
    ("cached", "is_evicted"), [([[]], True), ([[3], []], True), ([[0], [1]], True), ([[9], [9]], False)]
)
def test_every_page_must_leave_the_cache_if_need_be_after_a_sync(tmp_path, monkeypatch, cached, is_evicted):
    steps, path = [], tmp_path / "file"
    path.write_bytes(bytes(40960))
    monkeypatch.setattr(system, "cached_pages", lambda *_: np.isin(range(10), cached[steps.count("sync")]))
    monkeypatch.setattr(system, "sync_file", lambda *_: steps.append("sync"))
    monkeypatch.setattr(system, "drop_cached", lambda *_: steps.append("drop"))
    assert partial.evict(path, range(40960)) is is_evicted
    assert steps == ["drop", "sync", "drop"][: 2 * len(cached) - 1]


def test_a_count_that_was_encoded_wrongly_in_an_early_chunk(master, output, monkeypatch):
    encode = convert._encode_chunk

    def faulty(backend, span, frames, length):
        chunk = encode(backend, span, frames, length)
        if frames.start != 512:
            return chunk
        other = encode(backend, span, range(513, 1025), length)
        return other._replace(first=512, checksum=checksum(other.data))

    monkeypatch.setattr(convert, "_encode_chunk", faulty)
    with pytest.raises(qem_dask.MismatchError, match=r"at \(1, 0, "):
        qem_dask.convert(master, output, verify=True, backend="cpu")


def test_a_header_that_harms_the_first_chunk(master, output, monkeypatch):
    seal = Sink.seal
    monkeypatch.setattr(Sink, "seal", lambda self, header: seal(self, header + b"\xff" * 9))
    with pytest.raises(qem_dask.DamagedFileError):
        qem_dask.convert(master, output, verify=True)


def test_a_header_that_says_other_than_what_was_checked(master, output, monkeypatch):
    envelope = Plan.envelope

    def faulty(self, body):
        return envelope(self, type(body)(body.chunks, body.checksums, ["0" * 64, *body.digests[1:]]))

    monkeypatch.setattr(Plan, "envelope", faulty)
    with pytest.raises(qem_dask.DamagedFileError, match="fail their checksum"):
        qem_dask.convert(master, output, verify=True)


def test_a_failed_sync_publishes_nothing(master, output, monkeypatch):
    def failing(descriptor):
        raise OSError(5, os.strerror(5))

    monkeypatch.setattr(system, "sync_file", failing)
    with pytest.raises(qem_dask.OutputError, match="syncing"):
        qem_dask.convert(master, output, verify=True)
    assert names_in(output.parent) == []


def test_a_cache_that_keeps_a_stretch_leaves_it_all_to_the_end(master, output, monkeypatch):
    verdicts, compare, passes = iter([True, False]), verify.compare_counts, []
    monkeypatch.setattr(behind, "evict", lambda *_: next(verdicts, True))
    monkeypatch.setattr(verify, "compare_counts", lambda *given: passes.append(1) or compare(*given))
    assert (qem_dask.convert(master, output, verify=True).counts_compared, passes) == (DATA.size, [1])


def test_starting_over_in_a_wider_codec(tmp_path, output):
    data = DATA.astype(np.uint32)
    data[-1, -1, 0, 0] = 2**20
    report = qem_dask.convert(data, output, verify=True)
    assert (report.codec, report.counts_compared) == ("typed-lanes", DATA.size)

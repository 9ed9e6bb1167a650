"""The byte ranges of a .qem that can each be checked alone, and reading from a disk that may fail."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from qem_dask.errors import DamagedFileError, damaged
from qem_dask.format import envelope
from qem_dask.format.header import Header
from qem_dask.storage.files import opened_for_reading
from qem_dask.storage.system import read_into
from qem_dask.storage.urls import Url
from qem_dask.util.memory import MIB, Bytes, plain_bytes, split_range
from qem_dask.util.text import positions_text
from qem_dask.util.threads import Background, usable_cores

SECTOR_BYTES = 4096
_XXH3_DIGITS = 16
_READ_BYTES = 2 * MIB  # they stay in the processor's cache while they are hashed
_FEWEST_READERS, _MOST_READERS = 8, 16  # while some compute, the others keep the disk busy


class ChecksummedRange(NamedTuple):
    """A chunk with the padding after it or, in another program's file, a segment."""

    place: range  # in the file
    hashed: int  # the bytes before the padding
    digest: str
    frames: range

    def is_valid(self, parts: Iterable[Bytes]) -> bool:
        hasher = xxhash.xxh3_64() if len(self.digest) == _XXH3_DIGITS else hashlib.sha256()
        left, is_padded = self.hashed, True
        for part in parts:
            hasher.update(part[:left].data)
            is_padded &= not any(part[left:].data)
            left = max(left - part.size, 0)
        return is_padded and hasher.hexdigest() == self.digest


def checksummed_ranges(header: Header) -> list[ChecksummedRange]:
    """List the checksummed ranges of a file. Together they cover its body."""
    start, chunks, edges = header.body_offset, header.chunks, [chunk.offset for chunk in header.chunks]
    if header.extension:
        stops, checksums = [*edges[1:], header.body_bytes], header.extension.chunk_checksums
        return [
            ChecksummedRange(
                range(start + chunk.offset, start + stop), chunk.size, checksum, chunk.frame_range
            )
            for chunk, stop, checksum in zip(chunks, stops, checksums, strict=True)
        ]
    ranges = []
    for number, digest in enumerate(header.digests):
        segment = envelope.segment_range(number, header.body_bytes)
        first, last = (chunks[bisect_right(edges, segment[end]) - 1] for end in (0, -1))
        frames = range(first.first, last.frame_range.stop)
        ranges.append(
            ChecksummedRange(range(start + segment.start, start + segment.stop), len(segment), digest, frames)
        )
    return ranges


def damaged_ranges(
    path: Path | Url,
    header: Header,
    advance: Callable[[int], None],
    take: Callable[[Bytes, int], None] = lambda data, offset: None,
) -> list[ChecksummedRange]:
    """Read the body once, and list the ranges that fail their checksums.

    Several threads lend `take` the bytes as they are read.
    """

    def parts_of(checked: ChecksummedRange) -> Iterator[Bytes]:
        buffer = plain_bytes(min(len(checked.place), _READ_BYTES))
        with _filling_from(path) as fill:
            for part in cut_at_multiples(checked.place, _READ_BYTES):
                fill(data := buffer[: len(part)], part.start)
                take(data, part.start)
                yield data

    ranges, failed = checksummed_ranges(header), []
    readers = Background("check", min(max(usable_cores(), _FEWEST_READERS), _MOST_READERS))
    try:
        verdicts = [readers.start(partial(each.is_valid, parts_of(each))) for each in ranges]
        for checked, verdict in zip(ranges, verdicts, strict=True):
            if not verdict.result():
                failed.append(checked)
            advance(len(checked.frames))
    finally:
        readers.stop()
    return failed


def joined_runs(parts: Iterable[range]) -> list[range]:
    """Join the rising ranges that touch."""
    runs: list[range] = []
    for part in parts:
        start = runs.pop().start if runs and runs[-1].stop >= part.start else part.start
        runs.append(range(start, part.stop))
    return runs


def unreadable(name: object, header: Header, ranges: Iterable[ChecksummedRange]) -> DamagedFileError:
    """Make the error that names the scan positions of damaged ranges."""
    lost = positions_text(joined_runs(each.frames for each in ranges), header.encoding.shape)
    return damaged(name, f"{lost} cannot be read")


def read_leniently(path: Path | Url, place: range) -> Bytes:
    """Read a range. On a disk, zeros stand for what is missing and for sectors that give a read error."""
    data = np.zeros(len(place), np.uint8)
    with _filling_from(path) as fill:
        fill(data, place.start)
    return data


@contextmanager
def _filling_from(path: Path | Url) -> Iterator[Callable[[Bytes, int], None]]:
    if isinstance(path, Url):  # a fault of the network is no damage
        yield lambda data, offset: path.read_into(data.data, offset)
    else:
        with opened_for_reading(path) as descriptor:
            yield partial(fill_leniently, descriptor)


def fill_leniently(descriptor: int, data: Bytes, offset: int) -> None:
    with suppress(OSError):
        data[read_into(descriptor, data, offset) :] = 0
        return
    data[:] = 0
    for sector in cut_at_multiples(range(offset, offset + data.size), SECTOR_BYTES):
        with suppress(OSError):
            read_into(descriptor, data[sector.start - offset : sector.stop - offset], sector.start)


def cut_at_multiples(whole: range, length: int) -> list[range]:
    parts = split_range(range(whole.start - whole.start % length, whole.stop), length) if whole else []
    return [range(max(part.start, whole.start), part.stop) for part in parts]

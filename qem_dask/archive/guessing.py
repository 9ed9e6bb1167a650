"""Repairing without parity: trying the likely bytes until a checksum holds."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from qem_dask.format.envelope import MAGIC, PREFIX
from qem_dask.util.memory import GIB, KIB, Bytes, runs_in
from qem_dask.verification.checksums import cut_at_multiples

_CELL_BYTES = 16  # versions are compared in cells of this size
_SMALLEST_SECTOR = 512
_MOST_TRIALS = 4096
_MOST_BYTES_TRIED = 32 * GIB
_LONGEST_SEARCHED_HEADER = 128 * KIB  # the time grows with its square, to about a minute
_NEAR = 256  # a JSON parser fails within so many bytes of a wrong one
_DIGEST = slice(PREFIX.size - 32, PREFIX.size)
_CHANCE_MATCHES = 8  # bytes that two unrelated digests never share


class _Conflict(NamedTuple):
    """A place in which versions differ, and what each of them has there."""

    certainty: tuple[int, float]
    place: slice
    candidates: list[Bytes]  # the likeliest first


def merge_versions(versions: Sequence[Bytes], offset: int, is_valid: Callable[[Bytes], bool]) -> Bytes | None:
    """Find a mix of damaged versions of the bytes at `offset` that is valid. Return None if none is found."""
    if len(versions) < 2:
        return None
    size = versions[0].size
    lead = offset % _CELL_BYTES
    differs = np.zeros(lead + size + -(lead + size) % _CELL_BYTES, bool)
    for other in versions[1:]:
        differs[lead : lead + size] |= other != versions[0]
    cells = runs_in(
        np.asarray(differs.reshape(-1, _CELL_BYTES).any(axis=1)), offset // _CELL_BYTES, most=size
    )
    runs = [range(max(run.start * _CELL_BYTES, offset), run.stop * _CELL_BYTES) for run in cells]
    # One copy's damage may end where another's begins.
    sectors = [part for run in runs for part in cut_at_multiples(run, _SMALLEST_SECTOR)]
    for places in (runs, sectors) if sectors != runs else (runs,):
        conflicts = [
            _conflict_at(versions, slice(each.start - offset, each.stop - offset)) for each in places
        ]
        conflicts.sort(key=lambda conflict: conflict.certainty, reverse=True)
        trial = versions[0].copy()
        doubtful = conflicts[-_MOST_TRIALS.bit_length() :]
        for conflict in conflicts:
            trial[conflict.place] = conflict.candidates[0]
        choices = product(*(conflict.candidates for conflict in doubtful))
        for candidates in islice(choices, min(_MOST_TRIALS, _MOST_BYTES_TRIED // size)):
            for conflict, candidate in zip(doubtful, candidates, strict=True):
                trial[conflict.place] = candidate
            if is_valid(trial):
                return trial
    return None


def _conflict_at(versions: Sequence[Bytes], place: slice) -> _Conflict:
    """Rank what the versions have at a place. Damage is often one value repeated, and seldom shared."""
    votes = Counter(version[place].tobytes() for version in versions)
    ranked = sorted(((count, _variety(content), content) for content, count in votes.items()), reverse=True)
    first, second = ranked[0], ranked[min(1, len(ranked) - 1)]
    lead = first[0] - second[0] if first[1] > 0 else 0  # two copies may be blank in one place
    candidates = [np.frombuffer(content, np.uint8) for *_, content in ranked]
    return _Conflict((lead, abs(first[1] - second[1])), place, candidates)


def _variety(content: bytes) -> float:
    """Score how varied some bytes are. One repeated value scores below 0."""
    commonest = int(np.bincount(np.frombuffer(content, np.uint8)).max())
    if commonest < len(content):
        return 1 - commonest / len(content)
    return {ord(" "): -0.1, 0: -0.2}.get(content[0], -1)  # a valid file repeats only spaces and zeros


def with_new_prefix(head: bytes) -> bytes:
    """Return a head with its prefix computed again from the text of the header."""
    text = head[PREFIX.size :]
    return PREFIX.pack(MAGIC, len(text), len(head), hashlib.sha256(text).digest()) + text


def with_a_bit_flipped(head: bytes) -> bytes:
    """Repair a head with damage in its prefix alone, or in one bit of its text. Otherwise return no bytes."""
    renewed = with_new_prefix(head)
    if _shared_bytes(head[_DIGEST], renewed[_DIGEST]) > _CHANCE_MATCHES:
        return renewed
    text = head[PREFIX.size :]
    before = hashlib.sha256()
    done = 0
    for at in _suspect_offsets(text):
        before.update(text[done:at])
        done = at
        rest = memoryview(text)[at + 1 :]
        for byte in (bytes([text[at] ^ 1 << bit]) for bit in range(8)):
            hasher = before.copy()
            hasher.update(byte)
            hasher.update(rest)
            if hasher.digest() == head[_DIGEST]:
                return with_new_prefix(head[: PREFIX.size + at] + byte + rest)
    return b""


def _suspect_offsets(text: bytes) -> Iterable[int]:
    """List the offsets in a header's text at which a flipped bit is worth looking for."""
    try:
        json.loads(text.decode())
    except UnicodeDecodeError as error:
        at = error.start
    except json.JSONDecodeError as error:
        at = len(error.doc[: error.pos].encode())
    except (ValueError, RecursionError):
        return ()
    else:
        return range(len(text.rstrip(b" ")) + 1)[: len(text)] if len(text) <= _LONGEST_SEARCHED_HEADER else ()
    return range(max(at - _NEAR, 0), min(at + _NEAR, len(text)))


def is_other_version(damaged: bytes, head: bytes) -> bool:
    """Tell whether a damaged file's first bytes show that the valid `head` is not the file's own."""
    looks_whole = damaged.startswith(MAGIC) and damaged[PREFIX.size :].startswith(b'{"')
    has_other_digest = _shared_bytes(damaged[_DIGEST], head[_DIGEST]) <= _CHANCE_MATCHES
    has_other_text = not damaged[PREFIX.size :].startswith(head[PREFIX.size :])
    was_amended_since = damaged.count(b'{"date":"') > head.count(b'{"date":"')
    return was_amended_since or (looks_whole and has_other_digest and has_other_text)


def _shared_bytes(first: bytes, second: bytes) -> int:
    return sum(one == other for one, other in zip(first, second, strict=True))

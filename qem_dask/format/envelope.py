"""The 56 bytes that open a file, and the JSON header that they frame."""

import hashlib
import struct
from typing import BinaryIO

from qem_dask.util.fields import Json, parse_object, require, serialise

MAGIC = b"QEMDATA1"
PREFIX = struct.Struct("<8sQQ32s")
LARGEST_HEADER = 16 * 2**20
SEGMENT_BYTES = 64 * 2**20  # the header has a SHA-256 for each segment of the body


def segment_count(body_bytes: int) -> int:
    return -(-body_bytes // SEGMENT_BYTES)


def segment_range(segment: int, body_bytes: int) -> range:
    return range(segment * SEGMENT_BYTES, min((segment + 1) * SEGMENT_BYTES, body_bytes))


def pack_envelope(document: Json, body_offset: int) -> bytes:
    """Everything before the body, padded with spaces to reach `body_offset`."""
    room = body_offset - PREFIX.size
    header = serialise(document).ljust(room)
    if len(header) > room:
        raise AssertionError(f"a header of {len(header)} bytes outgrew the {room} reserved for it")
    return PREFIX.pack(MAGIC, room, body_offset, hashlib.sha256(header).digest()) + header


def read_envelope(file: BinaryIO) -> tuple[Json, int]:
    """The header and the position of the body."""
    prefix = file.read(PREFIX.size)
    require(prefix.startswith(MAGIC), f"it does not begin with {MAGIC.decode()}")
    require(len(prefix) == PREFIX.size, "it ends before its header")
    _, length, body_offset, digest = PREFIX.unpack(prefix)
    require(1 <= length <= LARGEST_HEADER, f"its header claims {length:,} bytes")
    require(body_offset == PREFIX.size + length, "its body does not start where its header ends")
    header = file.read(length)
    require(len(header) == length, "it ends inside its header")
    found = hashlib.sha256(header).digest()
    require(found == digest, f"its header has SHA-256 {found.hex()}, not the recorded {digest.hex()}")
    return parse_object(header, "the header"), body_offset

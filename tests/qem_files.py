"""Taking a .qem apart and putting it together again, without the package's own code."""

import hashlib
import json
import struct


def split(path):
    content = path.read_bytes()
    _, length, start = struct.unpack_from("<8sQQ", content)
    return json.loads(content[56 : 56 + length]), bytearray(content[start:])


def header_of(path):
    return split(path)[0]


def body_of(path):
    return bytes(split(path)[1])


def join(path, header, body):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    prefix = struct.pack("<8sQQ32s", b"QEMDATA1", len(text), 56 + len(text), hashlib.sha256(text).digest())
    path.write_bytes(prefix + text + body)
    return path


def rehash(path, header, body, block_bytes=64 * 2**20):
    """Write a changed body with right checksums, as another program would. Our extension goes stale."""
    blocks = (body[at : at + block_bytes] for at in range(0, len(body), block_bytes))
    return join(path, header | {"sha256": [hashlib.sha256(block).hexdigest() for block in blocks]}, body)


def flip_bit(path, position):
    """A negative position counts from the end of the file."""
    content = bytearray(path.read_bytes())
    content[position] ^= 0x10
    path.write_bytes(content)


def body_offset(path):
    return struct.unpack_from("<Q", path.read_bytes(), 16)[0]

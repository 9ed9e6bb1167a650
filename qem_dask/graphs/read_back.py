"""Hashing a body that several hosts wrote, without blessing a write that was lost."""

from typing import NamedTuple

import numpy as np

from qem_dask.backends.base import Backend
from qem_dask.backends.encoder import checksum
from qem_dask.errors import OutputError
from qem_dask.format import envelope
from qem_dask.format.codecs import Chunk
from qem_dask.graphs import tasks
from qem_dask.sink.ledger import Ledger
from qem_dask.timeline import Timeline


class HashBlock(NamedTuple):
    extent: range
    chunks: list[tuple[Chunk, str]]  # those that begin in it, with their encoders' checksums


def hash_blocks(ledger: Ledger) -> list[HashBlock]:
    count = envelope.hash_block_count(ledger.size)
    blocks = [HashBlock(envelope.hash_block_range(block, ledger.size), []) for block in range(count)]
    for chunk, expected in zip(ledger.chunks, ledger.checksums, strict=True):
        blocks[chunk.offset // envelope.HASH_BLOCK_BYTES].chunks.append((chunk, expected))
    return blocks


def checked_digest(backend: Backend, timeline: Timeline, target: tasks.Target, block: HashBlock) -> str:
    with timeline.stage("hash"), target.opened() as file:
        for chunk, expected in block.chunks:
            data = np.empty(chunk.size, np.uint8)
            if file.read(data, target.body_offset + chunk.offset) < data.size or checksum(data) != expected:
                raise OutputError(
                    f"Cannot write {target.output.path}: the bytes of {chunk} did not read back as written. "
                    "Its file system may lose writes from several hosts. Convert again with one writer."
                )
    return tasks.hash_written(backend, timeline, target, block.extent)

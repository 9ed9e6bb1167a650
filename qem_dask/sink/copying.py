"""Writing chunks that are encoded already as a new file."""

from collections.abc import Callable, Sequence

from qem_dask.backends.encoder import EncodedChunk, Survey, checksum
from qem_dask.errors import OutputError
from qem_dask.format.codecs import Chunk
from qem_dask.format.document import LATEST_BODY_OFFSET, Description, body_offset_for, compose_document
from qem_dask.format.encoding import Encoding
from qem_dask.format.envelope import pack_envelope
from qem_dask.memory import Bytes
from qem_dask.sink.draft import Draft
from qem_dask.sink.ledger import Ledger
from qem_dask.sink.output import Output
from qem_dask.sink.pipeline import Sink
from qem_dask.text import warn_user
from qem_dask.timeline import Timeline


def write_copy(
    output: Output,
    description: Description,
    encoding: Encoding,
    chunks: Sequence[Chunk],
    read: Callable[[int], Bytes],
) -> None:
    body_offset = fitting(body_offset_for(description, encoding, chunks), output)
    output.check_space(body_offset + chunks[-1].stop)
    with Draft(output, None, warn_user) as draft:
        with Sink(Ledger(encoding.codec), Timeline()) as sink:
            for _ in draft.begin(encoding, body_offset):
                raise AssertionError("a copy is never resumed")
            for index, (first, frames, arrays) in enumerate(chunks):
                data, sizes = read(index), tuple(array.size for array in arrays)
                sink.append(EncodedChunk(first, frames, data, sizes, Survey(), checksum(data)), draft.store)
            body = sink.finish()
        draft.seal(pack_envelope(compose_document(description, encoding, body), body_offset))
        draft.publish()


def fitting(body_offset: int, output: Output) -> int:
    if body_offset > LATEST_BODY_OFFSET:
        raise OutputError(
            f"Cannot write {output.path}: its metadata would outgrow the 16 MiB header. "
            "Copy the file as it is."
        )
    return body_offset

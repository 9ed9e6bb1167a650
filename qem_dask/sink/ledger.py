"""Where each chunk of a new body goes."""

from qem_dask.backends.encoder import EncodedChunk, Survey
from qem_dask.format.codecs import Chunk, Codec
from qem_dask.format.document import Body


class Ledger:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.chunks: list[Chunk] = []
        self.checksums: list[str] = []
        self.survey = Survey()

    @property
    def frames(self) -> int:
        return self.chunks[-1].first + self.chunks[-1].frames if self.chunks else 0

    @property
    def size(self) -> int:
        return self.chunks[-1].stop if self.chunks else 0

    def next_place(self, encoded: EncodedChunk) -> Chunk:
        if encoded.first != self.frames:
            raise AssertionError(f"the chunk at frame {encoded.first} arrived when {self.frames} was due")
        return Chunk(encoded.first, encoded.frames, self._codec.place(self.size, encoded.sizes))

    def add(self, encoded: EncodedChunk) -> Chunk:
        self.chunks.append(self.next_place(encoded))
        self.checksums.append(encoded.checksum)
        self.survey = Survey.of([self.survey, encoded.survey])
        return self.chunks[-1]

    def body(self, digests: list[str]) -> Body:
        return Body(self.chunks, self.checksums, digests)

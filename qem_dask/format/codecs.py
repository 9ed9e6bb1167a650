"""How each codec cuts a scan into chunks, lays a chunk out, and lists it in the header."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from qem_dask.errors import UsageError
from qem_dask.format import laws
from qem_dask.format.fields import FormatError, Json, integer, of_kind, require
from qem_dask.format.rans import BLOCK_FRAMES

# 4,096 frames at 192x192: little enough to fetch for one frame, and enough that the Python around
# each chunk does not hold up a GPU.
_COUNTS_PER_CHUNK = 4096 * 192 * 192
LONGEST_CHUNK = 4096

FLOAT8_TYPES = tuple(f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"))


class Extent(NamedTuple):
    offset: int
    size: int

    @property
    def stop(self) -> int:
        return self.offset + self.size


class Chunk(NamedTuple):
    """A run of frames, and where its arrays lie in the body."""

    first: int
    frames: int
    arrays: tuple[Extent, ...]

    @property
    def frame_range(self) -> range:
        return range(self.first, self.first + self.frames)

    @property
    def offset(self) -> int:
        return self.arrays[0].offset

    @property
    def stop(self) -> int:
        return self.arrays[-1].stop

    @property
    def size(self) -> int:
        return self.stop - self.offset

    def __str__(self) -> str:
        return f"frames {self.first}-{self.first + self.frames - 1}"


class Codec(ABC):
    name: str  # in the header
    label: str  # for people
    dtypes: tuple[str, ...]
    array_roles: tuple[str, ...] = ("streams", "stream tables", "stream tables")
    alignment = 1
    smallest_payload = 0
    has_sums = False
    has_valid = True

    @abstractmethod
    def chunk_frames(self, lanes: int) -> int:
        """The length of the chunks that we write. It depends on nothing else, so bodies repeat."""

    @abstractmethod
    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        """The sizes in bytes that each array of a chunk may have."""

    @abstractmethod
    def entry(self, chunk: Chunk) -> Json: ...

    @abstractmethod
    def read_arrays(self, entry: Json) -> tuple[Extent, ...]: ...

    def block_frames(self, chunk_frames: int) -> int:
        """The frames that one stream covers."""
        return BLOCK_FRAMES

    def stream_bound(self, frames: int) -> int:
        """The most bytes that we write for one lane of so many frames."""
        return 2 * frames

    def place(self, after: int, sizes: Sequence[int]) -> tuple[Extent, ...]:
        """The only legal places for arrays that follow body offset `after`."""
        extents = []
        for size in sizes:
            extents.append(Extent(after + -after % self.alignment, size))
            after = extents[-1].stop
        return tuple(extents)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return codec_named, (self.name,)


def _exactly(size: int) -> range:
    return range(size, size + 1)


def _whole_blocks(lanes: int) -> int:
    blocks = max(_COUNTS_PER_CHUNK // (BLOCK_FRAMES * lanes), 1)
    return min(blocks * BLOCK_FRAMES, LONGEST_CHUNK)


class _StandardCodec(Codec):
    name = "runtime-column-rans-spatial-v2"
    label = "standard"
    dtypes = ("uint8", "uint16")
    array_roles = (*Codec.array_roles, "spatial sums", "spatial sums", "spatial sums")
    alignment = 8
    has_sums = True
    _element_bytes = (1, 4, 1, 4, 8, 1)

    def chunk_frames(self, lanes: int) -> int:
        return _whole_blocks(lanes)

    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        blocks = -(-frames // BLOCK_FRAMES)
        streams, runs = blocks * lanes, blocks * fields
        room = streams * (2 * min(frames, BLOCK_FRAMES) + 4)
        require(room < 2**32, f"a chunk of {frames:,} frames is over the size limit")
        return [
            range(2**32),
            _exactly(4 * (streams + 1)),
            _exactly(streams),
            range(4 * frames * fields + 1),
            _exactly(8 * (runs + 1)),
            _exactly(runs),
        ]

    def entry(self, chunk: Chunk) -> Json:
        arrays = [
            {"offset": array.offset, "count": array.size // element}
            for array, element in zip(chunk.arrays, self._element_bytes, strict=True)
        ]
        return {"first": chunk.first, "scans": chunk.frames, "arrays": arrays}

    def read_arrays(self, entry: Json) -> tuple[Extent, ...]:
        arrays = [of_kind(item, dict, "an array") for item in of_kind(entry.get("arrays"), list, "arrays")]
        require(len(arrays) == len(self._element_bytes), "a chunk must have six arrays")
        return tuple(
            Extent(integer(array.get("offset"), "offset"), integer(array.get("count"), "count") * element)
            for array, element in zip(arrays, self._element_bytes, strict=True)
        )


class _NamedArrays(Codec):
    """Chunk entries that give each array as NAME_offset and NAME_bytes."""

    _arrays: tuple[str, ...]

    def entry(self, chunk: Chunk) -> Json:
        entry = {"first": chunk.first, "scans": chunk.frames}
        for name, array in zip(self._arrays, chunk.arrays, strict=True):
            entry |= {f"{name}_offset": array.offset, f"{name}_bytes": array.size}
        return entry

    def read_arrays(self, entry: Json) -> tuple[Extent, ...]:
        require(len(entry) == 2 + 2 * len(self._arrays), "a chunk entry has the wrong keys")
        return tuple(
            Extent(*(integer(entry.get(key), key) for key in (f"{name}_offset", f"{name}_bytes")))
            for name in self._arrays
        )


class _TypedLanes(_NamedArrays):
    name = "typed-bit-lanes-rans-v1"
    label = "typed-lanes"
    dtypes: tuple[str, ...] = (
        *(f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)),
        *("float16", "float32", "float64", *FLOAT8_TYPES),
    )
    _arrays = ("payload", "offset", "model")
    smallest_payload = 1
    _largest_payload = 32 * 2**20

    def chunk_frames(self, lanes: int) -> int:
        return min(BLOCK_FRAMES, self._largest_payload // (2 * lanes))

    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        require(frames <= self.chunk_frames(lanes), f"a chunk of {frames:,} frames is over the size limit")
        payload = range(self.smallest_payload, self._largest_payload + 1)
        return [payload, _exactly(4 * (lanes + 1)), _exactly(lanes)]


class _Float32Lanes(_TypedLanes):
    name = "float32-bit-lanes-rans-v1"
    label = "float32-lanes"
    dtypes = ("float32",)
    has_valid = False


class _CompactCodec(_NamedArrays):
    name = "qem-dask-compact-v1"
    label = "compact"
    dtypes = ("uint8", "uint16", "uint32")
    array_roles = ("streams", "stream tables", "stream tables", "laws")
    _arrays = ("payload", "length", "choice", "law")
    _most_counts = 2**30  # a chunk's payload then stays below 2^32

    def chunk_frames(self, lanes: int) -> int:
        return min(_whole_blocks(lanes), laws.LONGEST_STREAM, self._most_counts // lanes)

    def block_frames(self, chunk_frames: int) -> int:
        return chunk_frames

    def stream_bound(self, frames: int) -> int:
        return laws.stream_bound(frames)

    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        fits = frames <= laws.LONGEST_STREAM and frames * lanes <= self._most_counts
        require(fits, f"a chunk of {frames:,} frames is over the size limit")
        law_bytes = range(laws.LAWS, laws.LAWS * (1 + 2 * laws.TOKENS) + 1)
        return [range(2**32), range(lanes, 3 * lanes + 1), _exactly(lanes), law_bytes]


STANDARD, TYPED_LANES, FLOAT32_LANES, COMPACT = (
    _StandardCodec(),
    _TypedLanes(),
    _Float32Lanes(),
    _CompactCodec(),
)
_CODECS = {codec.name: codec for codec in (STANDARD, TYPED_LANES, FLOAT32_LANES, COMPACT)}


def codec_for(choice: str, stored_dtype: str) -> Codec:
    """The codec that `--codec standard` or `--codec compact` means for a type."""
    wanted = COMPACT if choice == COMPACT.label else STANDARD
    return wanted if stored_dtype in wanted.dtypes else TYPED_LANES


def check_codec_choice(choice: str) -> None:
    if choice not in (STANDARD.label, COMPACT.label):
        raise UsageError(f"There is no codec {choice!r}. Choose standard or compact.")


class UnsupportedCodecError(FormatError):
    """The file may be sound, but this version cannot decode it."""


def codec_named(name: str) -> Codec:
    if name in _CODECS:
        return _CODECS[name]
    if name == "scaled-uint16-column-rans-v1":
        raise UnsupportedCodecError(f"it uses the lossy codec {name}. Open it with quantem.gpu")
    raise UnsupportedCodecError(
        f"it uses the unknown codec {name!r:.80}. Upgrade qem_dask, or use the program that wrote it"
    )

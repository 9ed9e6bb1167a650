"""What a codec is, and the chunks that it makes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from qem_dask.codecs.constants import BLOCK_FRAMES, LARGE_TILE, SMALL_TILE
from qem_dask.codecs.kernels import Block, DeviceMatrix, Kernels
from qem_dask.errors import UsageError
from qem_dask.util import plugins
from qem_dask.util.fields import FormatError, Json, integer, require
from qem_dask.util.memory import Allocator, Bytes, HostArray, Indices, Mask

Shape = tuple[int, int, int, int]
Arrays = list[list[Any]]  # the arrays of a chunk, each as pieces on the device or the host
LONGEST_AXIS = 2**24 - 1
# 4,096 frames at 192x192: little enough to fetch for one frame, and enough that the Python around
# each chunk does not hold up a GPU.
_COUNTS_PER_CHUNK = 4096 * 192 * 192
LONGEST_CHUNK = 4096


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

    def split(self, data: Any) -> list[Any]:
        """Its bytes, on the host or a device, as its arrays."""
        return [data[array.offset - self.offset : array.stop - self.offset] for array in self.arrays]

    def __str__(self) -> str:
        return f"frames {self.first}-{self.first + self.frames - 1}"


class CountStatistics(NamedTuple):
    """What the encoder saw of the counts."""

    highest_lane: int = 0
    saturated: int = 0  # all-ones values on unflagged pixels

    @classmethod
    def of(cls, parts: Sequence["CountStatistics"]) -> "CountStatistics":
        return cls(max(part.highest_lane for part in parts), sum(part.saturated for part in parts))


class EncodedChunk(NamedTuple):
    """A chunk that has no place in a body yet."""

    first: int
    frames: int
    data: Any  # from the first array to the last, gaps included
    sizes: tuple[int, ...]  # of the arrays
    statistics: CountStatistics = CountStatistics()
    checksum: str = ""


def checksum(data: Bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data.data)


@dataclass(frozen=True, eq=False)
class Encoding:
    """Everything that decides the bytes of a body, apart from the counts."""

    codec: "Codec"
    shape: Shape
    dtype: np.dtype[Any]  # the source's, which readers return
    stored_dtype: np.dtype[Any]
    valid: Mask
    # Flagged uint32 pixels that hold the all-ones marker in every frame, and are stored as 0.
    marker_pixels: Indices = field(default_factory=lambda: np.empty(0, np.int64))

    def __getstate__(self) -> Json:
        """Every task is sent one, and a large detector's mask has megabytes."""
        return vars(self) | {"valid": np.packbits(self.valid)}

    def __setstate__(self, state: Json) -> None:
        vars(self).update(state)
        vars(self)["valid"] = (
            np.unpackbits(state["valid"], count=self.pixels).view(bool).reshape(self.shape[2:])
        )

    @property
    def frames(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def pixels(self) -> int:
        return self.shape[2] * self.shape[3]

    @property
    def lanes_per_pixel(self) -> int:
        return max(self.stored_dtype.itemsize // 2, 1)

    @property
    def lanes(self) -> int:
        """The uint16 values that stand for one frame."""
        return self.pixels * self.lanes_per_pixel

    @property
    def fields(self) -> int:
        return field_count(self.shape[2:])

    @property
    def is_narrowed(self) -> bool:
        return self.stored_dtype != self.dtype

    @property
    def lanes_are_bytes(self) -> bool:
        """True if the lanes of a frame are the very bytes of its counts."""
        return self.dtype.itemsize == 2 * self.lanes_per_pixel

    @property
    def lanes_are_counts(self) -> bool:
        """True if each lane's value is a pixel's count, not some bits of it."""
        return self.stored_dtype in (np.uint8, np.uint16) and not self.codec.is_lossy

    @property
    def chunk_frames(self) -> int:
        return self.codec.chunk_frames(self.lanes)

    def lanes_of(self, pixels: Indices | None) -> Indices | None:
        width = self.lanes_per_pixel
        return (
            pixels if pixels is None or width == 1 else (pixels[:, None] * width + np.arange(width)).ravel()
        )

    def markers(self, pixels: Indices | None = None) -> HostArray | None:
        """As `Kernels.recast` takes them."""
        if not self.marker_pixels.size:
            return None
        markers = np.zeros(self.pixels, np.uint32)
        markers[self.marker_pixels] = 0xFFFFFFFF
        return markers if pixels is None else markers[pixels]


def tile_grid(detector: tuple[int, ...], tile: int) -> tuple[int, int]:
    return -(-detector[0] // tile), -(-detector[1] // tile)


def field_count(detector: tuple[int, ...]) -> int:
    """Fields are all small tiles, row by row, then all large ones."""
    grids = (tile_grid(detector, tile) for tile in (SMALL_TILE, LARGE_TILE))
    return sum(rows * columns for rows, columns in grids)


class Codec(ABC):
    """It owns the layout of its chunks, their entries in the header, and the way there and back."""

    name: str  # in the header
    label: str  # for people
    choice: str  # the --codec that leads to it
    dtypes: tuple[str, ...]
    array_roles: tuple[str, ...]
    array_names: tuple[str, ...]  # an entry gives each as NAME_offset and NAME_bytes
    alignment = 1
    smallest_payload = 0
    has_sums = False
    has_valid = True  # its header has a mask
    is_lossy = False  # its lanes are codes for float32 values

    # The layout

    def chunk_frames(self, lanes: int) -> int:
        """The length of the chunks that we write. It depends on nothing else, so bodies repeat."""
        return min(max(_COUNTS_PER_CHUNK // (BLOCK_FRAMES * lanes), 1) * BLOCK_FRAMES, LONGEST_CHUNK)

    def block_frames(self, chunk_frames: int) -> int:
        """The frames that one stream covers."""
        return chunk_frames

    @abstractmethod
    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        """The sizes in bytes that each array of a chunk may have."""

    def stream_bound(self, frames: int) -> int:
        """The most bytes that we write for one lane of so many frames."""
        return 2 * frames

    def likely_bits(self, values: HostArray) -> HostArray:
        """Roughly what each value takes, for sizing tasks before any has run."""
        return np.where(values < 32, 0.25 + 2 * np.log2(1 + values) ** 0.7, 16)

    def place(self, encoded: EncodedChunk, after: int = 0) -> Chunk:
        """The only legal place for a chunk that follows body offset `after`."""
        extents = []
        for size in encoded.sizes:
            extents.append(Extent(after + -after % self.alignment, size))
            after = extents[-1].stop
        return Chunk(encoded.first, encoded.frames, tuple(extents))

    def lay_out(
        self, frames: range, arrays: Arrays, allocate: Callable[[int], Any]
    ) -> tuple[EncodedChunk, list[tuple[Any, Any]]]:
        """A chunk for these arrays, and the (target, source) copies that fill it."""
        sizes = [sum(piece.size for piece in pieces) for pieces in arrays]
        encoded = EncodedChunk(
            frames.start, len(frames), None, (max(sizes[0], self.smallest_payload), *sizes[1:])
        )
        chunk, copies, at = self.place(encoded), [], 0
        data = allocate(chunk.stop)
        for pieces, array in zip(arrays, chunk.arrays, strict=True):
            for piece in [np.zeros(array.offset - at, np.uint8), *pieces] if at < array.offset else pieces:
                copies.append((data[at : at + piece.size], piece))
                at += piece.size
        return encoded._replace(data=data), copies

    # The header

    def header_keys(self) -> Json:
        """What a header says besides the keys that all codecs share."""
        return {}

    def check_header(self, document: Json) -> None:
        require(document.get("dtype") in self.dtypes, f"{self.name} cannot hold this dtype")

    def for_file(self, document: Json) -> "Codec":
        """With whatever a checked header adds to it."""
        return self

    def dark_frame(self, document: Json, detector: Sequence[int]) -> HostArray | None:
        return None

    def counts_digest(self, document: Json) -> str | None:
        """The SHA-256 of all the counts, if the header records one."""
        return None

    def entry(self, chunk: Chunk) -> Json:
        entry = {"first": chunk.first, "scans": chunk.frames}
        for name, array in zip(self.array_names, chunk.arrays, strict=True):
            entry |= {f"{name}_offset": array.offset, f"{name}_bytes": array.size}
        return entry

    def read_arrays(self, entry: Json) -> tuple[Extent, ...]:
        require(len(entry) == 2 + 2 * len(self.array_names), "a chunk entry has the wrong keys")
        return tuple(
            Extent(*(integer(entry.get(key), key) for key in (f"{name}_offset", f"{name}_bytes")))
            for name in self.array_names
        )

    # The way there

    @abstractmethod
    def encode(self, kernels: Kernels, encoding: Encoding, values: DeviceMatrix) -> tuple[Arrays, HostArray]:
        """The arrays of a chunk, and the highest value of each stream, as blocks x lanes."""

    def join(self, parts: Sequence[EncodedChunk], allocate: Allocator) -> EncodedChunk:
        """One chunk from runs of its blocks that were encoded apart."""
        (whole,) = parts
        return whole

    # The way back

    def tables(self, encoding: Encoding, chunk: Chunk, data: Bytes) -> list[Bytes]:
        """What the kernels need besides the chunk's bytes, worked out on the host."""
        return []

    @abstractmethod
    def blocks(
        self, encoding: Encoding, chunk: Chunk, data: Any, tables: list[Any]
    ) -> tuple[list[Block], list[Block]]:
        """Those of its streams and those of its sums, given its bytes and tables on a device."""

    @abstractmethod
    def decode(
        self, kernels: Kernels, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix
    ) -> None: ...

    def values_of(self, codes: HostArray, positions: Indices) -> HostArray:
        """For a lossy codec: what the codes of these frames stand for."""
        raise NotImplementedError

    def check_layout(self, chunk: Chunk, data: Bytes) -> None:
        """What the format asks of a chunk, though decoding it does not."""
        for before, after in pairwise(chunk.arrays):
            padding = data[before.stop - chunk.offset : after.offset - chunk.offset]
            require(not (padding.size and padding.any()), "the padding between arrays is not zero")

    def check_sums(
        self,
        kernels: Kernels,
        encoding: Encoding,
        stored: Sequence[Block],
        on_host: list[Bytes],
        values: DeviceMatrix,
    ) -> None:
        """Compare some blocks of stored sums with their `values`. `on_host` are the chunk's arrays."""
        raise NotImplementedError


def exactly(size: int) -> range:
    return range(size, size + 1)


# Finding a codec


class UnsupportedCodecError(FormatError):
    """The file may be sound, but this version cannot decode it."""


def all_codecs() -> list[Codec]:
    return [codec for listed in plugins(__package__, "CODECS") for codec in listed]


def codec_named(name: str) -> Codec:
    """By the name in a header."""
    for codec in all_codecs():
        if codec.name == name:
            return codec
    raise UnsupportedCodecError(
        f"it uses the unknown codec {name!r:.80}. Upgrade qem_dask, or use the program that wrote it"
    )


def chosen_codec(choice: str) -> Codec:
    """By the name that `--codec` takes."""
    choices = {codec.label: codec for codec in all_codecs() if codec.label == codec.choice}
    if choice not in choices:
        raise UsageError(
            f"There is no codec {choice!r}. Choose {' or '.join(sorted(choices, reverse=True))}."
        )
    return choices[choice]


def codec_for(choice: str, stored_dtype: np.dtype[Any], pixels: int) -> Codec:
    """Typed lanes hold whatever the chosen codec does not."""
    wanted = chosen_codec(choice)
    if stored_dtype.name in wanted.dtypes:
        return wanted
    from qem_dask.codecs.lanes import TYPED_LANES, WIDE_LANES  # lanes.py imports this module

    return (
        TYPED_LANES if TYPED_LANES.chunk_frames(pixels * max(stored_dtype.itemsize // 2, 1)) else WIDE_LANES
    )

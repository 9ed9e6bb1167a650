"""The interface of a codec, the chunks that a codec makes, and finding a codec by name."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import xxhash

from qem_dask.codecs.constants import BLOCK_FRAMES, LARGE_TILE, SMALL_TILE
from qem_dask.codecs.kernels import Block, DeviceMatrix, Kernels
from qem_dask.errors import UsageError
from qem_dask.util import plugins
from qem_dask.util.fields import FormatError, Json, integers, require
from qem_dask.util.memory import Allocator, Bytes, HostArray, Indices, Mask

Shape = tuple[int, int, int, int]
Arrays = list[list[Any]]  # the arrays of a chunk, each as pieces on the device or the host
LONGEST_AXIS = 2**24 - 1
# 4,096 frames at 192x192: little enough to fetch for one frame, and enough that the Python around
# each chunk does not keep a GPU waiting.
_COUNTS_PER_CHUNK = 4096 * 192 * 192
LONGEST_CHUNK = 4096
AUTO = "auto"  # the value of --codec that leaves the choice to a sample


class Extent(NamedTuple):
    """A range of bytes in a file's body."""

    offset: int
    size: int

    @property
    def stop(self) -> int:
        return self.offset + self.size

    @classmethod
    def many(cls, offsets: list[int], sizes: list[int]) -> list["Extent"]:
        """Pair offsets with sizes. This is twice as quick as the constructor, which is written in Python."""
        return list(map(tuple.__new__, repeat(cls), zip(offsets, sizes, strict=True)))


class Chunk(NamedTuple):
    """Consecutive frames, and where their arrays lie in the body."""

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
        """Cut the chunk's bytes, on the host or on a device, into its arrays."""
        return [data[array.offset - self.offset : array.stop - self.offset] for array in self.arrays]

    def __str__(self) -> str:
        return f"frames {self.first}-{self.first + self.frames - 1}"


class CountStatistics(NamedTuple):
    """What the encoder measured of the counts while it coded them."""

    highest_lane: int = 0
    saturated: int = 0  # all-ones values on unflagged pixels

    @classmethod
    def of(cls, parts: Sequence["CountStatistics"]) -> "CountStatistics":
        """Combine the statistics of several parts of a scan."""
        return cls(max(part.highest_lane for part in parts), sum(part.saturated for part in parts))


class EncodedChunk(NamedTuple):
    """The bytes of a chunk that has no place in a body yet."""

    first: int
    frames: int
    data: Any  # from the first array to the last, gaps included
    sizes: tuple[int, ...]  # of the arrays
    statistics: CountStatistics = CountStatistics()
    checksum: str = ""


def checksum(data: Bytes) -> str:
    """Return the XXH3 checksum of a chunk's bytes, in hexadecimal."""
    return xxhash.xxh3_64_hexdigest(data.data)


@dataclass(frozen=True, eq=False)
class Encoding:
    """Everything that decides the bytes of a body, apart from the counts."""

    codec: "Codec"
    shape: Shape
    dtype: np.dtype[Any]  # the source's, which readers return
    stored_dtype: np.dtype[Any]
    valid: Mask  # the pixels that are not flagged
    # Flagged uint32 pixels that have the all-ones marker in every frame, and are stored as 0.
    marker_pixels: Indices = field(default_factory=lambda: np.empty(0, np.int64))

    def __getstate__(self) -> Json:
        """Pickle the mask as bits: every task is sent one, and a large detector's has megabytes."""
        return vars(self) | {"valid": np.packbits(self.valid)}

    def __setstate__(self, state: Json) -> None:
        vars(self).update(state)
        bits = np.unpackbits(state["valid"], count=self.pixels)
        vars(self)["valid"] = bits.view(bool).reshape(self.shape[2:])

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
        """The number of uint16 values that stand for one frame."""
        return self.pixels * self.lanes_per_pixel

    @property
    def fields(self) -> int:
        """The number of detector tiles whose sums the standard codec stores."""
        return field_count(self.shape[2:])

    @property
    def is_narrowed(self) -> bool:
        """True if the counts are stored in a smaller type than the source's."""
        return self.stored_dtype != self.dtype

    @property
    def lanes_are_bytes(self) -> bool:
        """True if a frame's lanes are exactly the bytes of its counts, so no cast is needed."""
        return self.dtype.itemsize == 2 * self.lanes_per_pixel

    @property
    def lanes_are_counts(self) -> bool:
        """True if each lane's value is a pixel's count, not some bits of it."""
        return self.stored_dtype in (np.uint8, np.uint16) and not self.codec.is_lossy

    @property
    def chunk_frames(self) -> int:
        return self.codec.chunk_frames(self.lanes)

    def lanes_of(self, pixels: Indices | None) -> Indices | None:
        """Return the lanes that store these pixels. None stands for all, in both."""
        width = self.lanes_per_pixel
        if pixels is None or width == 1:
            return pixels
        return (pixels[:, None] * width + np.arange(width)).ravel()

    def markers(self, pixels: Indices | None = None) -> HostArray | None:
        """Return the `markers` argument of `Kernels.recast` for these pixels, or for all."""
        if not self.marker_pixels.size:
            return None
        markers = np.zeros(self.pixels, np.uint32)
        markers[self.marker_pixels] = 0xFFFFFFFF
        return markers if pixels is None else markers[pixels]


def tile_grid(detector: tuple[int, ...], tile: int) -> tuple[int, int]:
    """Return how many tiles cover the detector, down and across."""
    return -(-detector[0] // tile), -(-detector[1] // tile)


def field_count(detector: tuple[int, ...]) -> int:
    """Count the tiles whose sums are stored: all small tiles, row by row, then all large ones."""
    return sum(math.prod(tile_grid(detector, tile)) for tile in (SMALL_TILE, LARGE_TILE))


class Codec(ABC):
    """One way to store counts: the layout of its chunks, their header entries, encoding and decoding."""

    name: str  # in the header
    label: str  # in reports
    choice: str  # the value of --codec that selects it
    dtypes: tuple[str, ...]  # that it can store
    array_roles: tuple[str, ...]  # what `info` counts each array's bytes under
    array_names: tuple[str, ...]  # an entry gives each as NAME_offset and NAME_bytes
    alignment = 1
    smallest_payload = 0
    has_sums = False
    has_valid = True  # its header has a mask
    has_kernel_streams = False  # its streams hold the type's own lanes, so a device can fuse other passes
    is_lossy = False  # its lanes are codes for float32 values

    # The layout

    def chunk_frames(self, lanes: int) -> int:
        """Return the frames in each chunk that we write.

        The length depends on nothing but the lanes, so the same counts always give the same body.
        """
        blocks = max(_COUNTS_PER_CHUNK // (BLOCK_FRAMES * lanes), 1)
        return min(blocks * BLOCK_FRAMES, LONGEST_CHUNK)

    def block_frames(self, chunk_frames: int) -> int:
        """Return the frames that one stream covers, in a chunk of this length."""
        return chunk_frames

    @abstractmethod
    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        """Return the sizes in bytes that each array of a chunk may have."""

    def stream_bound(self, frames: int) -> int:
        """Return the most bytes that we write for one lane of so many frames."""
        return 2 * frames

    def likely_bits(self, values: HostArray) -> HostArray:
        """Estimate the bits that each value takes, for sizing tasks before any has run."""
        return np.where(values < 32, 0.25 + 2 * np.log2(1 + values) ** 0.7, 16)

    def place(self, encoded: EncodedChunk, after: int = 0) -> Chunk:
        """Give a chunk its offsets: the only legal ones after body offset `after`."""
        extents = []
        for size in encoded.sizes:
            extents.append(Extent(after + -after % self.alignment, size))
            after = extents[-1].stop
        return Chunk(encoded.first, encoded.frames, tuple(extents))

    def lay_out(
        self, frames: range, arrays: Arrays, allocate: Callable[[int], Any]
    ) -> tuple[EncodedChunk, list[tuple[Any, Any]]]:
        """Allocate a chunk for these arrays. Return it, and the (target, source) copies that fill it."""
        sizes = [sum(piece.size for piece in pieces) for pieces in arrays]
        sizes[0] = max(sizes[0], self.smallest_payload)
        encoded = EncodedChunk(frames.start, len(frames), None, tuple(sizes))
        chunk = self.place(encoded)
        data = allocate(chunk.stop)
        copies = []
        at = 0
        for pieces, array in zip(arrays, chunk.arrays, strict=True):
            padding = [np.zeros(array.offset - at, np.uint8)] if at < array.offset else []
            for piece in padding + pieces:
                copies.append((data[at : at + piece.size], piece))
                at += piece.size
        return encoded._replace(data=data), copies

    # The header

    def header_keys(self) -> Json:
        """Return the keys that this codec adds to a header."""
        return {}

    def check_header(self, document: Json) -> None:
        """Raise FormatError unless the header suits this codec."""
        require(document.get("dtype") in self.dtypes, f"{self.name} cannot hold this dtype")

    def for_file(self, document: Json) -> "Codec":
        """Return this codec with the parameters that a checked header gives it."""
        return self

    def dark_frame(self, document: Json, detector: Sequence[int]) -> HostArray | None:
        """Return the background that the header stores, if any."""
        return None

    def counts_digest(self, document: Json) -> str | None:
        """Return the SHA-256 of all the counts, if the header records one."""
        return None

    def entry(self, chunk: Chunk) -> Json:
        """Return a chunk's entry in the header."""
        entry = {"first": chunk.first, "scans": chunk.frames}
        for name, array in zip(self.array_names, chunk.arrays, strict=True):
            entry |= {f"{name}_offset": array.offset, f"{name}_bytes": array.size}
        return entry

    def read_arrays(self, entries: list[Json]) -> list[list[Extent]]:
        """Parse the chunks' entries in the header. Returns, for each array, its extent in every chunk."""
        keys = 2 + 2 * len(self.array_names)
        require(set(map(len, entries)) <= {keys}, "a chunk entry has the wrong keys")
        return [
            Extent.many(integers(entries, f"{name}_offset"), integers(entries, f"{name}_bytes"))
            for name in self.array_names
        ]

    # Encoding

    @abstractmethod
    def encode(self, kernels: Kernels, encoding: Encoding, values: DeviceMatrix) -> tuple[Arrays, HostArray]:
        """Encode a chunk. Return its arrays, and the maximum of each lane as blocks x lanes.

        For a type other than uint8 and uint16, a number above the maximum will do.
        """

    def join(self, parts: Sequence[EncodedChunk], allocate: Allocator) -> EncodedChunk:
        """Make one chunk from consecutive parts of it that were encoded separately."""
        (whole,) = parts
        return whole

    # Decoding

    def tables(self, encoding: Encoding, chunk: Chunk, data: Bytes) -> list[Bytes]:
        """Unpack, on the host, the tables that the kernels need besides the chunk's bytes."""
        return []

    @abstractmethod
    def blocks(
        self, encoding: Encoding, chunk: Chunk, data: Any, tables: list[Any]
    ) -> tuple[list[Block], list[Block]]:
        """Return a chunk's blocks of counts and its blocks of sums. `data` and `tables` are on a device."""

    @abstractmethod
    def decode(
        self, kernels: Kernels, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix
    ) -> None:
        """Fill `values` with the blocks' frames, for all lanes or for the listed ones."""

    def values_of(self, codes: HostArray, positions: Indices) -> HostArray:
        """Convert the codes of a lossy codec to float32, for the frames at `positions`."""
        raise NotImplementedError

    def check_layout(self, chunk: Chunk, data: Bytes) -> None:
        """Check the rules of the format that decoding does not rely on, such as zero padding."""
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
        """Check that stored sums are the sums of `values`. `on_host` are the chunk's arrays."""
        raise NotImplementedError


def exactly(size: int) -> range:
    """Return the bounds of an array that can have only one size."""
    return range(size, size + 1)


# Finding a codec


class UnsupportedCodecError(FormatError):
    """A file uses a codec that this version cannot decode. The file may still be valid."""


def all_codecs() -> list[Codec]:
    return [codec for listed in plugins(__package__, "CODECS") for codec in listed]


def codec_named(name: str) -> Codec:
    """Return the codec that a header names."""
    for codec in all_codecs():
        if codec.name == name:
            return codec
    raise UnsupportedCodecError(
        f"it uses the unknown codec {name!r:.80}. Upgrade qem_dask, or use the program that wrote it"
    )


def check_choice(choice: str) -> None:
    """Raise UsageError unless `--codec` can have this value."""
    choices = sorted({codec.choice for codec in all_codecs()}, reverse=True)
    if choice not in (AUTO, *choices):
        raise UsageError(f"There is no codec {choice!r}. Choose {AUTO}, {' or '.join(choices)}.")


def codec_for(choice: str, stored_dtype: np.dtype[Any], pixels: int) -> Codec:
    """Return the chosen codec or, for a type that it cannot store, the typed-lane codec."""
    for codec in all_codecs():
        if codec.label == choice and stored_dtype.name in codec.dtypes:
            return codec
    from qem_dask.codecs.lanes import TYPED_LANES, WIDE_LANES  # lanes.py imports this module

    lanes = pixels * max(stored_dtype.itemsize // 2, 1)
    return TYPED_LANES if TYPED_LANES.chunk_frames(lanes) else WIDE_LANES

"""The interface of every opened scan: a `Source` describes the scan, and its `Reader` fetches frames.

A reader hands over frames as they are stored, for a backend to decode. A source knows its files as they were
when it was opened, and what the header of a copy must say.
"""

import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qem_dask.backends.backend import Backend
from qem_dask.backends.frames import Frames
from qem_dask.codecs.base import AUTO, EncodedChunk, Encoding, Shape
from qem_dask.errors import MismatchError, SourceError
from qem_dask.format.calibration import Quantities
from qem_dask.format.envelope import Description, Origin
from qem_dask.format.header import Header
from qem_dask.metadata.selection import read_added_flags
from qem_dask.storage.files import FileStamp, SourceFile, relative_name
from qem_dask.util.fields import Json
from qem_dask.util.memory import MIB, Allocator, HostArray, Indices, Mask, split_range
from qem_dask.util.progress import stage
from qem_dask.util.text import listed, shape_text

if TYPE_CHECKING:
    from qem_dask.sources.chunk_layers import LayerCache
    from qem_dask.sources.series import SourceSeries

DERIVATION_KEY = "derived"  # in the selection of a copy that `derive` changed
UNIT_COUNTS = 512 * 192 * 192  # the most counts that are decoded at once: a block of a usual detector
_BATCH_BYTES = 80 * MIB


class ReferenceReader(NamedTuple):
    """A second reader of a source, for verifying. It shares no code with `Reader` or with planning."""

    frames: int
    detector: tuple[int, ...]
    dtype: np.dtype[Any]
    raster: tuple[int, int] | None  # the scan shape that it records
    read: Callable[[Indices], HostArray]  # frames x pixels, at raster positions
    library: str = "h5py"


class Disagreement(NamedTuple):
    """A value that two readers read differently."""

    position: tuple[int, ...]
    ours: object
    theirs: object


TileCheck = Callable[[], Disagreement | None]


class Reader(ABC):
    """Reads frames by their raster position. A reader is picklable, and safe to share between threads."""

    dtype: np.dtype[Any]
    pixels: int
    block_frames = 1  # reading any frame costs decoding so many
    frames_per_chunk = 1  # of a foreign source, which decompresses so many to give one
    name = ""  # what messages call it, if that is not its source's name
    is_local = False  # only this process can read it
    is_scattered = False  # reading any frame costs reading much of the source

    @abstractmethod
    def read(self, positions: Indices | range, allocate: Allocator) -> Frames:
        """Read the frames at rising positions, as they are stored, into memory from `allocate`."""

    def read_in_batches(self, frames: range, length: int, allocate: Allocator) -> Iterator[Frames]:
        """Yield consecutive frames in batches of at most `length`."""
        for batch in split_range(frames, length):
            with stage("read"):
                stored = self.read(batch, allocate)
            yield stored
            del stored  # so that its buffer can take the next batch

    def read_strictly(self, frames: range, length: int, allocate: Allocator) -> Iterator[Frames]:
        """Read one slice of `cut` in batches, making every check that the format asks for."""
        return self.read_in_batches(frames, length, allocate)

    def further_checks(self, allocate: Allocator) -> list[Callable[[], None]]:
        """Return the checks that validating takes besides `read_strictly`.

        Between them, the readers that `part` makes of a whole source check everything once.
        """
        return []

    def stored_chunk(self, frames: range, encoding: Encoding, allocate: Allocator) -> EncodedChunk | None:
        """Return these frames as one chunk of this encoding, if they are stored so. Else None."""
        return None

    def cut(self, positions: Indices | range) -> list[slice]:
        """Cut rising positions into slices, each worth reading alone and small enough to decode at once."""
        length = max(UNIT_COUNTS // max(self.pixels, 64), 1)  # a launch takes only so many frames
        return [slice(part.start, part.stop) for part in split_range(range(len(positions)), length)]

    def block_of(self, frame: int) -> range:
        """Return the frames that are decoded along with this one."""
        return range(frame, frame + 1)

    def boundaries(self) -> list[int]:
        """List the frame numbers at which a shard starts."""
        return [0]

    def middle_frames(self) -> dict[Path, int]:
        """Map each file with frames to the number of a frame in its middle."""
        return {}

    def recorded_order(self, positions: Indices) -> Indices:
        """Turn raster positions into frame numbers of the acquisition, or the other way round."""
        return positions

    def part(self, frames: range) -> "Reader":
        """Return a reader that is cheap to send to a task, and need serve only these positions."""
        return self

    def with_cache(self, chunks: int, decoder: Backend) -> "Reader":
        """Return a reader, for this process, that caches the last few `chunks` that it has read.

        The chunks are cached in the memory of `decoder`, so no other backend can take them.
        """
        return self

    def with_shared_layers(self, layers: "LayerCache") -> "Reader":
        """Return a reader that leaves in `layers` what its chunks hold of the other scans of a series."""
        return self

    def decoded_by(self, backend: Backend, *, bit_for_bit: bool = True) -> "Reader":
        """Return a reader, for this process, whose frames only `backend` need take.

        A reader that computes its frames then does so on that device. With `bit_for_bit`, it does so only
        where the device gives the host's very bits, NaNs included.
        """
        return self

    def stored_bytes(self, frames: int) -> int:
        """Estimate how much memory `read` takes for this many frames."""
        return 2 * frames * self.pixels * self.dtype.itemsize

    def staged(
        self, folder: Path | None, advance: Callable[[int], None], warn: Callable[[str], None]
    ) -> AbstractContextManager[None]:
        """Return a context within which scattered frames are quick to read in this process.

        The frames are rearranged in a scratch file in `folder`. `advance` is told how many are done.
        """
        return nullcontext()

    def tile_checks(self) -> list[TileCheck]:
        """List jobs that together have another library read every value, in the order of its storage.

        There are none unless the reference reader would pass over the whole source for each scan row.
        """
        return []

    def batch_frames(self, most: int, block: int) -> int:
        """Return the length of a batch: at most `most` frames, in whole blocks of `block`.

        A batch has few stored bytes, so that many threads can read at once in little memory.
        """
        if self.block_frames > 1:
            return most
        blocks = max(_BATCH_BYTES // max(self.stored_bytes(block), 1), 1)
        return min(most, blocks * block)

    def check_unchanged(self) -> None:
        """Raise if what was read may have changed meanwhile."""
        return


_local: "weakref.WeakValueDictionary[str, ProcessLocal]" = weakref.WeakValueDictionary()


class ProcessLocal:
    """A mixin for objects that are pickled by reference, so only this process can unpickle them.

    Such an object may be huge, or hold open files.
    """

    is_local = True

    def __reduce__(self) -> tuple[object, tuple[str]]:
        token = vars(self).setdefault("_token", uuid.uuid4().hex)
        _local[token] = self
        return _look_up, (token,)


def _look_up(token: str) -> ProcessLocal:
    if token not in _local:
        raise SourceError(
            "An array source can only be read in the process that holds it. Use a threaded scheduler."
        )
    return _local[token]


def serpentine_order(positions: Indices, columns: int | None) -> Indices:
    """Reverse every other row of `columns` positions. With None, no row."""
    if not columns:
        return positions
    row, column = np.divmod(positions, columns)
    return np.where(row % 2, positions + columns - 1 - 2 * column, positions)


def frames_at(reader: Reader, backend: Backend, positions: Indices | range) -> HostArray:
    """Decode a few frames, at rising positions, into an array of frames x pixels."""
    frames = np.empty((len(positions), reader.pixels), reader.dtype)
    for share in reader.cut(positions):
        backend.decode(
            reader.read(positions[share], backend.host_buffer),
            None,
            frames,
            np.arange(share.start, share.stop),
        )
    return frames


def counts_type(stored: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which readers give stored values: in native byte order, and uint8 for bool."""
    return np.dtype(np.uint8) if stored.kind == "b" else stored.newbyteorder("=")


@dataclass(frozen=True, eq=False)
class Source(ABC):
    """A scan that has been opened."""

    path: Path | None  # None for an array
    reader: Reader
    shape: Shape
    valid: Mask
    _: KW_ONLY
    files: list[SourceFile] = field(default_factory=list)  # the master, shards, then companions
    folders: list[SourceFile] = field(default_factory=list)  # of a store: itself, then each before its own
    warnings: list[str] = field(default_factory=list)
    opener: Callable[[], "Source"] | None = None
    open_reference: Callable[[], ReferenceReader] | None = None
    # Our own code undoes its chunks' filters, for converting and verifying alike. So before the source is
    # deleted, the reference reader must have read every frame.
    shares_decoder: bool = False
    series: "SourceSeries | None" = None  # which opens the other scans, if this is the first to be opened

    @property
    def name(self) -> str:
        return str(self.path) if self.path else "the array"

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.reader.dtype

    @property
    def frames(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def size(self) -> int:
        """The bytes of the source on disk, or of the dense array."""
        return sum(file.size for file in self.files) or self.frames * self.valid.size * self.dtype.itemsize

    @property
    def originals(self) -> list[Path]:
        """The source's own files, which no output may replace. See also `was_converted_from`."""
        return [file.path for file in self.files]

    @property
    def listed_paths(self) -> list[Path]:
        """The source's files as headers and reports list them: a store counts as one."""
        return [file.path for file in self.folders[:1] or self.files]

    def was_converted_from(self, path: Path) -> bool:
        """Tell whether this is a copy of a source that lay at `path`, which no output may then replace."""
        return False

    def listed_digests(self, digests: Sequence[str]) -> list[str]:
        """Turn the SHA-256 of each of `files` into one for each entry of a header's `source_files`."""
        return list(digests)

    @property
    def dark_frame(self) -> HostArray | None:
        """The frame that products subtract from each frame, if there is one."""
        return None

    @property
    def file_stamps(self) -> list[FileStamp]:
        """The names, sizes and times of the files that a worker on any host must find."""
        return [file.file_stamp for file in self.files]

    def relative_name(self, path: Path) -> str:
        """Name a file as seen from the master."""
        assert self.path
        return relative_name(path, self.path)

    def check_unchanged(self) -> None:
        """Raise if a file has changed since the source was opened."""
        for file in self.files:
            file.check_unchanged()

    def was_touched(self) -> bool:
        """Tell whether any file's status differs. Only its bytes can then tell if it has changed."""
        return any(file.at(file.path) != file for file in self.files)

    def reopened(self) -> "Source":
        """Open the source again, as it is now, with the same selection."""
        return self.opener() if self.opener else self

    def with_added_flags(self, mask: object) -> "Source":
        """Return the source with a user's mask applied: None, an array or a .npy file."""
        if mask is None:
            return self
        return replace(self, valid=self.valid & ~read_added_flags(mask, self.shape[2:]))

    @cached_property
    def reference(self) -> ReferenceReader | None:
        return self.open_reference() if self.open_reference else None

    @property
    @abstractmethod
    def scientific(self) -> Json:
        """The `scientific_metadata` of a copy."""

    @abstractmethod
    def facts(self) -> Json:
        """Return the entries of `info` that only this kind of source has."""

    @abstractmethod
    def encodings(self, codec: str = AUTO) -> list[Encoding]:
        """List the ways to store the scan, to be tried in order. Only the last holds every count.

        For `auto` they have the source's own codec, or else the standard one, which a plan may replace.
        """

    @abstractmethod
    def frame_bytes(self, encoding: Encoding) -> int:
        """Estimate the encoded size of a frame, for sizing tasks before any has run."""

    def chunk_ranges(self, encoding: Encoding) -> list[range]:
        """List the frames of each chunk of a copy."""
        return split_range(range(self.frames), encoding.chunk_frames)

    @abstractmethod
    def describe(
        self, encoding: Encoding, overrides: Quantities, *, source_hashes: bool = False
    ) -> tuple[Description, int]:
        """Return what the header of a copy says, and where its body can start."""

    def description_of_copy(self) -> Description:
        """Return what the header of a copy with default options would say."""
        return self.describe(self.encodings()[0], {})[0]

    @abstractmethod
    def paths_of(self, relative_names: Sequence[str]) -> tuple[Path, ...]:
        """Turn the names in an `Origin` into paths."""

    def compare_header(self, header: Header, name: object) -> Origin:
        """Raise unless a copy has this source's shape, type and mask.

        The result's `left_out` and `must_keep` say what else the copy lacks.
        """
        encoding = header.encoding
        if (encoding.shape, encoding.dtype) != (self.shape, self.dtype):
            found, wanted = (f"{shape_text(each.shape)} {each.dtype}" for each in (encoding, self))
            raise self.mismatch(name, f"it holds {found}, the source {wanted}.")
        # An array has no mask of its own to compare.
        if self.path and (differing := np.argwhere(encoding.valid != self.valid)).size:
            raise self.mismatch(
                name, f"the masks differ at pixels {listed(map(tuple, differing.tolist()), 5)}."
            )
        return self._omissions_in(header, name)

    def mismatch(
        self, name: object, cause: str, *details: str, kind: type[MismatchError] = MismatchError
    ) -> MismatchError:
        return kind(
            f"{name} does not match {self.name}: {cause}", *details, "Keep the source, and convert it again."
        )

    @abstractmethod
    def _omissions_in(self, header: Header, name: object) -> Origin: ...

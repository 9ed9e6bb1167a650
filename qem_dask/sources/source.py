"""A scan that has been opened: its files as they were then, what it is, and what a copy of it must say."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qem_dask.codecs.base import Encoding, Shape
from qem_dask.errors import MismatchError
from qem_dask.format.calibration import Quantities
from qem_dask.format.document import Description
from qem_dask.format.header import Header, Origin
from qem_dask.metadata.selection import read_added_flags
from qem_dask.sources.reader import Reader, ReferenceReader
from qem_dask.storage.files import FileStamp, SourceFile, relative_name
from qem_dask.util.fields import Json
from qem_dask.util.memory import HostArray, Mask, split_range
from qem_dask.util.text import listed, shape_text

DERIVATION_KEY = "derived"  # in the selection of a copy that `derive` changed


@dataclass(frozen=True, eq=False)
class Source(ABC):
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
        """Bytes on disk, or of the dense array."""
        return sum(file.size for file in self.files) or self.frames * self.valid.size * self.dtype.itemsize

    @property
    def originals(self) -> list[Path]:
        """Its own files, which no output may replace. See also `was_converted_from`."""
        return [file.path for file in self.files]

    @property
    def listed_paths(self) -> list[Path]:
        """Its files as headers and reports list them: a store counts as one."""
        return [file.path for file in self.folders[:1] or self.files]

    def was_converted_from(self, path: Path) -> bool:
        """Tell whether this is a copy of a source that lay at `path`, which no output may then replace."""
        return False

    def listed_digests(self, digests: Sequence[str]) -> list[str]:
        """Turn the SHA-256 of each of `files` into one for each entry of a header's `source_files`."""
        return list(digests)

    @property
    def dark_frame(self) -> HostArray | None:
        """What products subtract from each frame."""
        return None

    @property
    def file_stamps(self) -> list[FileStamp]:
        """What a worker on any host must find."""
        return [file.file_stamp for file in self.files]

    def relative_name(self, path: Path) -> str:
        assert self.path
        return relative_name(path, self.path)

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()

    def was_touched(self) -> bool:
        """Then only comparing it again can tell whether it has changed."""
        return any(file.at(file.path) != file for file in self.files)

    def reopened(self) -> "Source":
        return self.opener() if self.opener else self

    def with_added_flags(self, mask: object) -> "Source":
        """`mask` is a user's: None, an array or a .npy file."""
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
        """What `info` says of this kind of source alone."""

    @abstractmethod
    def encodings(self, codec: str | None) -> list[Encoding]:
        """The ways to store it, to be tried in order. Only the last is sure to hold every count."""

    @abstractmethod
    def frame_bytes(self, encoding: Encoding) -> int:
        """Roughly what a frame will take, for sizing tasks before any has run."""

    def chunk_ranges(self, encoding: Encoding) -> list[range]:
        """The frames of each chunk of a copy."""
        return split_range(range(self.frames), encoding.chunk_frames)

    @abstractmethod
    def describe(
        self, encoding: Encoding, overrides: Quantities, *, source_hashes: bool = False
    ) -> tuple[Description, int]:
        """What the header of a copy says, and where its body can start."""

    def description_of_copy(self) -> Description:
        return self.describe(self.encodings(None)[0], {})[0]

    @abstractmethod
    def paths_of(self, relative_names: Sequence[str]) -> tuple[Path, ...]:
        """The files that an `Origin` names."""

    def compare_header(self, header: Header, name: object) -> Origin:
        """Raise unless a copy has this source's shape, type and mask. Returns what else it lacks."""
        encoding = header.encoding
        if (encoding.shape, encoding.dtype) != (self.shape, self.dtype):
            held, wanted = (f"{shape_text(each.shape)} {each.dtype}" for each in (encoding, self))
            raise self.mismatch(name, f"it holds {held}, the source {wanted}.")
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

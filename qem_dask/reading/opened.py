"""A .qem or an HDF5 source, opened far enough to describe and to read."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from qem_dask.backends.candidates import candidate_encodings, first_frame
from qem_dask.errors import UsageError
from qem_dask.format.document import Description
from qem_dask.format.encoding import Encoding
from qem_dask.format.fields import Json
from qem_dask.format.header import Header
from qem_dask.reading.file import BodyReader, open_header
from qem_dask.reading.stores import FileStore, LazyStore, SourceStore
from qem_dask.sources.acquisition import is_qem, open_acquisition
from qem_dask.sources.description import Describer, scientific_metadata
from qem_dask.sources.options import PathLike, Selection, as_path
from qem_dask.sources.source import Source


@dataclass(frozen=True, eq=False)
class Opened:
    path: Path
    store: LazyStore
    content: Header | Source

    @cached_property
    def scientific(self) -> Json:
        return (
            self.content.scientific
            if isinstance(self.content, Header)
            else scientific_metadata(self.content, {})
        )

    @property
    def size(self) -> int:
        content = self.content
        return content.body_offset + content.body_bytes if isinstance(content, Header) else content.size

    @property
    def paths(self) -> list[Path]:
        return [self.path] if isinstance(self.content, Header) else [file.path for file in self.content.files]

    @property
    def expectations(self) -> list[tuple[str, int | None, int | None]]:
        """The files that a worker must see, each with the size and time that it must have."""
        if isinstance(self.content, Header):
            return [(str(self.path), self.size, None)]
        return [file.expectation for file in self.content.files]

    def description(self, encoding: Encoding | None = None) -> Description:
        """What the header of a copy in this encoding would say."""
        if isinstance(self.content, Header):
            return Description.of(self.content)
        encoding = encoding or candidate_encodings(self.content, first_frame(self.content.reader))[0]
        return self._describer.describe(encoding)[0]

    @cached_property
    def _describer(self) -> Describer:
        assert isinstance(self.content, Source)
        describer = Describer(self.content, {})
        self.content.check_unchanged()
        return describer


def open_any(given: PathLike, selection: Selection) -> Opened:
    path = as_path(given)
    # A file whose first bytes are damaged is still meant as a .qem, and gets that error.
    if path.suffix != ".qem" and not (os.path.isfile(path) and is_qem(path)):
        source = open_acquisition(path, selection)
        return Opened(path, SourceStore(source.reader, source.shape, source.valid), source)
    if any(value is not None and value is not False for value in vars(selection).values()):
        raise UsageError(
            f"{path} is a .qem, whose shape, channel and mask are settled. Leave those options out."
        )
    header = open_header(path)
    return Opened(path, FileStore(BodyReader.of(path, header)), header)

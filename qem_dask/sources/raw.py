"""A source that is not yet a .qem: a detector's or another program's file, or an array."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.codecs.base import AUTO, Encoding, codec_for
from qem_dask.codecs.standard import STANDARD
from qem_dask.errors import EmbeddedMismatchError, escaped
from qem_dask.format.calibration import Quantities
from qem_dask.format.envelope import (
    BLANK_DIGEST,
    Description,
    Origin,
    Part,
    pack_mask,
    processing_record,
    unpack_mask,
)
from qem_dask.format.header import Header
from qem_dask.format.source_files import (
    EmbeddedFile,
    location_of,
)
from qem_dask.metadata.axes import Arrangement, Labels, calibration_of, flags_of, part_of
from qem_dask.metadata.provenance import Attachment, FileAttributes, Omission, Provenance
from qem_dask.metadata.selection import GIVEN, Raster, Repeats, Selection, SidecarMetadata, read_added_flags
from qem_dask.sources.source import Source, frames_at
from qem_dask.storage.files import SourceFile
from qem_dask.util.fields import Json, serialise
from qem_dask.util.memory import HostArray
from qem_dask.util.text import counted, listed, shape_text


class DenseSource(Source):
    """A source whose reader gives plain counts, so that any codec for its type can store it."""

    _NARROWED_TYPES: ClassVar[tuple[str, ...]] = ("uint32",)  # stored as uint16 if every count fits

    def encodings(self, codec: str = AUTO) -> list[Encoding]:
        choice = STANDARD.choice if codec == AUTO else codec
        exact = Encoding(
            codec_for(choice, self.dtype, self.valid.size), self.shape, self.dtype, self.dtype, self.valid
        )
        if self.dtype.name not in self._NARROWED_TYPES:
            return [exact]
        # A pixel that holds the marker throughout holds it in the first frame.
        markers = ~self.valid.ravel() & (self._first_frame == 0xFFFFFFFF) & (self.dtype == np.uint32)
        if self._first_frame[~markers].max(initial=0) > 0xFFFF:
            return [exact]
        narrow: Json = {"stored_dtype": np.dtype(np.uint16), "marker_pixels": np.flatnonzero(markers)}
        return [
            replace(exact, codec=codec_for(choice, np.dtype(np.uint16), self.valid.size), **narrow),
            exact,
        ]

    def frame_bytes(self, encoding: Encoding) -> int:
        lane_bytes = self.dtype.itemsize // encoding.lanes_per_pixel
        values = self._first_frame.view(f"u{lane_bytes}").astype(np.float32)
        values[encoding.marker_pixels] = 0
        return int(encoding.codec.likely_bits(values).sum()) // 8 + 1

    @cached_property
    def _first_frame(self) -> HostArray:
        return frames_at(self.reader, get_backend("cpu"), range(1)).ravel()


class FileSummary(NamedTuple):
    """What a source says of all its files together."""

    fingerprint: str
    size: int
    listed_paths: list[Path]


@dataclass(frozen=True, eq=False, kw_only=True)
class RawSource(DenseSource):
    """A scan in a detector's or another program's format, or in an array."""

    scan_shape_from: str
    own_raster: tuple[int, int] | None = None  # the scan shape that it records, whatever was chosen
    format: str = "unknown"
    storage: str = "array"
    fields: Json = field(default_factory=dict)
    is_export: bool = False  # we wrote it from a .qem, so its master is not the embedded one
    recorded: Quantities = field(default_factory=dict)
    processing: list[Json] = field(default_factory=list)
    selection: Json = field(default_factory=dict)  # what verification needs to open it alike
    attachments: list[Attachment] = field(default_factory=list)
    omissions: list[Omission] = field(default_factory=list)
    axes: str = ""
    axes_from: str = ""
    acquired: str | None = None
    sidecar: SidecarMetadata = field(default_factory=SidecarMetadata)
    # If the source holds several scans: see `sources/series.py`.
    channels: Sequence[str] = ()
    repeats: Repeats | None = None
    part: Part | None = None
    other_scans: Omission | None = None  # unlike the `omissions`, a whole series does not lack these
    open_channel: Callable[[Selection], Source] | None = None  # opens another, from the files as found then
    files_for: Callable[[range], list[SourceFile]] | None = None  # lists those on which some frames depend
    all_files: FileSummary | None = None  # if `files` are only those that one part of a series is read from

    @property
    def size(self) -> int:
        """The bytes of the source. Each part of a series counts for an equal share of the files."""
        size = self.all_files.size if self.all_files else super().size
        return size // (self.part.count if self.files and self.part and self.part.series_id else 1)

    def narrowed(self, frames: range, all_files: FileSummary) -> "RawSource":
        """Return the source without the files that hold only other frames, as far as that is known."""
        files = (self.files_for or self._files_by_reader)(frames)
        return replace(self, files=files, folders=self.folders[:1], all_files=all_files, files_for=None)

    def _files_by_reader(self, frames: range) -> list[SourceFile]:
        others = self.reader.middle_frames().keys() - self.reader.part(frames).middle_frames().keys()
        return [file for file in self.files if file.path == self.path or file.path not in others]

    @property
    def listed_paths(self) -> list[Path]:
        return self.all_files.listed_paths if self.all_files else super().listed_paths

    @property
    def _all_omissions(self) -> list[Omission]:
        return [self.other_scans, *self.omissions] if self.other_scans else self.omissions

    def with_labels(self, arrangement: Arrangement, labels: Labels, selection: Selection) -> "RawSource":
        """Return the source with the axes, calibration, date and mask that its file gives."""
        channels = list(arrangement.channels)
        chosen: Json = {}
        records = []
        other_scans = None
        if channels:
            chosen["channel"] = channels[arrangement.channel]
        if len(channels) > 1:
            records.append(processing_record("channel_selection", channels=channels, **chosen))
            what = f"other channels ({listed(arrangement.other_channels)})"
            other_scans = Omission(what, [self.path] if self.path else [])
        if arrangement.origin == GIVEN:
            chosen["axes"] = selection.axes
        records += [processing_record(name, **each) for name, each in arrangement.reading.records().items()]
        labelled = replace(
            self,
            channels=channels,
            part=part_of(arrangement, labels),
            other_scans=other_scans,
            axes=str(arrangement),
            axes_from=arrangement.origin,
            recorded=self.recorded | calibration_of(arrangement, labels),
            acquired=labels.acquired,
            processing=[*self.processing, *records],
            selection=self.selection | chosen,
        )
        # A copy lists the file's own flags among the added ones.
        return labelled.with_added_flags(None if selection.is_recorded else flags_of(arrangement, labels))

    def as_aborted(self, planned: Raster, gaps: Sequence[str], files: Iterable[Path] = ()) -> "RawSource":
        """Return the source, marked as the start of a longer scan of the `planned` shape.

        `gaps` say why the rest is missing. The folders of the source and of `files` are taken out of them.
        """
        assert self.path
        folders = {os.path.join(path.parent, "") for path in (self.path, *files) if path.parent.name}
        for folder in sorted({*folders, *map(escaped, folders)}, key=len, reverse=True):
            gaps = [gap.replace(folder, "") for gap in gaps]
        is_series = self.repeats or (self.shape[:2] == planned and not gaps)
        whole = f"series of {shape_text(planned)} scans" if is_series else f"{shape_text(planned)} scan"
        what = f"all but the first {counted(self.shape[0], 'row')} of an aborted {whole}"
        record = processing_record(
            "incomplete_scan_truncation",
            planned_scan_shape=planned,
            frames_kept=self.frames,
            gaps=list(gaps),
        )
        return replace(
            self,
            processing=[*self.processing, record],
            selection=self.selection | {"allow_incomplete": True, "planned_scan_shape": planned},
            omissions=[Omission(what, [self.path]), *self.omissions],
        )

    def with_added_flags(self, mask: object) -> "RawSource":
        if mask is None:
            return self
        flags = read_added_flags(mask, self.shape[2:])
        if "flags" in self.selection:
            flags |= unpack_mask(self.selection["flags"], self.shape[2:])
        return replace(
            self, valid=self.valid & ~flags, selection=self.selection | {"flags": pack_mask(flags)}
        )

    @property
    def names(self) -> list[str]:
        """The other file names by which a person may know the scan."""
        return [each.file.path.name for each in self.attachments if each.role in ("remainder", "sidecar")]

    @property
    def fingerprint(self) -> str:
        """A digest of the names, sizes and times of the source's files."""
        if self.all_files:
            return self.all_files.fingerprint
        stamps = [(self.relative_name(file.path), file.size, file.modified_ns) for file in self.files]
        return hashlib.sha256(serialise(stamps)).hexdigest()

    @property
    def location(self) -> str:
        """The SHA-256 of the real path, to compare with `Origin.location`. Empty for an array."""
        return location_of(self.path) if self.path else ""

    def paths_of(self, relative_names: Sequence[str]) -> tuple[Path, ...]:
        return tuple(Path(os.path.normpath(self.path.parent / name)) for name in relative_names if self.path)

    def facts(self) -> Json:
        return {
            "kind": "source",
            "storage": self.storage,
            "files": list(map(self.relative_name, self.listed_paths)),
            "scan_shape_from": self.scan_shape_from,
            "axes": self.axes or None,
            "axes_from": self.axes_from or None,
            "acquired": self.acquired,
            "left_out": [omission.what for omission in self._all_omissions],
            "series": self.part and asdict(self.part),
            "warnings": list(self.warnings),
        }

    @property
    def scientific(self) -> Json:
        return self._provenance.scientific

    @property
    def is_quick_to_describe(self) -> bool:
        """False if that takes a pass over the frames' own headers, or over a store's files."""
        return not any(each.role in ("remainder", "store") for each in self.attachments)

    def describe(
        self, encoding: Encoding, overrides: Quantities, *, source_hashes: bool = False
    ) -> tuple[Description, int]:
        file_entries = partial(self._file_entries, hashed=source_hashes)
        try:
            return self._provenance.describe(encoding, overrides, file_entries)
        finally:
            self.check_unchanged()  # its attachments were read, and a change explains any error in that

    def _file_entries(self, embedded: dict[SourceFile, EmbeddedFile], hashed: bool) -> list[Json]:
        """List the files for `source_files`. With `hashed`, each has room for its SHA-256."""
        entries = []
        for file in self.files:
            entry = {"name": self.relative_name(file.path), "bytes": file.size}
            entry |= FileAttributes.with_access_list(file).to_json()
            if file in embedded:
                entry["sha256"] = embedded[file].record["sha256"]
            elif hashed:
                entry["sha256"] = BLANK_DIGEST
            entries.append(entry)
        return entries

    def _omissions_in(self, header: Header, name: object) -> Origin:
        # The source was opened in the file's shape, which says nothing unless a person chose that shape.
        raster, own = header.encoding.shape[:2], self.own_raster
        was_chosen = header.origin and header.origin.scan_shape_from == "user"
        if own and not was_chosen and own[0] * own[1] >= self.frames and own[1] != raster[1]:
            raise self.mismatch(name, f"its scan is {shape_text(raster)}, the source's {shape_text(own)}.")
        ours, theirs = self.part, header.origin and header.origin.part
        if ours and theirs and ours.series_id and (ours.index, ours.count) != (theirs.index, theirs.count):
            found, wanted = (f"scan {each.index} of {each.count}" for each in (theirs, ours))
            raise self.mismatch(name, f"it is {found}, the source's is {wanted}.")
        return self._provenance.compare(
            header, name, partial(self.mismatch, name, kind=EmbeddedMismatchError)
        )

    @cached_property
    def _provenance(self) -> Provenance:
        origin = Origin(
            self.selection,
            self.scan_shape_from,
            self.fingerprint,
            axes=self.axes,
            axes_from=self.axes_from,
            location=self.location,
            part=self.part,
        )
        return Provenance(
            name=self.name,
            path=self.path,
            listed_paths=self.listed_paths,
            shape=self.shape,
            origin=origin,
            format=self.format,
            fields=self.fields,
            is_export=self.is_export,
            recorded=self.recorded,
            processing=self.processing,
            attachments=self.attachments,
            omissions=self._all_omissions,
            acquired=self.acquired,
            sidecar=self.sidecar,
        )

"""What the header of a copy says about its source, cut down until it fits."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from qem_dask.errors import SourceError
from qem_dask.format.calibration import Quantities, calibration_sections
from qem_dask.format.document import BLANK_DIGEST, LATEST_BODY_OFFSET, Description, body_offset_bound
from qem_dask.format.embedded import EmbeddedFile, embedding_entries
from qem_dask.format.encoding import Encoding
from qem_dask.format.fields import Json, serialise
from qem_dask.format.scientific import SCHEMA
from qem_dask.memory import MIB
from qem_dask.sources.source import Source

_MOST_FIELD_BYTES = 2 * MIB


def scientific_metadata(source: Source, overrides: Quantities) -> Json:
    fields = _fitting_fields(source.fields)
    coverage = "exhaustive" if len(fields) == len(source.fields) else "reader-retained"
    return calibration_sections(source.shape, source.recorded, overrides) | {
        "schema": SCHEMA,
        "source_format": source.format,
        "source_metadata": fields,
        "source_metadata_coverage": coverage if source.path else "unknown",
        "source_documents": [],
        "processing": [{"operation": "lossless_storage", "changes_measurements": False}, *source.processing],
    }


class Describer:
    """Packs the attachments once, however many encodings are tried."""

    def __init__(self, source: Source, overrides: Quantities, *, source_hashes: bool = False) -> None:
        self._source, self._source_hashes = source, source_hashes
        self._packed = {attachment.file.path: attachment.pack() for attachment in source.attachments}
        self._scientific = scientific_metadata(source, overrides)

    def describe(self, encoding: Encoding) -> tuple[Description, int]:
        """The description and the body's offset. Companions are left out first, then the master."""
        embedded = {path: packed for path, packed in self._packed.items() if packed}
        while True:
            description = self._description(embedded)
            body_offset = body_offset_bound(description, encoding)
            if body_offset <= LATEST_BODY_OFFSET:
                return description, body_offset
            if not embedded:
                raise SourceError(
                    f"{self._source.name} needs {encoding.chunk_count:,} chunks, more than a 16 MiB header "
                    "can list. Convert it in parts."
                )
            del embedded[max(embedded, key=lambda path: _dropping_order(embedded[path]))]

    def _description(self, embedded: dict[Path, EmbeddedFile]) -> Description:
        source = self._source
        metadata = embedding_entries(list(embedded.values()))
        if source.path:
            metadata |= {"source_path": str(source.path), "source_files": self._file_entries(embedded)}
        not_embedded = [
            attachment for attachment in source.attachments if attachment.file.path not in embedded
        ]
        return Description(self._scientific, metadata, source.origin(not_embedded))

    def _file_entries(self, embedded: dict[Path, EmbeddedFile]) -> list[Json]:
        entries = []
        for file in self._source.files:
            entry: Json = {"name": self._source.relative_name(file.path), "bytes": file.size}
            if file.path in embedded and embedded[file.path].role != "skeleton":
                entry["sha256"] = embedded[file.path].record["sha256"]
            elif self._source_hashes:
                entry["sha256"] = BLANK_DIGEST
            entries.append(entry)
        return entries


def with_source_hashes(description: Description, digests: Mapping[str, str]) -> Description:
    """Fill in the digests, by file name, that were unknown when the room was reserved."""
    if not digests:
        return description
    files = [entry | {"sha256": digests[entry["name"]]} for entry in description.metadata["source_files"]]
    return replace(description, metadata=description.metadata | {"source_files": files})


def _dropping_order(file: EmbeddedFile) -> tuple[bool, int]:
    return file.role == "companion", len(file.record["data"])


def _fitting_fields(fields: Json) -> Json:
    if len(serialise(fields)) <= _MOST_FIELD_BYTES:
        return fields
    kept, room = {}, _MOST_FIELD_BYTES
    for key, value in fields.items():
        if (size := len(serialise({key: value}))) <= room:
            kept[key], room = value, room - size
    return kept

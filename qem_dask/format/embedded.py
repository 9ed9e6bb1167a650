"""Whole source files, carried inside the header's `metadata`."""

import base64
import hashlib
import zlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from qem_dask.errors import damaged
from qem_dask.support.fields import FormatError, Json, of_kind, require

# A skeleton is a file that held the frames itself, copied without them.
Role = Literal["master", "skeleton", "companion"]
_ENCODING = "zlib+base64"
_KEYS: dict[Role, str] = {
    "master": "source_master_file",
    "skeleton": "source_skeleton_file",
    "companion": "source_companion_files",
}
# The limits of the master are the format's; both the file and its encoded text must keep them.
LARGEST_FILE: dict[Role, int] = {"master": 8 * 2**20, "skeleton": 64 * 2**20, "companion": 64 * 2**20}


class EmbeddedFile(NamedTuple):
    role: Role
    record: Json

    @classmethod
    def pack(cls, role: Role, name: str, content: bytes) -> "EmbeddedFile":
        data = base64.b64encode(zlib.compress(content)).decode()
        digest = hashlib.sha256(content).hexdigest()
        return cls(role, {"name": name, "encoding": _ENCODING, "data": data, "sha256": digest})

    @property
    def name(self) -> str:
        return str(self.record.get("name"))

    def content(self) -> bytes:
        label = f"the embedded file {self.name!r:.80}"
        require(self.record.get("encoding") == _ENCODING, f"{label} has an unknown encoding")
        inflater = zlib.decompressobj()
        try:
            packed = base64.b64decode(of_kind(self.record.get("data"), str, label), validate=True)
            content = inflater.decompress(packed, LARGEST_FILE[self.role] + 1)
        except (ValueError, zlib.error) as error:
            raise FormatError(f"{label} cannot be unpacked ({error})") from None
        require(inflater.eof, f"{label} is cut short or too large")
        digest = hashlib.sha256(content).hexdigest()
        require(self.record.get("sha256", digest) == digest, f"{label} has the wrong SHA-256")
        return content


def embedded_files(metadata: Json) -> Iterator[EmbeddedFile]:
    for role, key in _KEYS.items():
        if metadata.get(key) is not None:
            records = of_kind(metadata[key], list, key) if role == "companion" else [metadata[key]]
            yield from (EmbeddedFile(role, of_kind(record, dict, key)) for record in records)


def embedding_entries(files: list[EmbeddedFile]) -> Json:
    entries: Json = {}
    for role, record in files:
        if role == "companion":
            entries.setdefault(_KEYS[role], []).append(record)
        else:
            entries[_KEYS[role]] = record
    return entries


def unpacked_files(metadata: Json, name: object) -> Iterator[tuple[EmbeddedFile, bytes]]:
    try:
        for embedded in embedded_files(metadata):
            yield embedded, embedded.content()
    except FormatError as error:
        raise damaged(name, error) from None

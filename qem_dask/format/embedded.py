"""Whole source files, carried inside the header: in `metadata`, or else in our extension."""

import base64
import hashlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from qem_dask.util.fields import FormatError, Json, of_kind, require

# A skeleton is a file that held the frames itself, copied without them. "shards" has those of all the shards.
# A remainder is every byte of an uncompressed file but its frames, and a sidecar a file that goes with it.
# A store is a Zarr store without its frames, as a zip.
Role = Literal["master", "skeleton", "companion", "shards", "remainder", "sidecar", "store"]
WHOLE_FILES, PARTS = ("master", "companion", "sidecar"), ("shards", "remainder")
_ENCODING = "zlib+base64"
_KEYS: dict[Role, str] = {
    "master": "source_master_file",
    "skeleton": "source_skeleton_file",
    "companion": "source_companion_files",
}
LARGEST_FILE = 128 * 2**20
MOST_UNPACKED_BYTES = 3 * LARGEST_FILE  # of all the files of one header, which could otherwise claim 12 GB
# The format allows no more under its own key for the master, as a file or as encoded text.
_LARGEST_KEYED_MASTER = 8 * 2**20


def role_text(role: Role, name: str = "") -> str:
    """In users' words, with the file's name if there is one."""
    if role in WHOLE_FILES:
        return f"{role} {name}".rstrip()
    return f"metadata of {name}" if name else "metadata"


class EmbeddedFile(NamedTuple):
    role: Role
    record: Json

    @classmethod
    def pack(cls, role: Role, name: str, content: bytes) -> "EmbeddedFile":
        # The digits of frame headers take zlib's usual level five times as long, for little gain.
        data = base64.b64encode(zlib.compress(content, 1 if role == "remainder" else -1)).decode()
        digest = hashlib.sha256(content).hexdigest()
        record = {"name": name, "encoding": _ENCODING, "data": data, "sha256": digest}
        has_key = role in _KEYS and (
            role != "master" or max(len(content), len(data)) <= _LARGEST_KEYED_MASTER
        )
        return cls(role, record if has_key else record | {"role": role})

    @property
    def name(self) -> str:
        return str(self.record.get("name"))

    def content(self, room: int = LARGEST_FILE) -> bytes:
        """Unpack it, and refuse it as soon as it proves larger than `room`, or than any file may be."""
        label = f"the embedded file {self.name!r:.80}"
        require(self.record.get("encoding") == _ENCODING, f"{label} has an unknown encoding")
        inflater = zlib.decompressobj()
        try:
            packed = base64.b64decode(of_kind(self.record.get("data"), str, label), validate=True)
            content = inflater.decompress(packed, min(room, LARGEST_FILE) + 1)
        except (ValueError, zlib.error) as error:
            raise FormatError(f"{label} cannot be unpacked ({error})") from None
        require(inflater.eof and len(content) <= room, f"{label} is cut short or too large")
        digest = hashlib.sha256(content).hexdigest()
        require(self.record.get("sha256", digest) == digest, f"{label} has the wrong SHA-256")
        return content


def embedded_files(metadata: Json, extended: Sequence[Json] = ()) -> Iterator[EmbeddedFile]:
    """`extended` are the extension's records. Those of a later version's roles are passed over."""
    yield from (
        EmbeddedFile(record["role"], record) for record in extended if record.get("role") in get_args(Role)
    )
    for role, key in _KEYS.items():
        if metadata.get(key) is not None:
            records = of_kind(metadata[key], list, key) if role == "companion" else [metadata[key]]
            yield from (EmbeddedFile(role, of_kind(record, dict, key)) for record in records)


def embedding_entries(files: Sequence[EmbeddedFile]) -> tuple[Json, list[Json]]:
    """For `metadata`, and for the extension."""
    entries: Json = {}
    for role, record in files:
        if role == "companion":
            entries.setdefault(_KEYS[role], []).append(record)
        elif "role" not in record:
            entries[_KEYS[role]] = record
    return entries, [record for _, record in files if "role" in record]

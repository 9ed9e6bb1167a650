"""Our own part of the header: `scientific_metadata.extensions.qem_dask`."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from qem_dask.format.fields import Json, integer, of_kind, require

KEY = "qem_dask"
_VERSION = 1


@dataclass(frozen=True)
class Origin:
    """How a copy relates to its source."""

    # The dataset, channel and so on that were converted; verification makes the same choice.
    selection: Json = field(default_factory=dict)
    scan_shape_from: str = "unknown"
    fingerprint: str = ""  # of the source files' names, sizes and times
    left_out: tuple[str, ...] = ()
    must_keep: tuple[str, ...] = ()  # source files, relative to the master's folder

    @property
    def complete(self) -> bool:
        return not self.left_out


@dataclass(frozen=True)
class Extension:
    chunk_checksums: Sequence[str]  # xxh3-64 of each chunk, from its first array to its last
    marker_pixels: Sequence[int]
    origin: Origin | None  # None if another program made the first copy

    def to_json(self, body_digests: Sequence[str]) -> Json:
        origin = asdict(self.origin) | {"complete": self.origin.complete} if self.origin else {}
        return origin | {
            "version": _VERSION,
            "body": _body_tag(body_digests),
            "chunk_xxh3": list(self.chunk_checksums),
            "marker_pixels": list(self.marker_pixels),
        }


def _body_tag(digests: Sequence[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def read_extension(scientific: Json, digests: Sequence[str], chunks: int, pixels: int) -> Extension | None:
    """None if it is absent, of another version, or left over from a body since rewritten."""
    found = scientific.get("extensions", {}).get(KEY)
    if not isinstance(found, dict):
        return None
    if found.get("version") != _VERSION or found.get("body") != _body_tag(digests):
        return None
    checksums = _texts(found, "chunk_xxh3")
    require(
        len(checksums) == chunks and all(re.fullmatch("[0-9a-f]{16}", text) for text in checksums),
        "chunk_xxh3 must hold one checksum for each chunk",
    )
    markers = of_kind(found.get("marker_pixels"), list, "marker_pixels")
    origin = None
    if "complete" in found:
        origin = Origin(
            of_kind(found.get("selection"), dict, "selection"),
            of_kind(found.get("scan_shape_from"), str, "scan_shape_from"),
            of_kind(found.get("fingerprint"), str, "fingerprint"),
            _texts(found, "left_out"),
            _texts(found, "must_keep"),
        )
    return Extension(
        checksums, [integer(pixel, "a marker pixel", 0, pixels - 1) for pixel in markers], origin
    )


def _texts(section: Json, key: str) -> tuple[str, ...]:
    return tuple(of_kind(item, str, f"each of {key}") for item in of_kind(section.get(key), list, key))

"""Comparing what a header says about its source with the source."""

from collections.abc import Iterator

import numpy as np

from qem_dask.errors import MismatchError, damaged
from qem_dask.format.embedded import EmbeddedFile, embedded_files
from qem_dask.format.encoding import unpack_mask
from qem_dask.format.fields import FormatError, Json
from qem_dask.format.header import Header
from qem_dask.sources.attachments import Attachment
from qem_dask.sources.options import Selection
from qem_dask.sources.source import Source
from qem_dask.text import listed, shape_text


def mismatch(name: object, source: Source, cause: str) -> MismatchError:
    return MismatchError(
        f"{name} does not match {source.name}: {cause}\nKeep the source, and convert it again."
    )


def recorded_selection(header: Header, name: object) -> Selection:
    """The choices that the file was converted with."""
    origin = header.extension and header.extension.origin
    chosen, encoding = origin.selection if origin else {}, header.encoding
    try:
        rows, columns = map(int, chosen.get("planned_scan_shape", encoding.shape[:2]))
        flags = unpack_mask(chosen["flags"], encoding.detector) if "flags" in chosen else None
        dataset, channel = (
            None if chosen.get(key) is None else str(chosen[key]) for key in ("dataset", "channel")
        )
        if min(rows, columns) < 1:
            raise ValueError
    except (TypeError, ValueError):
        raise damaged(name, "its record of the source's selection is malformed") from None
    return Selection((rows, columns), dataset, channel, bool(chosen.get("allow_incomplete")), flags)


def unpacked_files(metadata: Json, name: object) -> Iterator[tuple[EmbeddedFile, bytes]]:
    try:
        for embedded in embedded_files(metadata):
            yield embedded, embedded.content()
    except FormatError as error:
        raise damaged(name, error) from None


def compare_header(header: Header, name: object, source: Source) -> list[Attachment]:
    """Raise unless shape, type, mask and embedded files are the source's. Returns those not embedded."""
    encoding = header.encoding
    if (encoding.shape, encoding.dtype) != (source.shape, source.dtype):
        held, wanted = (f"{shape_text(each.shape)} {each.dtype}" for each in (encoding, source))
        raise mismatch(name, source, f"it holds {held}, the source {wanted}.")
    # The source was opened in the file's shape, which says nothing unless a person chose that shape.
    origin, own = header.extension and header.extension.origin, source.own_raster
    was_chosen = origin and origin.scan_shape_from == "user"
    if own and not was_chosen and own[0] * own[1] >= source.frames and own[1] != encoding.shape[1]:
        raise mismatch(
            name, source, f"its scan is {shape_text(encoding.shape[:2])}, the source's {shape_text(own)}."
        )
    # An array has no mask of its own to compare.
    if source.path and (differing := np.argwhere(encoding.valid != source.valid)).size:
        raise mismatch(
            name, source, f"the masks differ at pixels {listed(map(tuple, differing.tolist()), 5)}."
        )
    remaining = list(source.attachments)
    for embedded, content in unpacked_files(header.metadata, name) if source.path else ():
        # Files may have been renamed since, so any with the same role may be the one.
        peers = [attachment for attachment in remaining if attachment.role == embedded.role]
        equal = next((peer for peer in peers if peer.equals(content)), None)
        if equal is None:
            state = "differs from the source's" if peers else "has no counterpart in the source"
            raise mismatch(name, source, f"its embedded {embedded.role} {embedded.name} {state}.")
        remaining.remove(equal)
    return remaining + _shards_not_described(header, source)


def _shards_not_described(header: Header, source: Source) -> list[Attachment]:
    """The shards with small values of their own that the header lacks, as another program's would."""
    held = header.document["scientific_metadata"]["source_metadata"]
    return [
        Attachment("skeleton", file)
        for file in source.files
        if not source.shard_fields.get(file.path, {}).items() <= held.items()
    ]

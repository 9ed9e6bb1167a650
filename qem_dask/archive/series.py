"""Telling of a part what only its whole series shows: whether it is complete, and which parts are missing."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qem_dask.format.envelope import Part
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.parts import Parts, parts_beside
from qem_dask.sources.qem import BodyReader, known_omissions, open_header, qem_source
from qem_dask.sources.source import Source
from qem_dask.storage.urls import Url
from qem_dask.util.fields import Json
from qem_dask.util.text import warn_user


def with_their_series(facts: Mapping[Path | Url, Json]) -> list[Json]:
    """Return the facts of some files. A part is complete if its series is, and lists the series' files.

    The parts of a series are sought in one folder.
    """
    known: dict[Any, Json] = {}  # by folder and series
    results = []
    for place, own in facts.items():
        if own["kind"] != "qem" or not (own["series"] and own["series"]["series_id"]):
            results.append(own)
            continue
        key = (str(place).removesuffix(place.name), own["series"]["series_id"])
        if key not in known:
            known[key] = _about_series(parts_beside(place, Part(**own["series"])), facts)
        about = known[key]
        left_out = list(dict.fromkeys([*about["left_out"], *own["left_out"][1:]]))
        results.append(
            own
            | {
                "series": own["series"] | {"files": about["files"], "missing": about["missing"]},
                "complete": not left_out,
                "left_out": left_out,
                "must_keep": own["must_keep"] if left_out else [],
            }
        )
    return results


def warn_of_missing_parts(sources: Sequence[Source]) -> None:
    """Warn if several of these scans are parts of a series that lacks one, as when a pattern found them."""
    given = defaultdict[str, list[tuple[Any, Part]]](list)
    for source in sources:
        origin = source.description.origin if isinstance(source, EncodedSource) else None
        if origin and origin.part and origin.part.series_id and isinstance(source.reader, BodyReader):
            given[origin.part.series_id].append((source.reader.path, origin.part))
    for (place, part), *others in given.values():
        indices = {part.index, *(other.index for _, other in others)}
        if others and len(indices) < part.count:
            parts = parts_beside(place, part)
            parts.found.update({other.index: path for path, other in others})
            for omission in parts.omissions:
                warn_user(f"The series of {place} lacks {omission}.")


def _about_series(parts: Parts[Any], facts: Mapping[Path | Url, Json]) -> Json:
    left_out = list(parts.omissions)
    for place in parts.files:
        own = facts[place]["left_out"] if place in facts else _omissions_of(place)
        left_out += own[1:]  # the first is the other parts
    return {"files": list(map(str, parts.files)), "missing": parts.missing, "left_out": left_out}


def _omissions_of(place: Path | Url) -> list[str]:
    return known_omissions(qem_source(place, open_header(place)))

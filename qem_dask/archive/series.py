"""Adding to what `info` and `catalog` say of a part what only its whole series can tell."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qem_dask.format.envelope import Part
from qem_dask.sources.parts import Parts, parts_beside
from qem_dask.sources.qem import known_omissions, open_header, qem_source
from qem_dask.storage.urls import Url
from qem_dask.util.fields import Json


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


def _about_series(parts: Parts[Any], facts: Mapping[Path | Url, Json]) -> Json:
    left_out = list(parts.omissions)
    for place in parts.files:
        own = facts[place]["left_out"] if place in facts else _omissions_of(place)
        left_out += own[1:]  # the first is the other parts
    return {"files": list(map(str, parts.files)), "missing": parts.missing, "left_out": left_out}


def _omissions_of(place: Path | Url) -> list[str]:
    return known_omissions(qem_source(place, open_header(place)))

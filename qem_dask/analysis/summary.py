"""Describing a .qem or a source without reading its frames."""

import copy
import html
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from qem_dask.errors import SourceError
from qem_dask.format import parity
from qem_dask.format.calibration import date_in, known_json, nominal_step
from qem_dask.reports.archive import part_text, specimen_text
from qem_dask.reports.converting import axes_text, nominal_step_text
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.qem import BodyReader, known_omissions, was_verified
from qem_dask.sources.source import Source
from qem_dask.storage.urls import Url
from qem_dask.util.fields import FormatError
from qem_dask.util.text import escaped, listed, shape_text, size_text

_CALIBRATION_LABELS = {
    "voltage_kv": ("voltage", "kV"),
    "semiangle_mrad": ("semi-angle", "mrad"),
    "dwell_time_us": ("dwell time", "us"),
    "camera_length_mm": ("camera length", "mm"),
    "scan_sampling_a": ("scan step", "angstrom"),
    "detector_sampling_mrad": ("detector step", "mrad"),
    "detector_sampling_inv_a": ("detector step", "1/angstrom"),
    "rotation_deg": ("rotation", "degrees"),
    "mirrored": ("mirrored", ""),
}


def describe(source: Source) -> dict[str, Any]:
    """Return the facts that `info` reports of a source, as plain JSON values."""
    return {
        "path": source.name,
        "shape": list(source.shape),
        "dtype": source.dtype.name,
        "bytes": source.size,
        "dense_bytes": source.frames * source.valid.size * source.dtype.itemsize,
        "flagged_pixels": int(np.count_nonzero(~source.valid)),
        "source_format": source.scientific.get("source_format", "unknown"),
        "calibration": known_json(source.scientific),
        "nominal_scan_step_a": nominal_step(source.scientific),
        "sample": copy.deepcopy(source.scientific.get("sample")),
        "processing": [record["operation"] for record in source.scientific["processing"]],
    } | _with_history(source, source.facts())


def _with_history(source: Source, facts: dict[str, Any]) -> dict[str, Any]:
    """Add to the facts when the scan was acquired, and whether it is complete, verified and protected."""
    if isinstance(source, EncodedSource) and (left_out := known_omissions(source)):
        facts = facts | {"complete": False, "left_out": left_out}
    return facts | {
        # Early copies have their date only among the source's fields.
        "acquired": facts["acquired"] or date_in(source.scientific.get("source_metadata", {})),
        "notes": facts.get("notes", []),
        "verified_earlier": was_verified(source),
        "protected": isinstance(source.reader, BodyReader) and _has_parity(source.reader.path),
    }


def _has_parity(place: Path | Url) -> bool:
    """Tell whether a parity file that belongs to this .qem lies beside it."""
    if isinstance(place, Path):
        return parity.is_protected(place)
    with suppress(SourceError, FormatError):
        beside = place.with_ending(parity.ENDING).open()
        label = parity.Label.unpack(beside.read(parity.LABEL_BYTES))
        return label.layout.parity_bytes == beside.size and label.prefix == place.open().read(
            len(label.prefix)
        )
    return False


def fact_rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the facts as labels and values for people. The file's own text in them is not yet escaped."""
    shape = facts["shape"]
    counts = int(np.prod(shape, dtype=object))
    origin = f" (from: {facts['scan_shape_from']})" if facts["scan_shape_from"] else ""
    stored = facts.get("stored_dtype", facts["dtype"])
    rows = [
        ("scan", shape_text(shape[:2]) + origin),
        ("detector", f"{shape_text(shape[2:])}, {facts['flagged_pixels']:,} flagged"),
        ("type", facts["dtype"] + (f", stored as {stored}" if stored != facts["dtype"] else "")),
        (
            "size",
            f"{size_text(facts['bytes'])}, {8 * facts['bytes'] / counts:.3g} bits a count "
            f"({size_text(facts['dense_bytes'])} dense)",
        ),
        ("source format", facts["source_format"]),
    ]
    for name, value in facts["calibration"].items():
        label, unit = _CALIBRATION_LABELS[name]
        if isinstance(value, bool):
            rows.append((label, "yes" if value else "no"))
        else:
            rows.append((label, f"{', '.join(f'{each:g}' for each in np.atleast_1d(value))} {unit}"))
    nominal = facts["nominal_scan_step_a"]
    optional = (
        ("nominal step", nominal and nominal_step_text(nominal)),
        ("axes", facts["axes"] and axes_text(facts["axes"], facts["axes_from"])),
        ("series", facts["series"] and part_text(facts["series"])),
        ("acquired", facts["acquired"]),
        ("specimen", specimen_text(facts["sample"])),
        *(("note", f"{note['text']} ({note['date'][:10]})") for note in facts["notes"]),
    )
    rows += [(label, value) for label, value in optional if value]
    if facts["kind"] == "source":
        rows += [("storage", facts["storage"]), ("files", listed(facts["files"], 6))]
    else:
        rows += [
            ("codec", facts["codec"]),
            ("bytes", ", ".join(f"{name} {size_text(size)}" for name, size in facts["byte_ledger"].items())),
            ("processing", listed(facts["processing"])),
            ("embedded", listed(facts["embedded_files"]) or "nothing"),
            ("verified earlier", {True: "yes", False: "no", None: "not recorded"}[facts["verified_earlier"]]),
            ("complete", {True: "yes", False: "NO", None: "not recorded"}[facts["complete"]]),
            ("protected", "yes, by parity" if facts["protected"] else "no"),
        ]
    lists = (("left out", facts["left_out"]), ("must keep", facts.get("must_keep")))
    return rows + [(label, listed(items)) for label, items in lists if items]


def scan_card(source: Source, location: str) -> str:
    """Return the HTML table that a notebook shows for a scan."""

    def as_html(text: object) -> str:
        # Jupyter would typeset what stands between dollar signs.
        return html.escape(escaped(text)).replace("$", "<span>$</span>")

    held = {
        "file": "on disk, read as needed",
        "host": "encoded, in host memory",
        "gpu": "encoded, in GPU memory",
    }
    rows = [row for row in fact_rows(describe(source)) if row[0] not in ("bytes", "processing", "files")]
    cells = "".join(
        f'<tr><th style="text-align:left">{label}</th><td style="text-align:left">{as_html(value)}</td></tr>'
        for label, value in [("held", held[location]), *rows]
    )
    title = f"<strong>{as_html(Path(source.name).name)}</strong>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{title}<table>{cells}</table></div>'

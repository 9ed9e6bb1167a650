"""Describing a .qem or a source without reading its frames."""

import copy
import html
from pathlib import Path
from typing import Any

import numpy as np

from qem_dask.format.calibration import known_json, nominal_step
from qem_dask.reports import axes_text, nominal_step_text
from qem_dask.sources.source import Source
from qem_dask.support.text import harmless, listed, shape_text, size_text

_CALIBRATION_LABELS = {
    "voltage_kv": ("voltage", "kV"),
    "semiangle_mrad": ("semi-angle", "mrad"),
    "dwell_time_us": ("dwell time", "us"),
    "camera_length_mm": ("camera length", "mm"),
    "scan_sampling_a": ("scan step", "angstrom"),
    "detector_sampling_mrad": ("detector step", "mrad"),
    "detector_sampling_inv_a": ("detector step", "1/angstrom"),
}


def describe(source: Source) -> dict[str, Any]:
    """Plain JSON values."""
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
    } | source.facts()


def fact_rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    """Labels and values for people. The values are still the file's own text."""
    shape, counts = facts["shape"], int(np.prod(facts["shape"], dtype=object))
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
        rows.append((label, f"{', '.join(f'{each:g}' for each in np.atleast_1d(value))} {unit}"))
    sample, nominal = facts["sample"] or {}, facts["nominal_scan_step_a"]
    optional = (
        ("nominal step", nominal and nominal_step_text(nominal)),
        ("axes", facts["axes"] and axes_text(facts["axes"], facts["axes_from"])),
        ("acquired", facts["acquired"]),
        ("specimen", sample.get("name") or sample.get("id") or listed(sample.get("components", ()))),
    )
    rows += [(label, value) for label, value in optional if value]
    if facts["kind"] == "source":
        rows += [("storage", facts["storage"]), ("files", listed(facts["files"], 6))]
    else:
        rows += [
            ("codec", f"{facts['codec']} ({facts['codec_name']})"),
            ("bytes", ", ".join(f"{name} {size_text(size)}" for name, size in facts["byte_ledger"].items())),
            ("processing", listed(facts["processing"])),
            ("embedded", listed(facts["embedded_files"]) or "nothing"),
            ("complete", {True: "yes", False: "NO", None: "not recorded"}[facts["complete"]]),
        ]
    lists = (("left out", facts["left_out"]), ("must keep", facts.get("must_keep")))
    return rows + [(label, listed(items)) for label, items in lists if items]


def scan_card(source: Source, location: str) -> str:
    def escaped(text: object) -> str:
        # Jupyter would typeset what stands between dollar signs.
        return html.escape(harmless(text)).replace("$", "<span>$</span>")

    held = {
        "file": "on disk, read as needed",
        "host": "encoded, in host memory",
        "gpu": "encoded, in GPU memory",
    }
    rows = [row for row in fact_rows(describe(source)) if row[0] not in ("bytes", "processing", "files")]
    cells = "".join(
        f'<tr><th style="text-align:left">{label}</th><td style="text-align:left">{escaped(value)}</td></tr>'
        for label, value in [("held", held[location]), *rows]
    )
    title = f"<strong>{escaped(Path(source.name).name)}</strong>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{title}<table>{cells}</table></div>'

"""Describing a .qem or a source without reading its frames."""

import html
from typing import Any

import numpy as np

from qem_dask.errors import damaged
from qem_dask.format.calibration import read_calibration
from qem_dask.format.embedded import embedded_files
from qem_dask.format.fields import FormatError
from qem_dask.format.header import Header
from qem_dask.reading.opened import Opened
from qem_dask.sources.source import Source
from qem_dask.text import harmless, listed, shape_text, size_text

_CALIBRATION_LABELS = {
    "voltage_kv": ("voltage", "kV"),
    "semiangle_mrad": ("semi-angle", "mrad"),
    "dwell_time_us": ("dwell time", "us"),
    "camera_length_mm": ("camera length", "mm"),
    "scan_sampling_a": ("scan step", "angstrom"),
    "detector_sampling_mrad": ("detector step", "mrad"),
    "detector_sampling_inv_a": ("detector step", "1/angstrom"),
}


def describe(opened: Opened) -> dict[str, Any]:
    """Plain JSON values."""
    store, content = opened.store, opened.content
    known = read_calibration(opened.scientific).known()
    facts = {
        "path": str(opened.path),
        "kind": "qem" if isinstance(content, Header) else "source",
        "shape": list(store.shape),
        "dtype": store.dtype.name,
        "bytes": opened.size,
        "dense_bytes": store.shape[0] * store.shape[1] * store.valid.size * store.dtype.itemsize,
        "flagged_pixels": int(np.count_nonzero(~store.valid)),
        "source_format": opened.scientific.get("source_format", "unknown"),
        "calibration": {
            name: list(value) if isinstance(value, tuple) else value for name, value in known.items()
        },
        "processing": [record["operation"] for record in opened.scientific["processing"]],
    }
    return facts | (_file_facts(opened, content) if isinstance(content, Header) else _source_facts(content))


def byte_ledger(header: Header) -> dict[str, int]:
    """Where every byte of the file goes."""
    ledger = {"header": header.body_offset}
    for index, name in enumerate(header.encoding.codec.array_roles):
        ledger[name] = ledger.get(name, 0) + sum(chunk.arrays[index].size for chunk in header.chunks)
    return ledger | {"padding": header.body_offset + header.body_bytes - sum(ledger.values())}


def _file_facts(opened: Opened, header: Header) -> dict[str, Any]:
    origin = header.extension.origin if header.extension else None
    try:
        embedded = [file.name for file in embedded_files(header.metadata)]
    except FormatError as error:
        raise damaged(opened.path, error) from None
    return {
        "codec": header.encoding.codec.label,
        "codec_name": header.encoding.codec.name,
        "stored_dtype": header.encoding.stored_dtype.name,
        "chunks": len(header.chunks),
        "byte_ledger": byte_ledger(header),
        "embedded_files": embedded,
        "scan_shape_from": origin.scan_shape_from if origin else None,
        "complete": origin.complete if origin else None,
        "left_out": list(origin.left_out) if origin else [],
        "must_keep": list(origin.must_keep) if origin else [],
    }


def _source_facts(source: Source) -> dict[str, Any]:
    return {
        "storage": source.storage,
        "files": [source.relative_name(file.path) for file in source.files],
        "scan_shape_from": source.scan_shape_from,
        "left_out": [leftover.what for leftover in source.leftovers],
        "warnings": list(source.warnings),
    }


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


def scan_card(opened: Opened, location: str) -> str:
    def escaped(text: object) -> str:
        # Jupyter would typeset what stands between dollar signs.
        return html.escape(harmless(text)).replace("$", "<span>$</span>")

    held = {
        "file": "on disk, read as needed",
        "host": "encoded, in host memory",
        "gpu": "encoded, in GPU memory",
    }
    rows = [row for row in fact_rows(describe(opened)) if row[0] not in ("bytes", "processing", "files")]
    cells = "".join(
        f'<tr><th style="text-align:left">{label}</th><td style="text-align:left">{escaped(value)}</td></tr>'
        for label, value in [("held", held[location]), *rows]
    )
    title = f"<strong>{escaped(opened.path.name)}</strong>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{title}<table>{cells}</table></div>'

"""The report on a conversion."""

from pathlib import Path

from qem_dask.codecs.base import Encoding
from qem_dask.codecs.standard import STANDARD
from qem_dask.format.calibration import known_json, nominal_step
from qem_dask.format.header import Origin
from qem_dask.metadata.selection import GUESSED
from qem_dask.reports import ConversionReport
from qem_dask.sources.source import Source
from qem_dask.util.fields import Json
from qem_dask.util.text import size_text


def conversion_report(
    source: Source, encoding: Encoding, origin: Origin, scientific: Json, path: Path | None
) -> ConversionReport:
    """Start a report with all that is known without the body."""
    return ConversionReport(
        source=source.path,
        output=path,
        status="converted",
        shape=source.shape,
        dtype=source.dtype.name,
        stored_dtype=encoding.stored_dtype.name,
        codec=encoding.codec.label,
        source_bytes=source.size,
        output_bytes=0,
        backend="",
        complete=origin.complete,
        left_out=origin.left_out,
        must_keep=source.paths_of(origin.must_keep),
        scan_shape_guessed=origin.scan_shape_from == GUESSED,
        body_sha256=(),
        axes=origin.axes or None,
        axes_from=origin.axes_from or None,
        calibration=known_json(scientific),
        nominal_scan_step_a=nominal_step(scientific),
    )


def larger_warning(report: ConversionReport, *, declined: bool) -> str:
    sizes = f"{size_text(report.output_bytes)} against {size_text(report.source_bytes)}"
    outcome = "It was not kept." if declined else "--skip-larger declines such a result."
    advice = " --codec compact makes smaller files." if report.codec == STANDARD.label else ""
    return f"{report.output or 'The result'} is larger than its source: {sizes}. {outcome}{advice}"

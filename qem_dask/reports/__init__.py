"""The reports that the public functions return, and their text.

Later versions may add fields, so fields are given by keyword only.
"""

from qem_dask.reports.archive import (
    AmendmentReport,
    ArchiveReport,
    CatalogReport,
    ProtectionReport,
    RepairReport,
    ValidationReport,
    part_text,
    specimen_text,
)
from qem_dask.reports.base import Failure
from qem_dask.reports.converting import (
    BatchReport,
    ConversionReport,
    PassedOver,
    VerificationReport,
    axes_text,
    batch_text,
    log_line,
    nominal_step_text,
)
from qem_dask.reports.doctor import BackendCheck, DoctorReport, ExtraCheck
from qem_dask.reports.exporting import ExportReport

__all__ = [
    "AmendmentReport",
    "ArchiveReport",
    "BackendCheck",
    "BatchReport",
    "CatalogReport",
    "ConversionReport",
    "DoctorReport",
    "ExportReport",
    "ExtraCheck",
    "Failure",
    "PassedOver",
    "ProtectionReport",
    "RepairReport",
    "ValidationReport",
    "VerificationReport",
    "axes_text",
    "batch_text",
    "log_line",
    "nominal_step_text",
    "part_text",
    "specimen_text",
]

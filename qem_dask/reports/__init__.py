"""The reports that the public functions return, and their text.

Later versions may add fields, so fields are given by keyword only.
"""

from qem_dask.reports.archive import (
    AmendmentReport,
    AuditReport,
    CatalogReport,
    Change,
    ProtectionReport,
    RepairReport,
    ValidationReport,
    part_text,
    specimen_text,
)
from qem_dask.reports.base import Failure
from qem_dask.reports.batch import BatchReport, PassedOver
from qem_dask.reports.converting import (
    ConversionReport,
    axes_text,
    log_line,
    nominal_step_text,
)
from qem_dask.reports.doctor import BackendCheck, DoctorReport, ExtraCheck
from qem_dask.reports.exporting import ExportReport
from qem_dask.reports.other_files import OtherFile
from qem_dask.reports.restoring import RestoreReport
from qem_dask.reports.verifying import VerificationReport

__all__ = [
    "AmendmentReport",
    "AuditReport",
    "BackendCheck",
    "BatchReport",
    "CatalogReport",
    "Change",
    "ConversionReport",
    "DoctorReport",
    "ExportReport",
    "ExtraCheck",
    "Failure",
    "OtherFile",
    "PassedOver",
    "ProtectionReport",
    "RepairReport",
    "RestoreReport",
    "ValidationReport",
    "VerificationReport",
    "axes_text",
    "log_line",
    "nominal_step_text",
    "part_text",
    "specimen_text",
]

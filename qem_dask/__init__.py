"""Lossless conversion of 4D-STEM scans to .qem, on GPUs and CPUs, with Dask.

The names in `__all__` are the public interface, which later versions keep. Every submodule is private.
"""

from importlib import import_module as _import_module
from pkgutil import extend_path as _extend_path
from typing import TYPE_CHECKING as _TYPE_CHECKING

from qem_dask import execution as _execution  # noqa: F401  (it watches for forks)
from qem_dask._version import VERSION as __version__
from qem_dask.errors import (
    DamagedFileError,
    IncompleteSourceError,
    MismatchError,
    NoBeamError,
    OutputError,
    QemError,
    QemWarning,
    SourceError,
    UsageError,
    WorkerError,
)

# In a checkout's root this folder hides an installed wheel, which has the compiled extension.
__path__ = _extend_path(__path__, __name__)

if _TYPE_CHECKING:
    from qem_dask.api.cataloguing import catalog
    from qem_dask.api.converting import conversion_graph, convert
    from qem_dask.api.doctoring import doctor
    from qem_dask.api.exporting import export, preview
    from qem_dask.api.opening import file_reader, info, load, open
    from qem_dask.api.preserving import amend, protect, repair
    from qem_dask.api.restoring import restore
    from qem_dask.api.scan import Scan
    from qem_dask.api.series import Series
    from qem_dask.api.validating import validate
    from qem_dask.api.verifying import verification_graph, verify
    from qem_dask.api.viewing import view
    from qem_dask.api.watching import watch
    from qem_dask.exports.simulation import simulate
    from qem_dask.format.calibration import Calibration
    from qem_dask.reports.archive import (
        AmendmentReport,
        AuditReport,
        CatalogReport,
        ProtectionReport,
        RepairReport,
    )
    from qem_dask.reports.batch import ArchiveReport, BatchReport
    from qem_dask.reports.converting import ConversionReport
    from qem_dask.reports.doctor import DoctorReport
    from qem_dask.reports.exporting import ExportReport
    from qem_dask.reports.restoring import RestoreReport
    from qem_dask.reports.verifying import ValidationReport, VerificationReport

# Imported on first use, so that --help does not wait for Dask, h5py and NumPy.
_MODULES = {
    "api.cataloguing": ("catalog",),
    "api.converting": ("conversion_graph", "convert"),
    "api.doctoring": ("doctor",),
    "api.exporting": ("export", "preview"),
    "api.opening": ("file_reader", "info", "load", "open"),
    "api.preserving": ("amend", "protect", "repair"),
    "api.restoring": ("restore",),
    "api.validating": ("validate",),
    "api.verifying": ("verification_graph", "verify"),
    "api.viewing": ("view",),
    "api.watching": ("watch",),
    "format.calibration": ("Calibration",),
    "reports.archive": (
        "AmendmentReport",
        "AuditReport",
        "CatalogReport",
        "ProtectionReport",
        "RepairReport",
    ),
    "reports.batch": ("ArchiveReport", "BatchReport"),
    "reports.converting": ("ConversionReport",),
    "reports.doctor": ("DoctorReport",),
    "reports.exporting": ("ExportReport",),
    "reports.restoring": ("RestoreReport",),
    "reports.verifying": ("ValidationReport", "VerificationReport"),
    "api.scan": ("Scan",),
    "api.series": ("Series",),
    "exports.simulation": ("simulate",),
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names}

__all__ = [
    "AmendmentReport",
    "ArchiveReport",
    "AuditReport",
    "BatchReport",
    "Calibration",
    "CatalogReport",
    "ConversionReport",
    "DamagedFileError",
    "DoctorReport",
    "ExportReport",
    "IncompleteSourceError",
    "MismatchError",
    "NoBeamError",
    "OutputError",
    "ProtectionReport",
    "QemError",
    "QemWarning",
    "RepairReport",
    "RestoreReport",
    "Scan",
    "Series",
    "SourceError",
    "UsageError",
    "ValidationReport",
    "VerificationReport",
    "WorkerError",
    "__version__",
    "amend",
    "catalog",
    "conversion_graph",
    "convert",
    "doctor",
    "export",
    "file_reader",
    "info",
    "load",
    "open",
    "preview",
    "protect",
    "repair",
    "restore",
    "simulate",
    "validate",
    "verification_graph",
    "verify",
    "view",
    "watch",
]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULE_OF:
            globals()[name] = getattr(_import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
            return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""The report of `doctor`."""

from dataclasses import dataclass
from typing import Literal

from qem_dask.reports.base import Report
from qem_dask.util.text import listed


@dataclass(frozen=True, kw_only=True)
class BackendCheck(Report):
    """What `doctor` found out about one backend.

    Attributes
    ----------
    name
        The backend's name, as `--backend` takes it.
    status
        `works`, `failed`, `absent` if there is no such device, or `not installed`.
    devices
        A description of each device.
    problem
        Why the backend failed, or None.
    extra
        The extra that the backend needs on this machine, or None.
    counts_compared
        How many counts the trial conversions compared.

    Examples
    --------
    >>> {check.name: check.status for check in qem_dask.doctor().backends}["cpu"]
    'works'
    """

    name: str
    status: Literal["works", "failed", "absent", "not installed"]
    devices: tuple[str, ...]
    problem: str | None
    extra: str | None
    counts_compared: int

    def _lines(self) -> list[str]:
        verdict = {
            "works": "works: it converted and verified a tiny scan",
            "failed": f"FAILED: {self.problem}",
            "absent": "no GPU found",
            "not installed": f"not tried: it needs the extra {self.extra}",
        }[self.status]
        first, *rest = *verdict.splitlines(), *self.devices
        return [f"  {self.name:<9}{first}", *(f"{'':<11}{line}" for line in rest)]


@dataclass(frozen=True, kw_only=True)
class ExtraCheck(Report):
    """Whether one extra, a set of optional packages, is installed.

    Attributes
    ----------
    name, purpose
        The extra's name, and what it is for.
    installed
        Whether all its packages are there.
    install
        The line that would install the extra, or None.

    Examples
    --------
    >>> "viewer" in [extra.name for extra in qem_dask.doctor().extras]
    True
    """

    name: str
    purpose: str
    installed: bool
    install: str | None

    def _lines(self) -> list[str]:
        if self.installed:
            return [f"  {self.name:<9}installed, for {self.purpose}"]
        return [f"  {self.name:<9}not installed. For {self.purpose}, run:", f"{'':<11}{self.install}"]


@dataclass(frozen=True, kw_only=True)
class DoctorReport(Report):
    """What `doctor` found installed, and whether it works.

    Attributes
    ----------
    ok
        Whether all that is present works. A missing GPU or extra is no failure.
    auto
        The backend that is taken by default.
    versions, system
        The packages' versions by name, and the operating system.
    backends
        A check of each backend.
    extras
        A check of each extra.
    seconds
        How long the work took.

    Examples
    --------
    >>> qem_dask.doctor().versions["qem-dask"] == qem_dask.__version__
    True
    """

    ok: bool
    versions: dict[str, str]
    system: str
    backends: tuple[BackendCheck, ...]
    auto: str | None
    extras: tuple[ExtraCheck, ...]
    seconds: float

    def _lines(self) -> list[str]:
        program, python, *libraries = (f"{name} {version}" for name, version in self.versions.items())
        failed = listed(each.name for each in self.backends if each.status == "failed")
        verdict = f"FAILED: {failed}." if failed else "All that is present works."
        if self.auto:
            verdict += (
                f" Use --backend {self.auto}." if failed else f" By default, {self.auto} does the work."
            )
        return [
            f"{program}, {python}, {self.system}",
            *(f"  {listed(libraries[first : first + 5])}" for first in range(0, len(libraries), 5)),
            "",
            "Backends",
            *(line for each in self.backends for line in each._lines()),
            "",
            "Extras",
            *(line for each in self.extras for line in each._lines()),
            "",
            verdict,
        ]

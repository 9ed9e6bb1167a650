"""`doctor`. Each backend is tried in a process of its own, since a bad driver may crash or hang."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path

import qem_dask
from qem_dask._version import VERSION
from qem_dask.backends import Kind, kinds
from qem_dask.errors import OutputError
from qem_dask.reports.doctor import BackendCheck, DoctorReport, ExtraCheck
from qem_dask.util.extras import EXTRAS, extra_line, has_modules, is_installed
from qem_dask.util.fields import Json
from qem_dask.util.text import reason

_LIBRARIES = ("numpy", "dask", "distributed", "h5py", "hdf5plugin")
_EXTRAS_OF_NO_BACKEND = ("formats", "viewer", "s3")
_TIMEOUT_SECONDS = 180  # a GPU's first run compiles its kernels
_START = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import run_trial; run_trial(*sys.argv[1:3])"
)
_RESULTS = "results.json"


def doctor() -> DoctorReport:
    """Show what is installed, and try the CPU and each GPU.

    Each backend that is present converts and verifies a tiny scan in both codecs, and must write the same
    bytes as the CPU. For each missing extra, the report has the line that installs the extra into this very
    Python.

    Returns
    -------
    DoctorReport
        Its `ok` says whether all that is present works. A backend that fails raises nothing.

    Examples
    --------
    >>> report = qem_dask.doctor()
    >>> [check.status for check in report.backends if check.name == "cpu"]
    ['works']
    """
    started = time.perf_counter()
    names = [kind.names[0] for kind in kinds()]
    try:
        with tempfile.TemporaryDirectory(prefix="qem-dask-") as folder, ThreadPoolExecutor() as pool:
            found = dict(zip(names, pool.map(partial(_try_backend, Path(folder)), names), strict=True))
    except OSError as error:
        raise OutputError(
            f"Cannot work in the temporary folder: {reason(error)}. Set TMPDIR to another."
        ) from None
    backends = tuple(_backend_check(name, found[name], found["cpu"]) for name in names)
    extras = [*filter(None, (backend.extra for backend in backends)), *_EXTRAS_OF_NO_BACKEND]
    suited = (each.name for each in backends if each.status == "works" and found[each.name]["suits_auto"])
    return DoctorReport(
        ok=not any(backend.status == "failed" for backend in backends),
        versions=_versions(),
        system=platform.platform(),
        backends=backends,
        auto=next(suited, None),
        extras=tuple(map(_extra_check, extras)),
        seconds=time.perf_counter() - started,
    )


def _versions() -> dict[str, str]:
    packages = metadata.packages_distributions()
    modules = [*_LIBRARIES, *(module for extra in EXTRAS.values() for module in extra.modules)]
    names = (name for module in modules for name in packages.get(module, ()))
    return {"qem-dask": VERSION, "Python": platform.python_version()} | {
        name: metadata.version(name) for name in names
    }


def _extra_check(name: str) -> ExtraCheck:
    line = None if is_installed(name) else extra_line(name)
    return ExtraCheck(name=name, purpose=EXTRAS[name].purpose, installed=line is None, install=line)


def _try_backend(root: Path, name: str) -> Json:
    """Run one backend's trial in a new process, and return what the trial recorded before it ended."""
    folder = root / name
    folder.mkdir()
    (folder / _RESULTS).write_text("{}")
    command = [sys.executable, "-c", _START, name, str(folder), *map(str, sys.path)]
    try:
        ended = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
        )
        last_line = ended.stderr.decode(errors="replace").strip().splitlines()[-1:]
        problem = ": ".join([f"its process ended with status {ended.returncode}", *last_line])
    except subprocess.TimeoutExpired:
        problem = f"it did not finish in {_TIMEOUT_SECONDS} s"
    found: Json = json.loads((folder / _RESULTS).read_text())
    return {"status": "failed", "problem": problem} | found


def _backend_check(name: str, found: Json, cpu: Json) -> BackendCheck:
    """Turn a trial's results into a report. A backend that writes other bytes than the CPU has failed."""
    status, problem = found["status"], found["problem"]
    if status == cpu["status"] == "works" and found["digests"] != cpu["digests"]:
        status, problem = "failed", "it writes other bytes than the CPU"
    return BackendCheck(
        name=name,
        status=status,
        devices=tuple(found.get("devices", ())),
        problem=problem,
        extra=found.get("extra"),
        counts_compared=found.get("counts_compared", 0),
    )


# In the backend's own process


def run_trial(name: str, folder: str) -> None:
    """Try a backend. Each result goes to a file at once, which outlasts a crash and a driver's printing."""
    found: Json = {}

    def record(more: Json) -> None:
        found.update(more)
        Path(folder, _RESULTS).write_text(json.dumps(found))

    try:
        kind = next((kind for kind in kinds() if name in kind.names), None)
        for more in _trial_steps(kind, Path(folder)) if kind else [{"status": "absent", "problem": None}]:
            record(more)
    except Exception as error:  # drivers and their bindings raise many kinds
        record({"status": "failed", "problem": reason(error).strip()})
    os._exit(0)  # tidying up after Dask and a GPU takes long


def _trial_steps(kind: Kind, folder: Path) -> Iterator[Json]:
    """Find a kind of device, and convert and verify a tiny scan on it. Yields each step's results."""
    name = kind.names[0]
    extra = kind.extra()
    yield {"extra": extra}
    yield {"devices": kind.describe()}

    from qem_dask.backends.choice import working_backends

    backends, problem = working_backends(kind)
    if problem and extra and not has_modules(extra):
        yield {"status": "not installed", "problem": None}
        return
    if problem or not backends:
        yield {"status": "failed" if problem else "absent", "problem": problem}
        return
    master = qem_dask.simulate(folder, preset="bright", scan_shape=(8, 8))
    reports = []
    for codec in ("standard", "compact"):
        report = qem_dask.convert(
            master, folder / f"{codec}.qem", codec=codec, verify=True, backend=name, progress=False
        )
        assert isinstance(report, qem_dask.ConversionReport)
        reports.append(report)
    yield {
        "status": "works",
        "problem": None,
        "digests": [digest for report in reports for digest in report.body_sha256],
        "counts_compared": sum(report.counts_compared for report in reports),
        "suits_auto": bool(kind.find("auto")),
    }

"""doctor. Each backend is tried in a process of its own, since a bad driver may crash or hang."""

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
from qem_dask.reports import BackendCheck, DoctorReport, ExtraCheck
from qem_dask.util.extras import EXTRAS, extra_line, has_modules, is_installed
from qem_dask.util.fields import Json
from qem_dask.util.text import reason

_LIBRARIES = ("numpy", "dask", "distributed", "h5py", "hdf5plugin")
_EXTRAS_OF_NO_BACKEND = ("formats", "viewer", "s3")
_PATIENCE_SECONDS = 180  # a GPU's first run compiles its kernels
_START = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*sys.argv[1:3])"
_FINDINGS = "findings.json"


def doctor() -> DoctorReport:
    """Say what is installed and how to get the rest, and convert and verify a tiny scan on each backend.

    A backend that fails raises nothing. The report's `ok` says whether all that is present works.
    """
    started, names = time.perf_counter(), [kind.names[0] for kind in kinds()]
    try:
        with tempfile.TemporaryDirectory(prefix="qem-dask-") as folder, ThreadPoolExecutor() as pool:
            found = dict(zip(names, pool.map(partial(_findings, Path(folder)), names), strict=True))
    except OSError as error:
        raise OutputError(
            f"Cannot work in the temporary folder: {reason(error)}. Set TMPDIR to another."
        ) from None
    backends = tuple(_judged(name, found[name], found["cpu"]) for name in names)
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


def _findings(root: Path, name: str) -> Json:
    (folder := root / name).mkdir()
    (folder / _FINDINGS).write_text("{}")
    command = [sys.executable, "-c", _START, name, str(folder), *map(str, sys.path)]
    try:
        ended = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_SECONDS
        )
        last_words = ended.stderr.decode(errors="replace").strip().splitlines()[-1:]
        death = ": ".join([f"its process ended with status {ended.returncode}", *last_words])
    except subprocess.TimeoutExpired:
        death = f"it did not finish in {_PATIENCE_SECONDS} s"
    found: Json = json.loads((folder / _FINDINGS).read_text())
    return {"status": "failed", "problem": death} | found


def _judged(name: str, found: Json, cpu: Json) -> BackendCheck:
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


def serve(name: str, folder: str) -> None:
    """What it learns goes to a file at once, which outlasts a crash and which no driver prints into."""
    found: Json = {}

    def record(more: Json) -> None:
        found.update(more)
        Path(folder, _FINDINGS).write_text(json.dumps(found))

    try:
        kind = next((kind for kind in kinds() if name in kind.names), None)
        for more in _examine(kind, Path(folder)) if kind else [{"status": "absent", "problem": None}]:
            record(more)
    except Exception as error:  # drivers and their bindings raise many kinds
        record({"status": "failed", "problem": reason(error).strip()})
    os._exit(0)  # tidying up after Dask and a GPU takes long


def _examine(kind: Kind, folder: Path) -> Iterator[Json]:
    name, extra = kind.names[0], kind.extra()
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

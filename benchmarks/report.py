"""A run's report: as JSON, a table and a plot; archived; and held against a baseline."""

import csv
import hashlib
import json
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
from matplotlib.figure import Figure

from benchmarks.recorder import Row
from qem_dask.backends.choice import get_backend
from qem_dask.errors import UsageError
from qem_dask.util.threads import usable_cores

REPOSITORY = Path(__file__).resolve().parents[1]
_PACKAGES = (
    "qem-dask",
    "dask",
    "distributed",
    "h5py",
    "hdf5plugin",
    "numpy",
    "zarr",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "wgpu",
)
_MOVED = 0.2

Report = dict[str, Any]


def make_report(rows: list[Row]) -> Report:
    installed = {
        package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()
    }
    revision = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=REPOSITORY, capture_output=True, text=True
    )
    facts = Path("/proc/cpuinfo").read_text().splitlines() if psutil.LINUX else []
    models = (line.partition(": ")[2] for line in facts if "model name" in line)
    machine = {
        "processor": next(models, platform.machine()),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": _gpu_name(),
        "system": platform.platform(),
    }
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "revision": revision.stdout.strip() or "unknown",
        "machine": machine,
        "versions": {"python": platform.python_version()}
        | {name: installed[name] for name in _PACKAGES if name in installed},
        "rows": rows,
    }


def table(report: Report) -> str:
    lines = ["| Scan | Measure | State | Median | Range | First | Processor | Against |", "|---" * 8 + "|"]
    for row in report["rows"]:
        spread = (
            f"{min(row['repeats']):.3g}-{max(row['repeats']):.3g}" if len(row.get("repeats", ())) > 1 else ""
        )
        first = f"{row['first']:.3g}" if "first" in row else ""
        against = f"{row['ratio']:.3g} x {row['control']}" if "ratio" in row else ""
        cells = (
            row["scan"],
            row["name"],
            row["state"],
            f"{row['value']:.4g} {row['unit']}",
            spread,
            first,
            f"{row['processor_seconds']:.3g}" if "processor_seconds" in row else "",
            against,
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def plot(report: Report, path: Path) -> None:
    rows = [row for row in report["rows"] if row["unit"] == "s"][::-1]
    figure = Figure(figsize=(10, 1 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["0.6" if row["name"].startswith(("control", "peer")) else "C0" for row in rows]
    bars = axes.barh(range(len(rows)), [row["value"] for row in rows], color=colours, log=bool(rows))
    axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
    axes.set_yticks(
        range(len(rows)), [" | ".join(filter(None, _key(row))) for row in rows], fontsize=8, parse_math=False
    )
    axes.set(xlabel="seconds (median); grey: controls and peers", ylim=(-1, len(rows)))
    figure.savefig(path)


def check_history_folder(folder: Path) -> None:
    if folder.resolve().is_relative_to(REPOSITORY):
        raise UsageError(f"{folder} is inside the repository. Keep the history elsewhere.")


def archive(report: Report, folder: Path) -> Path:
    """Store it under its content's hash, then rebuild the index and the CSV from all that is there."""
    text = json.dumps(report, indent=1, sort_keys=True)
    path = folder / "reports" / f"{hashlib.sha256(text.encode()).hexdigest()}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    reports = sorted(
        ((json.loads(each.read_text()), each.stem) for each in path.parent.glob("*.json")),
        key=lambda pair: pair[0]["time"],
    )
    index = [
        {"sha256": name} | {key: each[key] for key in ("time", "revision", "machine")}
        for each, name in reports
    ]
    (folder / "index.json").write_text(json.dumps(index, indent=1))
    with (folder / "history.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["sha256", "time", "revision", "scan", "measure", "state", "value", "unit"])
        for each, name in reports:
            writer.writerows(
                [name, each["time"], each["revision"], *_key(row), row["value"], row["unit"]]
                for row in each["rows"]
            )
    return path


def moved(report: Report, baseline: Report) -> list[str]:
    before = {_key(row): row["value"] for row in baseline["rows"]}
    return [
        f"{' | '.join(filter(None, _key(row)))}: {before[_key(row)]:.4g} -> {row['value']:.4g} {row['unit']}"
        for row in report["rows"]
        if _key(row) in before and abs(row["value"] - before[_key(row)]) > _MOVED * abs(before[_key(row)])
    ]


def _key(row: Row) -> tuple[str, str, str]:
    return row["scan"], row["name"], row["state"]


def _gpu_name() -> str | None:
    backend = get_backend("auto")
    if backend.name != "cuda":
        return backend.name if backend.is_gpu else None
    import cupy

    return str(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())

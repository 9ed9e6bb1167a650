"""The benchmark command runs, and is honest about what it could not do. No figure is asserted."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from acquisitions import poisson, write_acquisition

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux"),
]


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--repeats", "1", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])


def test_a_folder_with_a_manifest_a_history_and_a_baseline(tmp_path):
    master = write_acquisition(tmp_path / "data", poisson((8, 8, 16, 16)))
    options = [
        "--folder",
        master.parent,
        "--manifest",
        tmp_path / "pins.json",
        "--history-dir",
        tmp_path / "history",
    ]
    first = benchmarks(*options, "--disk", "/dev/shm", "--mirror", tmp_path, "--out", tmp_path / "first")
    assert first.returncode == 0, first.stderr
    baseline = tmp_path / "first/report.json"
    report = json.loads(baseline.read_text())
    states = [row["state"] for row in report["rows"] if row["name"] == "load .qem"]
    assert states[:2] == ["cached", "from disk FAILED: 100% was cached"]  # a tmpfs cannot be evicted
    assert (tmp_path / "first/report.png").read_bytes().startswith(b"\x89PNG")

    next(row for row in report["rows"] if row["name"] == "bytes: streams")["value"] *= 2
    baseline.write_text(json.dumps(report))
    second = benchmarks(
        "conversion", *options, "--disk", tmp_path, "--out", tmp_path / "second", "--baseline", baseline
    )
    assert second.returncode == 1
    assert "bytes: streams: " in second.stdout.partition("Moved by over 20%")[2]
    assert json.loads(baseline.read_text()) == report
    assert len(json.loads((tmp_path / "history/index.json").read_text())) == 2

    master.write_bytes(master.read_bytes() + b"\0")
    assert "not as" in benchmarks(*options, "--out", tmp_path / "third").stderr

"""Looking after an archive: protecting, scrubbing, repairing and listing it, each beside a plain read.

    python -m benchmarks.archive FOLDER [--scans 1000 10000] [--only validate ...]

runs each command over one folder of tiny scans, to show that time and memory grow in proportion.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np

import qem_dask
from benchmarks import controls
from benchmarks.recorder import Recorder, Row, Trial
from benchmarks.scans import Subject
from qem_dask.format.parity import parity_path
from qem_dask.sources.qem import open_header

_MOST_REPEATS = 3  # each is a pass over the disk
_FOLDERS, _FILES_A_FOLDER, _CATALOG_CORES = 100, 100, 2
_COMMANDS = {
    "convert": "convert raw --out archive --codec standard --verify --parity",
    "convert-again": "convert raw --out archive --codec standard --verify --parity",
    "verify": "verify archive raw",
    "validate": "validate archive",
    "protect": "protect archive",
    "repair": "repair archive",
    "amend": "amend archive --voltage-kv 80",
    "export": "export archive arrays --format npy",
    "restore": "restore archive restored",
    "re-encode": "export archive archive --codec compact",
}


def archive(recorder: Recorder, subject: Subject) -> None:
    recorder = replace(recorder, repeats=min(recorder.repeats, _MOST_REPEATS))
    (folder := subject.disk / "archive").mkdir()
    (path := folder / "scan.qem").hardlink_to(subject.qem)
    _converting(recorder, subject)
    _reading(recorder, path)
    recorder.note("parity", 100 * parity_path(path).stat().st_size / path.stat().st_size, "% of the .qem")
    _cataloguing(recorder, path, subject.disk / "catalog")


def _beside(recorder: Recorder, control: Trial, *trials: Trial) -> None:
    recorder.run_in_turn([control, *trials])
    row = recorder.record(control)
    for trial in trials:
        recorder.record(trial, row)


def _converting(recorder: Recorder, subject: Subject) -> None:
    """To memory, where no disk hides what parity costs."""
    path = subject.memory / "scan.qem"

    def discard() -> None:
        controls.discard(path)
        controls.discard(parity_path(path))

    def trial(name: str, *, parity: bool) -> Trial:
        work = partial(qem_dask.convert, subject.master, path, parity=parity)
        return Trial(name, work, prepare=discard, check=subject.is_expected, warm_up=False)

    _beside(recorder, trial("control: convert", parity=False), trial("convert --parity", parity=True))
    discard()


def _reading(recorder: Recorder, path: Path) -> None:
    trial = partial(Trial, files=[path], warm_up=False)
    read = partial(trial, "control: read .qem", partial(controls.read_files, [path]))
    protect = partial(
        trial,
        "protect",
        partial(qem_dask.protect, path),
        prepare=partial(controls.discard, parity_path(path)),
        check=lambda report: report.written,
    )
    scrub = trial(
        "validate a folder",
        partial(qem_dask.validate, path.parent),
        state="from disk",
        check=lambda batch: [report.protected for report in batch.reports] == [True],
    )
    _beside(recorder, read(state="cached"), protect(state="cached"))
    _beside(recorder, read(state="from disk"), protect(state="from disk"), scrub)


def _cataloguing(recorder: Recorder, path: Path, tree: Path) -> None:
    """The files are hard links to one, so no disk has to seek. The command is a process of its own."""
    links = [tree / str(day) / f"{scan}.qem" for day in range(_FOLDERS) for scan in range(_FILES_A_FOLDER)]
    for link in links:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.hardlink_to(path)
    size, cores = open_header(path).body_offset, os.sched_getaffinity(0)

    def read_headers() -> None:
        for link in links:
            with link.open("rb") as file:
                file.read(size)

    recorder.note("header", size / 1000, "kB")
    os.sched_setaffinity(0, sorted(cores)[:_CATALOG_CORES])
    try:
        recorder.time(
            f"catalog of {len(links):,} links on {_CATALOG_CORES} cores",
            partial(subprocess.check_output, [sys.executable, "-m", "qem_dask", "catalog", tree, "--json"]),
            control=recorder.time("control: read their headers", read_headers, repeats=1),
            check=lambda printed: len(json.loads(printed)["files"]) == len(links),
            repeats=1,
            warm_up=False,
        )
    finally:
        os.sched_setaffinity(0, cores)


def many_files(recorder: Recorder, folder: Path, counts: list[int], names: list[str]) -> None:
    """Note each command's processor time and peak memory. Its run on the first count is the control."""
    first: dict[str, Row] = {}
    for count in counts:
        recorder.scan = f"{count:,} tiny scans"
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _tiny_scans(Path(scratch), count, converted="convert" not in names)
            for name in names:
                seconds, peak = _cost(_COMMANDS[name], scratch, count)
                figures = {f"{name}, a file": (1000 * seconds / count, "ms"), f"{name}, peak": (peak, "MB")}
                for label, (value, unit) in figures.items():
                    first.setdefault(label, recorder.note(label, value, unit, first.get(label)))


def _tiny_scans(folder: Path, count: int, *, converted: bool) -> None:
    """Copy one acquisition many times into `raw` and, if asked, its .qem into `archive`."""
    counts, master = (
        np.random.default_rng(0).poisson(3, (4, 4, 8, 8)).astype(np.uint16),
        folder / "a_master.h5",
    )
    qem_dask.convert(counts, folder / "counts.qem", progress=False)
    qem_dask.export(folder / "counts.qem", master, progress=False)
    (shard,) = folder.glob("*_data_*.h5")
    copy = folder / "copy.qem"
    qem_dask.convert(master, copy, codec="standard", verify=True, parity=True, progress=False)
    for name in ("raw", "archive"):
        (folder / name).mkdir()
    for stem in (f"scan{index:05}" for index in range(count)):
        shutil.copy(shard, own := folder / "raw" / f"{stem}_data_000001.h5")
        with h5py.File(shutil.copy(master, folder / "raw" / f"{stem}_master.h5"), "r+") as file:
            del file["entry/data/data_000001"]
            file["entry/data/data_000001"] = h5py.ExternalLink(own.name, "/entry/data/data")
        for ending in (".qem", ".qem.parity") if converted else ():
            shutil.copy(copy.with_suffix(ending), folder / "archive" / f"{stem}{ending}")


def _cost(command: str, folder: str, count: int) -> tuple[float, float]:
    """Run a command in a process of its own. Returns its processor seconds, and its peak memory in MB."""
    words = [sys.executable, "-m", "qem_dask", *command.split(), "--json"]
    with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        printed = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    if len(printed.get("reports", ())) != count:
        raise AssertionError(f"{command} gave a wrong result: {str(printed.get('failures', printed))[:500]}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time each command over a folder of many tiny scans.")
    parser.add_argument("folder", type=Path, help="where to make the files")
    parser.add_argument("--scans", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--only", nargs="+", choices=_COMMANDS, default=list(_COMMANDS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", qem_dask.QemWarning)  # a tiny scan is mostly header
    many_files(Recorder(1), arguments.folder, arguments.scans, arguments.only)

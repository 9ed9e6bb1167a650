"""What is measured: simulated scans, or a user's own acquisitions."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np

import qem_dask
from qem_dask.conversion.folders import list_items
from qem_dask.errors import UsageError
from qem_dask.exports import dectris
from qem_dask.exports.simulation import PRESETS
from qem_dask.metadata.selection import Selection
from qem_dask.sources import open_source
from qem_dask.sources.hdf5.dectris import DATA
from qem_dask.sources.source import Source

_LARGEST_WRITTEN_OUT = 512


@dataclass(frozen=True)
class Subject:
    label: str
    master: Path
    disk: Path  # folders for outputs
    memory: Path
    mirror: Path | None = None

    @cached_property
    def source(self) -> Source:
        return open_source(self.master, Selection())

    @property
    def files(self) -> list[Path]:
        return [file.path for file in self.source.files]

    @cached_property
    def expected(self) -> qem_dask.ConversionReport:
        """A verified conversion, which the timed runs are checked against."""
        return self.convert("expected.qem", "standard")

    def convert(self, name: str, codec: str) -> qem_dask.ConversionReport:
        """To the disk, and verified."""
        report = qem_dask.convert(self.master, self.disk / name, codec=codec, verify=True, overwrite=True)
        assert isinstance(report, qem_dask.ConversionReport)
        return report

    @property
    def qem(self) -> Path:
        assert self.expected.output
        return self.expected.output

    def is_expected(self, report: qem_dask.ConversionReport) -> bool:
        return report.body_sha256 == self.expected.body_sha256


def simulated(folder: Path, preset: str, side: int) -> Path:
    """1,024 distinct frames, repeated. Beyond 512x512, one shard is repeated too, by hard links."""
    if side <= _LARGEST_WRITTEN_OUT:
        return qem_dask.simulate(folder, preset=preset, scan_shape=(side, side), repeat=True)
    whole, rest = divmod(side * side, dectris.SHARD_FRAMES)
    lengths = [dectris.SHARD_FRAMES] * whole + [rest] * bool(rest)
    originals = {length: _unnumbered_shard(folder / str(length), preset, length) for length in set(lengths)}
    names = [dectris.shard_name(preset, index) for index in range(len(lengths))]
    for name, length in zip(names, lengths, strict=True):
        (folder / name).hardlink_to(originals[length])
    master, detector = folder / f"{preset}_master.h5", (PRESETS[preset].pixels,) * 2
    with h5py.File(master, "w") as file:
        dectris.describe_detector(file, (side, side, *detector), np.dtype(np.uint16), np.ones(detector, bool))
        dectris.link_shards(file, names)
        file.attrs["scan_shape"] = (side, side)
    return master


def selected(folder: Path, manifest: Path | None) -> Iterator[Path]:
    """The masters below `folder`. A manifest pins them by SHA-256; if it does not exist, it is written."""
    found = [item.source for item in list_items([folder], None) if not item.problem]
    if not found:
        raise UsageError(f"{folder} holds no acquisition. Pass a folder with *_master.h5 files.")
    digests = {
        master.relative_to(folder).as_posix(): hashlib.sha256(master.read_bytes()).hexdigest()
        for master in found
    }
    if manifest and not manifest.exists():
        manifest.write_text(json.dumps(digests, indent=2) + "\n")
    pinned = json.loads(manifest.read_text()) if manifest else digests
    if changed := [name for name in pinned if digests.get(name) != pinned[name]]:
        raise UsageError(
            f"{', '.join(changed)}: missing from {folder}, or not as {manifest} pins it. "
            "Write a new manifest."
        )
    return (folder / name for name in pinned)


def _unnumbered_shard(folder: Path, preset: str, frames: int) -> Path:
    rows = max(rows for rows in range(1, int(frames**0.5) + 1) if frames % rows == 0)
    qem_dask.simulate(folder, preset=preset, scan_shape=(rows, frames // rows), repeat=True)
    shard = folder / dectris.shard_name(preset, 0)
    with h5py.File(shard, "r+") as file:
        file[DATA].attrs.clear()
    return shard

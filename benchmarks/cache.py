"""Putting files in a known state in the page cache, and proving that they are."""

import os
from collections.abc import Sequence
from pathlib import Path

import psutil

from qem_dask.storage import system

_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")


def file_system(path: Path) -> str:
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)
    ]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype


def is_in_memory(path: Path) -> bool:
    return file_system(path) in _MEMORY_FILE_SYSTEMS


def warm(paths: Sequence[Path]) -> None:
    buffer = bytearray(2**23)
    for path in _distinct(paths):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(paths: Sequence[Path], keep: float = 0) -> None:
    """Drop these files' own pages, all but the first `keep` of each. Nothing else is touched."""
    for path in _distinct(paths):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            system.drop_cached(file.fileno(), int(path.stat().st_size * keep))


def residency(paths: Sequence[Path]) -> float:
    """The share of the files' pages that mincore finds cached."""
    cached = total = 0
    for path in _distinct(paths):
        with path.open("rb") as file:
            pages = system.cached_pages(file.fileno(), 0, path.stat().st_size)
        if pages is None:
            return float("nan")
        cached, total = cached + int(pages.sum()), total + pages.size
    return cached / total


def physical_reads() -> int:
    """Bytes that this process has had fetched from storage. macOS does not count them."""
    return 0 if psutil.MACOS else int(psutil.Process().io_counters().read_bytes)


def dirty_bytes() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * sum(int(fields[name].split()[0]) for name in ("Dirty", "Writeback"))


def _distinct(paths: Sequence[Path]) -> list[Path]:
    return list({path.stat().st_ino: path for path in paths}.values())

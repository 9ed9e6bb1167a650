"""What the hardware does with no conversion in the way."""

import hashlib
import mmap
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import cache
from benchmarks.recorder import Recorder, Row, Trial
from qem_dask.backends.choice import get_backend
from qem_dask.codecs.kernels import Device
from qem_dask.storage import system
from qem_dask.util.memory import GIB, MIB
from qem_dask.util.threads import usable_cores

_SEGMENT, _PIECE = 64 * MIB, 16 * MIB


def read_files(paths: Sequence[Path]) -> None:
    """In segments of 64 MiB, on every core."""

    def read(place: tuple[Path, int]) -> None:
        buffer = bytearray(MIB)
        with place[0].open("rb", buffering=0) as file:
            file.seek(place[1])
            for _ in range(_SEGMENT // MIB):
                file.readinto(buffer)

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(read, [(path, at) for path in paths for at in range(0, path.stat().st_size, _SEGMENT)]))


def hash_bytes(size: int) -> None:
    piece = memoryview(bytes(range(256)) * (_PIECE // 256))

    def hash_segment(start: int) -> None:
        hasher = hashlib.sha256()
        for at in range(start, min(start + _SEGMENT, size), _PIECE):
            hasher.update(piece[: size - at])

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(hash_segment, range(0, size, _SEGMENT)))


def plain_writes(path: Path, size: int) -> list[Trial]:
    """Each plain way to write and fsync as many bytes there."""
    piece = mmap.mmap(-1, _PIECE)
    piece.write(os.urandom(_PIECE))

    def write(way: str) -> None:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_DIRECT if way == "direct" else 0))
        for at in range(0, size, _PIECE):
            os.pwrite(descriptor, memoryview(piece)[: size - at + -size % mmap.PAGESIZE], at)
            if way == "rolling":
                system.write_back(descriptor, at, _PIECE, wait=False)
                if at >= 8 * _PIECE:
                    system.write_back(descriptor, at - 8 * _PIECE, _PIECE, wait=True)
        os.fsync(descriptor)
        os.close(descriptor)

    ways, place = ["buffered"], cache.file_system(path.parent)
    if not cache.is_in_memory(path.parent):
        ways += ["rolling", "direct"] if _writes_directly(path) else ["rolling"]
    return [
        Trial(
            f"control: {way} write+fsync to {place}",
            partial(write, way),
            prepare=partial(discard, path),
            warm_up=False,
        )
        for way in ways
    ]


def write_and_read_behind(path: Path, size: int) -> Trial:
    """Segments are written past the page cache, and each is read back while later ones are written."""
    written, read = mmap.mmap(-1, _SEGMENT), mmap.mmap(-1, _SEGMENT)
    written.write(os.urandom(MIB) * (_SEGMENT // MIB))
    flags = os.O_RDWR | os.O_CREAT | (os.O_DIRECT if _writes_directly(path) else 0)

    def work() -> None:
        descriptor = os.open(path, flags)
        with ThreadPoolExecutor(1) as reader:
            reads = []
            for at in range(0, size, _SEGMENT):
                os.pwrite(descriptor, memoryview(written)[: size - at + -size % mmap.PAGESIZE], at)
                reads.append(reader.submit(os.preadv, descriptor, [read], at))
            os.fsync(descriptor)
        os.close(descriptor)
        assert sum(each.result() for each in reads) >= size

    name = f"control: write to {cache.file_system(path.parent)}, reading behind"
    return Trial(name, work, prepare=partial(discard, path), warm_up=False)


def fastest(recorder: Recorder, trials: Sequence[Trial]) -> Row:
    return min(map(recorder.record, trials), key=lambda row: row["value"])


def _writes_directly(path: Path) -> bool:
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT))
    except OSError:
        return False
    finally:
        discard(path)
    return True


def discard(path: Path) -> None:
    """Freeing a large file takes time, which must not fall into the next run."""
    if path.exists():
        path.unlink()
        system.sync_path(path.parent)


def gpu_device() -> Device:
    """The very one that conversions use, without the backend's batches in the way."""
    return get_backend("auto")._kernels


def gpu_copies(recorder: Recorder) -> None:
    gpu = gpu_device()
    host, device = gpu.host_buffer(GIB // 4), gpu.persistent_buffer(GIB // 4)
    for name, pair in (("to", (device, host)), ("from", (host, device))):

        def copy(pairs: Sequence[tuple[object, object]] = (pair,) * 4) -> None:
            with gpu.working():
                gpu.copy(pairs)

        recorder.time(f"control: copy 1 GiB {name} the GPU", copy)

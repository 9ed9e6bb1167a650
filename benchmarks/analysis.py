"""The products of a loaded scan: on the GPU beside a dense copy in PyTorch, and without a GPU.

Some rows use scans of other types and sizes, with a quarter as many counts. Those repeat the subject's first
frames, so NumPy can check them from a small pool.
"""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, cycle, islice
from typing import Any

import numpy as np

import qem_dask
from benchmarks.loading import bright_disk
from benchmarks.recorder import Recorder, Row
from benchmarks.scans import Subject
from qem_dask.util.memory import HostArray

_CHECKED = np.s_[::101, ::7]
_GPU_REPEATS, _SERIES_LENGTH, _DRAG_STEPS, _BATCH = 15, 16, 10, 1024
_POOL_STEP = 3  # position (i, j) of a pooled scan has frame 3 i + j of the pool
_TYPES: dict[str, Callable[[HostArray], HostArray]] = {
    "uint16": lambda pool: pool,
    "float32, whole": lambda pool: pool.astype(np.float32),
    "float32, noisy": lambda pool: pool + np.random.default_rng(0).standard_normal(pool.shape, np.float32),
    "uint32 above 65,535": lambda pool: pool * np.uint32(10_000),
    "int16": lambda pool: pool.astype(np.int16) - 1,
    "int32": lambda pool: pool.astype(np.int32) - 1,
}
_GPU_TYPES = _TYPES | {"float32, noisy, compact": _TYPES["float32, noisy"]}
_CPU_TYPES = _TYPES | {"uint8": lambda pool: pool.astype(np.uint8), "float64": lambda pool: pool / 7}


def analysis(recorder: Recorder, subject: Subject) -> None:
    """Every row of a scan on the best backend."""
    recorder = Recorder(recorder.repeats * _GPU_REPEATS // 5, recorder.rows, recorder.scan)
    with qem_dask.load(subject.qem) as scan:
        controls = _dense_controls(recorder, scan)
        _whole_scan(recorder, subject, scan, "", controls)
        _passes(recorder, scan)
    _series(recorder, subject)
    centres = _types(recorder, subject, "auto", "", _GPU_TYPES)
    _large_detector(recorder, subject, centres["uint16"])
    _derived(recorder, subject)


def without_gpu(recorder: Recorder, subject: Subject) -> None:
    with qem_dask.load(subject.qem, backend="cpu") as scan:
        _whole_scan(recorder, subject, scan, "cpu: ", {})
    _types(recorder, subject, "cpu", "cpu: ", _CPU_TYPES)


def _whole_scan(
    recorder: Recorder, subject: Subject, scan: qem_dask.Scan, label: str, controls: dict[str, Row]
) -> None:
    source = qem_dask.open(subject.master, backend="cpu")
    frames, (center, radius) = _good(scan, source[_CHECKED]), bright_disk(scan)
    rings = np.hypot(*np.indices(scan.shape[2:]) - np.reshape(center, (2, 1, 1))).astype(int)
    masks = np.random.default_rng(0).random((64, *scan.shape[2:])) < 0.5

    def timed(
        name: str, work: Callable[[], Any], part: Any, expected: Any, control: Row | None = None
    ) -> Row:
        check = partial(_agrees, part, expected)
        return recorder.time(label + name, work, check=check, control=control or controls.get(name))

    for name in ("mean", "max", "variance"):
        method = f"{name}_pattern"
        timed(f"{name} pattern", getattr(scan, method), ..., getattr(source, method)())
    timed("centre of mass", scan.center_of_mass, (0, *_CHECKED), _row_centres(frames))
    profile = frames[..., rings == int(radius)].sum(axis=-1) / _good(scan, rings == int(radius)).sum()
    timed("radial profile", partial(scan.radial_profile, center), (*_CHECKED, int(radius)), profile)
    one = _images(recorder, f"{label}one random mask", scan, frames, list(masks[:2]))
    for length in (48, 64):
        expected = frames[..., masks[length - 1]].sum(axis=-1)
        work = partial(scan.virtual_image, masks[:length])
        timed(f"{length} masks", work, (-1, *_CHECKED), expected, controls.get(f"{length} masks", one))
    # Each mask is far from the one before, so that no image is made from the last.
    _images(recorder, f"{label}ring image", scan, frames, _unlike_rings(scan))
    _images(recorder, f"{label}disk image", scan, frames, [scan.disk(center, radius), scan.disk(center, 1)])


def _unlike_rings(scan: qem_dask.Scan) -> list[HostArray]:
    center, radius = bright_disk(scan)
    return [scan.ring(center, (1.2 + step) * radius, (2.2 - step) * radius) for step in (0, 0.15)]


def _images(
    recorder: Recorder, name: str, scan: qem_dask.Scan, frames: HostArray, masks: list[HostArray]
) -> Row:
    """Time the image of one mask, each time after an untimed image of the other."""
    mask, other = masks
    check = partial(_agrees, _CHECKED, frames[..., mask].sum(axis=-1, dtype=np.float64))
    return recorder.time(
        name, partial(scan.virtual_image, mask), prepare=partial(scan.virtual_image, other), check=check
    )


def _passes(recorder: Recorder, scan: qem_dask.Scan) -> None:
    device = scan.location == "gpu" and bool(importlib.util.find_spec("cupy"))
    middle = (scan.shape[2] // 2, scan.shape[3] // 2)
    expected = scan[:, :, *middle]

    def batches() -> Any:
        for _, frames in scan.batches(_BATCH, device=device):
            last = frames
        return last[-1, *middle].item()

    recorder.time("a pass of batches", batches, check=lambda count: count == expected[-1, -1])
    one_pixel = partial(scan.map, lambda frames: frames[:, *middle], device=device)
    recorder.time("a pass of an empty map", one_pixel, check=partial(np.array_equal, expected))


def _series(recorder: Recorder, subject: Subject) -> None:
    with qem_dask.load([subject.qem] * _SERIES_LENGTH) as series:
        (row, column), radius = bright_disk(series[0])
        frames = _good(series[0], series[0][_CHECKED])
        disks = cycle([series[0].disk((row, column + step), radius) for step in (0, 1, 2, 3, 2, 1)])

        def moved(steps: int) -> tuple[HostArray, HostArray]:
            for disk in islice(disks, steps):
                images = series.virtual_image(disk)
            return disk, images

        def check(result: tuple[HostArray, HostArray]) -> bool:
            return _agrees((slice(None), *_CHECKED), frames[..., result[0]].sum(axis=-1), result[1])

        # Checking leaves the caches cold, so a single step is that of a user who has paused.
        for name, steps in (("dragged", _DRAG_STEPS), ("moved once", 1)):
            label = f"a disk {name}, by a pixel, over {len(series)} scans"
            whole = recorder.time(label, partial(moved, steps), check=check)
            recorder.note(f"{label}: a step of one scan", 1e3 * whole["value"] / len(series) / steps, "ms")


def _types(
    recorder: Recorder,
    subject: Subject,
    backend: str,
    label: str,
    types: dict[str, Callable[[HostArray], HostArray]],
) -> dict[str, Row]:
    """Time three products for each type. Return the rows of the centres of mass."""
    side, centres = subject.source.shape[0] // 2, dict[str, Row]()
    counts, rings = _pool(subject, side), _unlike_rings(qem_dask.open(subject.qem))
    for name, convert in types.items():
        pool = convert(counts)
        with _pooled(subject, pool, side, backend, is_compact="compact" in name) as scan:
            frames, prefix = _good(scan, _tiled(pool, side)[_CHECKED]), f"{label}{name}, {side}x{side}"
            if backend != "cpu":
                _images(recorder, f"{prefix}: ring", scan, frames, rings)
                check = partial(_agrees, ..., _good(scan, _mean_of(pool, side)))
                recorder.time(f"{prefix}: mean pattern", scan.mean_pattern, check=check)
            centres[name] = _centres(recorder, prefix, scan, frames, centres.get("uint16"))
    return centres


def _centres(
    recorder: Recorder, prefix: str, scan: qem_dask.Scan, frames: HostArray, control: Row | None
) -> Row:
    check = partial(_agrees, (0, *_CHECKED), _row_centres(frames))
    return recorder.time(f"{prefix}: centre of mass", scan.center_of_mass, check=check, control=control)


def _large_detector(recorder: Recorder, subject: Subject, control: Row) -> None:
    side = subject.source.shape[0] // 8
    pool = _pool(subject, side).repeat(4, axis=1).repeat(4, axis=2)
    with _pooled(subject, pool, side, "auto") as scan:
        frames = _good(scan, _tiled(pool, side)[_CHECKED])
        _centres(recorder, f"{pool.shape[1]}x{pool.shape[2]} detector, {side}x{side}", scan, frames, control)


def _derived(recorder: Recorder, subject: Subject) -> None:
    side = subject.source.shape[0] // 2
    pool = _pool(subject, side)
    height, width = (length // 2 * 2 for length in pool.shape[1:])
    flagged = np.zeros(pool.shape[1:], bool)
    flagged[5::37, 7::41] = True
    inner = np.s_[height // 6 : -height // 6, width // 6 : -width // 6]
    mean = _mean_of(pool, side)
    with _pooled(subject, pool, side, "auto") as scan, _pooled(subject, pool, side, "auto", flagged) as bad:
        binned = scan.derive(crop=np.s_[:, :, :height, :width], bin=2)
        binned_mean = mean[:height, :width].reshape(height // 2, 2, -1, 2).sum(axis=(1, 3))
        for name, derived, part, expected in [
            ("binned", binned, ..., binned_mean),
            ("filled", bad.derive(fill="median"), ~flagged, mean[~flagged]),
            ("cropped", scan.derive(crop=(..., *inner)), ..., mean[inner]),
        ]:
            recorder.time(
                f"{name}: mean pattern", derived.mean_pattern, check=partial(_agrees, part, expected)
            )
        names = (subject.memory / f"binned_{number}.qem" for number in count())

        def is_saved(path: Any) -> bool:
            is_right = _agrees(..., binned_mean, qem_dask.open(path, keep_hot_pixels=True).mean_pattern())
            path.unlink()
            return is_right

        recorder.time("binned: save, to tmpfs", lambda: binned.save(next(names)), check=is_saved, repeats=3)


def _dense_controls(recorder: Recorder, scan: qem_dask.Scan) -> dict[str, Row]:
    """Time PyTorch on the whole scan as half floats, if both are on a GPU. Its sums are not exact."""
    if scan.location != "gpu" or not all(map(importlib.util.find_spec, ("torch", "cupy"))):
        return {}
    import torch

    pixels = scan.valid.size
    dense = torch.empty((scan.shape[0] * scan.shape[1], pixels), dtype=torch.half, device="cuda")
    for rows, (_, frames) in zip(dense.split(_BATCH), scan.batches(_BATCH, device=True), strict=True):
        rows.copy_(torch.from_dlpack(frames).reshape(-1, pixels))
        torch.cuda.synchronize()
    masks = (torch.rand((64, pixels), device="cuda") < 0.5).half()
    work = {
        "mean pattern": partial(dense.sum, 0, dtype=torch.float),
        "max pattern": partial(dense.amax, 0),
        "variance pattern": partial(dense.var, 0),
        "centre of mass": partial(torch.matmul, masks[:3], dense.T),
        "64 masks": partial(torch.matmul, masks, dense.T),
    }
    rows = {
        name: recorder.time(f"control: dense PyTorch, {name}", partial(_on_host, each))
        for name, each in work.items()
    }
    del dense, work
    torch.cuda.empty_cache()
    return rows


def _on_host(compute: Callable[[], Any]) -> Any:
    return compute().cpu()


def _pool(subject: Subject, side: int) -> HostArray:
    """Read as many frames as a pooled scan of this side needs."""
    source = qem_dask.open(subject.master)
    numbers = np.arange((_POOL_STEP + 1) * side) % (source.shape[0] * source.shape[1])
    return _good(source, source.frames(np.stack(np.divmod(numbers, source.shape[1]), axis=1)))


def _tiled(pool: HostArray, side: int) -> HostArray:
    return np.lib.stride_tricks.as_strided(
        pool, (side, side, *pool.shape[1:]), (_POOL_STEP * pool.strides[0], *pool.strides), writeable=False
    )


def _mean_of(pool: HostArray, side: int) -> HostArray:
    uses = np.bincount(
        np.add.outer(_POOL_STEP * np.arange(side), np.arange(side)).ravel(), minlength=len(pool)
    )
    return np.asarray(np.einsum("f,fyx->yx", uses / side**2, pool))


@contextmanager
def _pooled(
    subject: Subject,
    pool: HostArray,
    side: int,
    backend: str,
    flagged: HostArray | None = None,
    is_compact: bool = False,
) -> Iterator[qem_dask.Scan]:
    path = subject.memory / "pooled.qem"
    qem_dask.convert(_tiled(pool, side), path, codec="compact" if is_compact else "standard", progress=False)
    with qem_dask.load(path, backend=backend, mask=flagged, keep_hot_pixels=True) as scan:
        path.unlink()
        yield scan


def _good(scan: qem_dask.Scan, frames: HostArray) -> HostArray:
    """Set the bad pixels to 0."""
    return np.where(scan._usable, frames, np.zeros((), frames.dtype))


def _row_centres(frames: HostArray) -> HostArray:
    rows = frames.sum(axis=-1, dtype=np.float64)
    return np.asarray(rows @ np.arange(rows.shape[-1]) / rows.sum(axis=-1))


def _agrees(part: Any, expected: Any, found: Any) -> bool:
    return np.allclose(found[part], expected, rtol=1e-9, atol=1e-9, equal_nan=True)

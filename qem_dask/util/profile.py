"""Summing up a timeline for --profile: when each stage was busy, and which one set the pace."""

from collections.abc import Sequence
from typing import Any

from qem_dask.util.progress import Interval

_GPU_STREAMS = 4
_ON_GPU = ("decode", "encode", "check")
_SERIAL = ("plan", "write", "sync", "h5py")
_ADVICE = {
    "write": "A faster disk for the output would help.",
    "sync": "A faster disk for the output would help.",
    "read back": "A faster disk for the output would help.",
    "read": "A faster disk for the source would help, or more cores if h5py decodes it.",
    "hash": "More cores would help.",
    "hash source": "More cores would help.",
    "h5py": "h5py decodes on one core at a time; more worker processes would help.",
    "plan": "The scan is too small for hardware to matter.",
}
_BAR = 40


def summarise(timeline: Sequence[Interval], threads: int, *, on_gpu: bool) -> dict[str, Any]:
    """Sum up a timeline for --profile.

    A stage's `load` is the share of the run that its work would fill on all the threads that it can use.
    """
    origin = min(interval.start for interval in timeline)
    seconds = max(max(interval.stop for interval in timeline) - origin, 1e-9)
    stages = {}
    for step in dict.fromkeys(interval.stage for interval in sorted(timeline, key=lambda each: each.start)):
        spans = sorted((start - origin, stop - origin) for name, start, stop in timeline if name == step)
        merged, work = _merged(spans), sum(stop - start for start, stop in spans)
        width = 1 if step in _SERIAL else threads
        width = min(width, _GPU_STREAMS) if on_gpu and step in _ON_GPU else width
        busy = sum(stop - start for start, stop in merged)
        stages[step] = {
            "busy_seconds": busy,
            "work_seconds": work,
            "load": min(work / width, busy) / seconds,
            "intervals": merged,
        }
    limit = max(stages, key=lambda step: stages[step]["load"])
    advice = _ADVICE.get(limit, "Another GPU would help." if on_gpu else "A GPU, or more cores, would help.")
    return {"seconds": seconds, "stages": stages, "limit": limit, "advice": advice}


def profile_lines(profile: dict[str, Any]) -> list[str]:
    lines = [f"{'stage':<12}{'busy':>8}{'work':>9}{'load':>6}  0 to {profile['seconds']:.2f} s"]
    step = profile["seconds"] / _BAR
    for name, figures in profile["stages"].items():
        cells = (
            any(start < (cell + 1) * step and stop > cell * step for start, stop in figures["intervals"])
            for cell in range(_BAR)
        )
        bar = "".join("#" if busy else "." for busy in cells)
        times = f"{figures['busy_seconds']:>7.2f}s{figures['work_seconds']:>8.2f}s"
        lines.append(f"{name:<12}{times}{figures['load']:>6.0%}  {bar}")
    return [*lines, f"Limited by: {profile['limit']}. {profile['advice']}"]


def _merged(spans: list[tuple[float, float]]) -> list[list[float]]:
    merged: list[list[float]] = []
    for start, stop in spans:
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged

"""Timing things, and keeping the results as rows."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import cache

Row = dict[str, Any]
# The share of a run's files that is cached as it starts.
_RESIDENCY = {"cached": 1.0, "half-cached": 0.5, "from disk": 0.0, "mirrored": 0.0}
_RESIDENCY_TOLERANCE = 0.03


@dataclass
class Recorder:
    repeats: int
    rows: list[Row] = field(default_factory=list)
    scan: str = ""

    def note(self, name: str, value: float, unit: str, control: Row | None = None, **facts: object) -> Row:
        row: Row = {"scan": self.scan, "name": name, "state": "", "value": value, "unit": unit, **facts}
        if control:
            row |= {"control": control["name"], "ratio": value / control["value"]}
        self.rows.append(row)
        ratio = f" ({row['ratio']:.2f} x {row['control']})" if control else ""
        print(f"{self.scan} | {name} | {row['state']} | {value:.4g} {unit}{ratio}", file=sys.stderr)
        return row

    def time(
        self,
        name: str,
        work: Callable[[], Any],
        *,
        files: Sequence[Path] = (),
        state: str = "cached",
        prepare: Callable[[], object] = lambda: None,
        check: Callable[[Any], object] = lambda result: True,
        control: Row | None = None,
        repeats: int | None = None,
        warm_up: bool = True,
    ) -> Row:
        """The median of the repeats. A warm-up run is kept apart, as `first`. Only `work` is timed."""
        seconds, residencies, reads = [], [], []
        for _ in range((repeats or self.repeats) + warm_up):
            prepare()
            residencies.append(_bring_to(state, files))
            before, started = cache.physical_reads(), time.perf_counter()
            result = work()
            seconds.append(time.perf_counter() - started)
            reads.append(cache.physical_reads() - before)
            if not check(result):
                raise AssertionError(f"{name} gave a wrong result")
            del result
        facts: Row = {"first": seconds.pop(0)} if warm_up else {}
        if files:
            facts |= {"residency": statistics.median(residencies), "physical_reads": statistics.median(reads)}
            if not all(abs(found - _RESIDENCY[state]) < _RESIDENCY_TOLERANCE for found in residencies):
                state = f"{state} FAILED: {facts['residency']:.0%} was cached"
        return self.note(
            name,
            statistics.median(seconds),
            "s",
            control,
            state=state if files else "",
            repeats=seconds,
            **facts,
        )


def _bring_to(state: str, files: Sequence[Path]) -> float:
    if not files:
        return 1.0
    share = _RESIDENCY[state]
    if share and cache.residency(files) < 1:
        cache.warm(files)
    if share < 1:
        cache.evict(files, share)
    return cache.residency(files)

"""Timing things, and keeping the results as rows."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import cache

Row = dict[str, Any]
# The share of a run's files that is cached as it starts.
_RESIDENCY = {"cached": 1.0, "half-cached": 0.5, "from disk": 0.0, "mirrored": 0.0}
_RESIDENCY_TOLERANCE = 0.03


class Run(NamedTuple):
    seconds: float
    processor_seconds: float  # of this process, on all cores together
    residency: float
    physical_reads: float


@dataclass
class Trial:
    """Only `work` is timed. Before it, `files` are brought to `state`."""

    name: str
    work: Callable[[], Any]
    files: Sequence[Path] = ()
    state: str = "cached"
    prepare: Callable[[], object] = lambda: None
    check: Callable[[Any], object] = lambda result: True
    warm_up: bool = True
    runs: list[Run] = field(default_factory=list)

    def run(self) -> None:
        self.prepare()
        residency = _bring_to(self.state, self.files)
        read, used, started = cache.physical_reads(), time.process_time(), time.perf_counter()
        result = self.work()
        seconds = time.perf_counter() - started
        self.runs.append(Run(seconds, time.process_time() - used, residency, cache.physical_reads() - read))
        if not self.check(result):
            raise AssertionError(f"{self.name} gave a wrong result")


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
        control: Row | None = None,
        repeats: int | None = None,
        **options: Any,
    ) -> Row:
        """`options` are those of a `Trial`."""
        trial = Trial(name, work, **options)
        self.run_in_turn([trial], repeats)
        return self.record(trial, control)

    def run_in_turn(self, trials: Sequence[Trial], repeats: int | None = None) -> None:
        """Round by round, so that a disk or a host whose speed drifts treats them all alike."""
        for trial in trials:
            if trial.warm_up:
                trial.run()
        for _ in range(repeats or self.repeats):
            for trial in trials:
                trial.run()

    def record(self, trial: Trial, control: Row | None = None) -> Row:
        """The median of the repeats. A warm-up run is kept apart, as `first`."""
        seconds, used, residencies, reads = map(list, zip(*trial.runs, strict=True))
        facts: Row = {"first": seconds.pop(0)} if trial.warm_up else {}
        facts["processor_seconds"] = statistics.median(used[trial.warm_up :])
        state = trial.state if trial.files else ""
        if trial.files:
            facts |= {"residency": statistics.median(residencies), "physical_reads": statistics.median(reads)}
            if math.isnan(facts["residency"]):  # only Linux tells
                state = f"{state}, unchecked"
            elif not all(abs(found - _RESIDENCY[state]) < _RESIDENCY_TOLERANCE for found in residencies):
                state = f"{state} FAILED: {facts['residency']:.0%} was cached"
        median = statistics.median(seconds)
        return self.note(trial.name, median, "s", control, state=state, repeats=seconds, **facts)


def _bring_to(state: str, files: Sequence[Path]) -> float:
    if not files:
        return 1.0
    share = _RESIDENCY[state]
    if share and cache.residency(files) < 1:
        cache.warm(files)
    if share < 1:
        cache.evict(files, share)
    return cache.residency(files)

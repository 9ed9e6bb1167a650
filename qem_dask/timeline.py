"""When each stage of a run was busy."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Interval(NamedTuple):
    stage: str
    start: float  # seconds since the epoch, so that workers' intervals line up
    stop: float


class Timeline(list[Interval]):
    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.time()
        try:
            yield
        finally:
            self.append(Interval(name, start, time.time()))

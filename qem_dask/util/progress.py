"""Following a run: progress bars while it goes on, and a timeline of its stages for --profile."""

import contextvars
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from qem_dask.util.text import escaped

_NOTEBOOK_REFRESH_SECONDS = 0.2
_LONGEST_NAME = 32  # leaves room for the rate and the time left in 80 columns


class _Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, int, int, int]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def _shortened(name: str) -> str:
    """Shorten a name from the front, since its end is what tells the scans of a series apart."""
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


class Progress:
    """Progress bars on a terminal or in a notebook. They count bytes of dense frames, or items."""

    _on_terminal: ClassVar["Progress | None"] = None  # has room for one set of bars, which others then share

    def __init__(self, shown: bool = True) -> None:
        self._notebook = shown and _in_notebook()
        on_terminal = shown and not self._notebook and sys.stderr is not None and sys.stderr.isatty()
        self._bars: Any = self._make_bars() if self._notebook or on_terminal else None
        self._display: Any = None
        self._drawn_at = 0.0
        self._lock = threading.Lock()

    @property
    def is_shown(self) -> bool:
        return self._bars is not None

    def __enter__(self) -> "Progress":
        if not self._bars or self._notebook:
            return self
        if Progress._on_terminal is None:
            Progress._on_terminal = self
            self._bars.start()
        return Progress._on_terminal

    def __exit__(self, *error: object) -> None:
        if Progress._on_terminal is self:
            Progress._on_terminal = None
            self._bars.stop()

    @contextmanager
    def task(self, verb: str, name: str, scan: _Shaped) -> Iterator[Callable[[int], None]]:
        """Show a bar for one pass over a scan. Yields a function to call with each number of frames done."""
        if self._bars is None:
            yield lambda frames: None
            return
        frame_bytes = scan.shape[2] * scan.shape[3] * scan.dtype.itemsize
        with self.of_bytes(verb, name, scan.shape[0] * scan.shape[1] * frame_bytes) as advance:
            yield lambda frames: advance(frames * frame_bytes)

    def of_bytes(self, verb: str, name: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        """Show a bar for work on a file. Yields a function to call with each number of bytes done."""
        return self.counting(f"{verb} {_shortened(escaped(name))}", total, in_bytes=True)

    @contextmanager
    def counting(self, label: str, total: int, *, in_bytes: bool = False) -> Iterator[Callable[[int], None]]:
        """Show a bar. Yields a function to call with each number of items, or bytes, done."""
        if self._bars is None:
            yield lambda done: None
            return
        task = self._bars.add_task(label, total=total, in_bytes=in_bytes)

        def advance(done: int) -> None:
            self._bars.advance(task, done)
            self._draw(_NOTEBOOK_REFRESH_SECONDS)

        self._bars.advance(task, 0)  # the rate counts from its first sample
        self._draw(0)
        try:
            yield advance
        finally:
            self._draw(0)
            self._bars.remove_task(task)

    def _make_bars(self) -> Any:
        from rich import progress
        from rich.console import Console

        rate, count = progress.TransferSpeedColumn(), progress.MofNCompleteColumn()

        class RateOrCount(progress.ProgressColumn):
            def render(self, task: progress.Task) -> Any:
                return (rate if task.fields["in_bytes"] else count).render(task)

        return progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            RateOrCount(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),  # lines go above the bars
            disable=self._notebook,
        )

    def _draw(self, interval: float) -> None:
        """Draw the bars in a notebook, where rich's own live display would need ipywidgets."""
        with self._lock:
            if not self._notebook or time.monotonic() - self._drawn_at < interval:
                return
            table = self._bars.make_tasks_table(self._bars.tasks)
            if self._display:
                self._display.update(table)
            else:
                self._display = sys.modules["IPython"].display.display(table, display_id=True)
            self._drawn_at = time.monotonic()


class Interval(NamedTuple):
    stage: str
    start: float  # seconds since the epoch, so that workers' intervals line up
    stop: float


_timeline = contextvars.ContextVar[list[Interval] | None]("timeline", default=None)


@contextmanager
def recording(into: list[Interval] | None = None) -> Iterator[list[Interval]]:
    """Collect the stages of this thread, and of the jobs that it hands to others."""
    timeline = [] if into is None else into
    token = _timeline.set(timeline)
    try:
        yield timeline
    finally:
        _timeline.reset(token)


def record(intervals: Iterable[Interval]) -> None:
    if (timeline := _timeline.get()) is not None:
        timeline.extend(intervals)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Record how long a block takes, under the name of a stage."""
    start = time.time()
    try:
        yield
    finally:
        record([Interval(name, start, time.time())])

"""Progress bars: live on a terminal and in Jupyter, silent anywhere else."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Protocol

import numpy as np

from qem_dask.text import harmless

_NOTEBOOK_REFRESH_SECONDS = 0.2


class Frames(Protocol):
    @property
    def shape(self) -> tuple[int, int, int, int]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class Progress:
    """The rate is in bytes of dense frames."""

    def __init__(self, shown: bool = True) -> None:
        self._notebook = shown and _in_notebook()
        on_terminal = shown and not self._notebook and sys.stderr is not None and sys.stderr.isatty()
        self._bars: Any = self._make_bars() if self._notebook or on_terminal else None
        self._display: Any = None
        self._drawn_at = 0.0
        self._lock = threading.Lock()

    def __enter__(self) -> "Progress":
        if self._notebook:
            # rich's own live display would need ipywidgets.
            self._display = sys.modules["IPython"].display.display(self._table(), display_id=True)
        elif self._bars:
            self._bars.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._bars and not self._notebook:
            self._bars.stop()

    @contextmanager
    def task(self, verb: str, name: str, scan: Frames) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with each number of frames done."""
        if self._bars is None:
            yield lambda frames: None
            return
        frame_bytes = scan.shape[2] * scan.shape[3] * scan.dtype.itemsize
        task = self._bars.add_task(
            f"{verb} {harmless(name)}", total=scan.shape[0] * scan.shape[1] * frame_bytes
        )

        def advance(frames: int) -> None:
            self._bars.advance(task, frames * frame_bytes)
            self._draw(_NOTEBOOK_REFRESH_SECONDS)

        try:
            yield advance
        finally:
            self._draw(0)
            self._bars.remove_task(task)

    def _make_bars(self) -> Any:
        from rich import progress
        from rich.console import Console

        return progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            disable=self._notebook,
        )

    def _table(self) -> Any:
        return self._bars.make_tasks_table(self._bars.tasks)

    def _draw(self, interval: float) -> None:
        with self._lock:
            if self._display and time.monotonic() - self._drawn_at >= interval:
                self._display.update(self._table())
                self._drawn_at = time.monotonic()

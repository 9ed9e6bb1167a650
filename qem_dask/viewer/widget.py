"""The viewer in a notebook. The widget talks through the kernel, so no port is needed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import anywidget
from IPython.core.getipython import get_ipython

from qem_dask.util.fields import Json
from qem_dask.viewer.front_end import script, text_of
from qem_dask.viewer.scans import ViewedSeries
from qem_dask.viewer.session import Session


class Viewer(anywidget.AnyWidget):
    """The viewer as a Jupyter widget. Each `view` of it in a notebook gets every message, and has a session.

    Jupyter keeps every widget for ever, so the widget frees its scan when its last view is removed, or its
    cell is run again. Both are needed: a page that is closed or reloaded removes no view.
    """

    _esm = script("widget.js")
    _css = text_of("viewer.css")

    def __init__(self, series: ViewedSeries) -> None:
        self._series = series
        self._sessions: dict[str, Session] = {}  # by view
        super().__init__()
        self.on_msg(self._receive)
        _when_cell_is_rerun(self._release)

    def close(self) -> None:
        self._release()
        super().close()

    def _release(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()
        self._series.release_unshown()

    def _receive(self, widget: object, request: Json, buffers: object) -> None:
        view = request["view"]
        if view not in self._sessions:
            self._sessions[view] = Session(self._series, partial(self._reply, view))
        if request.get("gone"):
            self._sessions.pop(view).close()
            self._series.release_unshown()
        else:
            self._sessions[view].receive(request)

    def _reply(self, view: str, message: Json, data: bytes) -> None:
        self.send(message | {"view": view}, [data] if data else None)


def _when_cell_is_rerun(action: Callable[[], None]) -> None:
    """Call `action` once, before the cell that is now running runs again."""
    if (shell := get_ipython()) is None:
        return

    def cell_of(info: Any) -> object:
        return info.cell_id or info.raw_cell  # not every front end names its cells

    def after_this_run(result: Any) -> None:
        def before_a_run(info: Any) -> None:
            if cell_of(info) == this_cell:
                shell.events.unregister("pre_run_cell", before_a_run)
                action()

        this_cell = cell_of(result.info)
        shell.events.unregister("post_run_cell", after_this_run)
        shell.events.register("pre_run_cell", before_a_run)

    shell.events.register("post_run_cell", after_this_run)

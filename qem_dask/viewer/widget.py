"""The viewer in a notebook. It talks through the kernel, so it needs no port, even on a remote host."""

from functools import partial

import anywidget

from qem_dask.support.fields import Json
from qem_dask.viewer.front_end import script, text_of
from qem_dask.viewer.series import Series
from qem_dask.viewer.session import Session


class Viewer(anywidget.AnyWidget):
    """A notebook can show it several times. Each `view` gets every message, and has a session of its own."""

    _esm = script("widget.js")
    _css = text_of("viewer.css")

    def __init__(self, series: Series) -> None:
        self._series, self._sessions = series, dict[str, Session]()
        super().__init__()
        self.on_msg(self._receive)

    def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()
        super().close()

    def _receive(self, widget: object, request: Json, buffers: object) -> None:
        view = request["view"]
        if view not in self._sessions:
            self._sessions[view] = Session(self._series, partial(self._reply, view))
        if request.get("gone"):
            self._sessions.pop(view).close()
        else:
            self._sessions[view].receive(request)

    def _reply(self, view: str, message: Json, data: bytes) -> None:
        self.send(message | {"view": view}, [data] if data else None)

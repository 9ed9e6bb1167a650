"""Answering one front end, over any transport.

A request is JSON that names its `lane` and has an `id`. The reply repeats both, and may carry bytes. Before
the reply come `progress` messages, the first at once. A lane is one kind of request, with a thread of its
own, so a slow image does not delay the pattern. Only a lane's newest request is answered. One message comes
unasked: `changed` says that the scan's description is out of date, so the front end should ask again.
"""

import threading
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from qem_dask.errors import QemError
from qem_dask.util.callbacks import reporting_to
from qem_dask.util.fields import Json
from qem_dask.util.text import escaped, reason
from qem_dask.util.threads import Background
from qem_dask.viewer.pictures import in_javascript_type, picture, tiff
from qem_dask.viewer.scans import ViewedScan, ViewedSeries
from qem_dask.viewer.snippets import python_for

Send = Callable[[Json, bytes], None]
Reply = tuple[Json, bytes]

_COLOUR_MAPS = ("gray", "inferno", "magma", "viridis", "cividis", "turbo", "RdBu_r")
_SECONDS_BETWEEN_PROGRESS = 0.1
_SECONDS_BETWEEN_POLLS = 1
_SHARE_OF_TIME_FOR_POLLS = 0.02  # a Zarr store may have very many files


class _SupersededError(Exception):
    """Nobody waits for this result any more."""


class Session:
    """The Python side of one browser tab, or of one view in a notebook."""

    def __init__(self, series: ViewedSeries, send: Send) -> None:
        """Start the session's threads. Several of them call `send`."""
        self._series = series
        self._send = send
        self._handlers = {
            "series": self._list,
            "scan": self._describe,
            "pattern": self._draw,
            "image": self._draw,
            "tiff": self._tiff,
            "python": self._python,
        }
        self._threads = {
            lane: Background(f"view-{lane}", overtakes=lane == "pattern") for lane in self._handlers
        }
        self._newest: dict[str, Json] = {}
        self._described: tuple[ViewedScan, object] | None = None  # and its version then
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="qem-view-watch", daemon=True).start()

    def receive(self, request: Json) -> None:
        threads = self._threads[request["lane"]]
        self._reply(request, {"progress": 0})
        if request["lane"] == "scan":  # the last scan's pictures are not wanted any more
            self._described = None
            self._newest.pop("pattern", None)
            self._newest.pop("image", None)
        self._newest[request["lane"]] = request
        threads.start(partial(self._answer, request))

    def close(self) -> None:
        self._closed.set()
        self._series.leave(self)
        self._newest.clear()
        for threads in self._threads.values():
            threads.stop(wait=False)

    def _watch(self) -> None:
        """Poll the shown scan and its files, and send `changed` once its description is out of date."""
        seconds_taken = 0.0
        while not self._closed.wait(max(_SECONDS_BETWEEN_POLLS, seconds_taken / _SHARE_OF_TIME_FOR_POLLS)):
            started = time.monotonic()
            if described := self._described:
                viewed, version = described
                if viewed.version != version or viewed.is_outdated():
                    self._described = None
                    self._send({"changed": True}, b"")
            seconds_taken = time.monotonic() - started

    def _answer(self, request: Json) -> None:
        reported_at = time.monotonic()
        furthest = 0.0

        def on_progress(share: float) -> None:
            nonlocal reported_at, furthest
            if self._newest.get(request["lane"]) is not request:
                raise _SupersededError
            furthest = max(furthest, share)  # the first pass of several is the long one
            if time.monotonic() - reported_at > _SECONDS_BETWEEN_PROGRESS:
                reported_at = time.monotonic()
                self._reply(request, {"progress": furthest})

        try:
            on_progress(0)
            with reporting_to(on_progress):
                self._reply(request, *self._handlers[request["lane"]](request))
        except _SupersededError:
            pass
        except QemError as error:
            self._reply(request, {"error": str(error)})
        except Exception as error:  # the panel would otherwise wait for ever
            cause = escaped(f"{type(error).__name__}: {reason(error)}")
            self._reply(request, {"error": f"This could not be computed ({cause})."})

    def _reply(self, request: Json, message: Json, data: bytes = b"") -> None:
        self._send({"lane": request["lane"], "id": request["id"], **message}, data)

    def _list(self, request: Json) -> Reply:
        from matplotlib import colormaps

        colours = np.stack([colormaps[name](np.arange(256), bytes=True) for name in _COLOUR_MAPS])
        return {"names": self._series.names, "colourMaps": _COLOUR_MAPS}, colours.tobytes()

    def _describe(self, request: Json) -> Reply:
        viewed = self._series.show(self, request["scan"])
        version = viewed.version
        description, marks = viewed.description()
        self._described = viewed, version
        return description, marks.tobytes()

    def _draw(self, request: Json) -> Reply:
        shown = picture(self._series[request["scan"]], request)
        values = in_javascript_type(shown.values)
        facts = {"shape": values.shape, "dtype": values.dtype.name, "unit": shown.unit}
        shifts = b"" if shown.shifts is None else shown.shifts.astype(np.float32).tobytes()
        return facts | {"orientation": shown.orientation}, values.tobytes() + shifts

    def _tiff(self, request: Json) -> Reply:
        viewed = self._series[request["scan"]]
        viewed.refresh()  # a file that outlives the page must not get a calibration that was just amended
        return {}, tiff(viewed, request)

    def _python(self, request: Json) -> Reply:
        return {"code": python_for(self._series[request["scan"]], request)}, b""

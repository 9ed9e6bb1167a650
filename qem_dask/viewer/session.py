"""Answering one front end, over any transport.

A request is JSON that names its `lane` and has an `id`. The reply repeats both, and may carry bytes. Before
it come messages with `progress`, the first of them at once. Each lane has a thread, so a slow image does not
hold up the pattern, and only a lane's newest request is answered. One message comes unasked: `changed` says
that the scan is no longer as it was described, so the front end should ask for it again.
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
from qem_dask.viewer.pictures import narrowed, picture, tiff
from qem_dask.viewer.series import Series
from qem_dask.viewer.snippets import python_for
from qem_dask.viewer.subject import Subject

Send = Callable[[Json, bytes], None]
Reply = tuple[Json, bytes]

_COLOUR_MAPS = ("gray", "inferno", "magma", "viridis", "cividis", "turbo", "RdBu_r")
_SECONDS_BETWEEN_PROGRESS = 0.1
_SECONDS_BETWEEN_LOOKS = 1
_SHARE_OF_TIME_FOR_LOOKS = 0.02  # a Zarr store may have very many files


class _SupersededError(Exception):
    """Nobody waits for this result any more."""


class Session:
    def __init__(self, series: Series, send: Send) -> None:
        """`send` is called from several threads."""
        self._series, self._send = series, send
        self._answers = {
            "series": self._list,
            "scan": self._describe,
            "pattern": self._draw,
            "image": self._draw,
            "tiff": self._export,
            "python": self._explain,
        }
        self._threads = {
            lane: Background(f"view-{lane}", overtakes=lane == "pattern") for lane in self._answers
        }
        self._newest: dict[str, Json] = {}
        self._described: tuple[Subject, object] | None = None  # and its version then
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="qem-view-watch", daemon=True).start()

    def receive(self, request: Json) -> None:
        threads = self._threads[request["lane"]]
        self._tell(request, {"progress": 0})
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
        seconds_taken = 0.0
        while not self._closed.wait(max(_SECONDS_BETWEEN_LOOKS, seconds_taken / _SHARE_OF_TIME_FOR_LOOKS)):
            started, described = time.monotonic(), self._described
            if described and (described[0].version != described[1] or described[0].is_outdated()):
                self._described = None
                self._send({"changed": True}, b"")
            seconds_taken = time.monotonic() - started

    def _answer(self, request: Json) -> None:
        told_at, furthest = time.monotonic(), 0.0

        def follow(share: float) -> None:
            nonlocal told_at, furthest
            if self._newest.get(request["lane"]) is not request:
                raise _SupersededError
            furthest = max(furthest, share)  # the first pass of several is the long one
            if time.monotonic() - told_at > _SECONDS_BETWEEN_PROGRESS:
                told_at = time.monotonic()
                self._tell(request, {"progress": furthest})

        try:
            follow(0)
            with reporting_to(follow):
                self._tell(request, *self._answers[request["lane"]](request))
        except _SupersededError:
            pass
        except QemError as error:
            self._tell(request, {"error": str(error)})
        except Exception as error:  # the panel would otherwise wait for ever
            cause = escaped(f"{type(error).__name__}: {reason(error)}")
            self._tell(request, {"error": f"This could not be computed ({cause})."})

    def _tell(self, request: Json, message: Json, data: bytes = b"") -> None:
        self._send({"lane": request["lane"], "id": request["id"], **message}, data)

    def _list(self, request: Json) -> Reply:
        from matplotlib import colormaps

        colours = np.stack([colormaps[name](np.arange(256), bytes=True) for name in _COLOUR_MAPS])
        return {"names": self._series.names, "colourMaps": _COLOUR_MAPS}, colours.tobytes()

    def _describe(self, request: Json) -> Reply:
        subject = self._series.show(self, request["scan"])
        version = subject.version
        description, marks = subject.description()
        self._described = subject, version
        return description, marks.tobytes()

    def _draw(self, request: Json) -> Reply:
        shown = picture(self._series[request["scan"]], request)
        values = narrowed(shown.values)
        facts = {"shape": values.shape, "dtype": values.dtype.name, "unit": shown.unit}
        shifts = b"" if shown.shifts is None else shown.shifts.astype(np.float32).tobytes()
        return facts | {"orientation": shown.orientation}, values.tobytes() + shifts

    def _export(self, request: Json) -> Reply:
        subject = self._series[request["scan"]]
        subject.refresh()  # a file that outlives the page must not get a calibration that was just amended
        return {}, tiff(subject, request)

    def _explain(self, request: Json) -> Reply:
        return {"code": python_for(self._series[request["scan"]], request)}, b""

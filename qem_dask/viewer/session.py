"""Answering one front end, over any transport.

A request is JSON that names its `lane` and has an `id`. The reply repeats both, and may carry bytes. Before
it come messages with `progress`, the first of them at once. Each lane has a thread, so a slow image does not
hold up the pattern, and only a lane's newest request is answered.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from qem_dask.errors import QemError
from qem_dask.support.fields import Json
from qem_dask.support.following import following
from qem_dask.support.memory import HostArray
from qem_dask.support.text import harmless, reason
from qem_dask.support.threads import Background
from qem_dask.viewer.pictures import narrowed, picture, python_for, tiff
from qem_dask.viewer.series import Series

Send = Callable[[Json, bytes], None]
Reply = tuple[Json, bytes]

_COLOUR_MAPS = ("gray", "inferno", "magma", "viridis", "cividis", "turbo", "RdBu_r")
_SECONDS_BETWEEN_PROGRESS = 0.1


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
        }
        self._threads = {
            lane: Background(f"view-{lane}", overtakes=lane == "pattern") for lane in self._answers
        }
        self._newest: dict[str, Json] = {}

    def receive(self, request: Json) -> None:
        threads = self._threads[request["lane"]]
        self._tell(request, {"progress": 0})
        if request["lane"] == "scan":  # the last scan's pictures are not wanted any more
            self._newest.pop("pattern", None)
            self._newest.pop("image", None)
        self._newest[request["lane"]] = request
        threads.start(partial(self._answer, request))

    def close(self) -> None:
        self._newest.clear()
        for threads in self._threads.values():
            threads.stop(wait=False)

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
            with following(follow):
                self._tell(request, *self._answers[request["lane"]](request))
        except _SupersededError:
            pass
        except QemError as error:
            self._tell(request, {"error": str(error)})
        except Exception as error:  # the panel would otherwise wait for ever
            cause = harmless(f"{type(error).__name__}: {reason(error)}")
            self._tell(request, {"error": f"This could not be computed ({cause})."})

    def _tell(self, request: Json, message: Json, data: bytes = b"") -> None:
        self._send({"lane": request["lane"], "id": request["id"], **message}, data)

    def _list(self, request: Json) -> Reply:
        from matplotlib import colormaps

        colours = np.stack([colormaps[name](np.arange(256), bytes=True) for name in _COLOUR_MAPS])
        return {"names": self._series.names, "colourMaps": _COLOUR_MAPS}, colours.tobytes()

    def _describe(self, request: Json) -> Reply:
        description, marks = self._series.switch_to(request["scan"]).description()
        return description, marks.tobytes()

    def _draw(self, request: Json) -> Reply:
        subject = self._series[request["scan"]]
        shown = picture(subject, request)
        values: HostArray = narrowed(shown.values)
        facts = {"shape": values.shape, "dtype": values.dtype.name, "unit": shown.unit}
        return facts | {"python": python_for(subject, shown)}, values.tobytes()

    def _export(self, request: Json) -> Reply:
        return {}, tiff(self._series[request["scan"]], request)

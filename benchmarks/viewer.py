"""Dragging in the viewer: requests and replies through its server, without the drawing."""

import asyncio
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from tornado.websocket import WebSocketClientConnection, websocket_connect

import qem_dask
from benchmarks.recorder import Recorder, Row, Trial
from benchmarks.scans import Subject
from qem_dask.util.fields import Json
from qem_dask.viewer.scans import ViewedScan, ViewedSeries
from qem_dask.viewer.server import serving

_STEPS = 30
_LARGEST_REPLY = 2**28

Step = tuple[Json, Callable[[], Any]]  # a request, and the bare product that answers it


def viewer(recorder: Recorder, subject: Subject) -> None:
    scan = qem_dask.load(subject.qem)
    with serving(ViewedSeries([ViewedScan(scan)])) as address, asyncio.Runner() as runner:
        socket = runner.run(_connect(address))

        def through_server(steps: Sequence[Step]) -> Any:
            return runner.run(_drag(socket, [request for request, _ in steps]))

        for name, steps in _drags(scan).items():
            is_right = partial(np.array_equal, steps[-1][1]())
            bare = Trial(f"control: {name}, bare", partial(_compute, steps), check=is_right)
            served = Trial(f"viewer: drag {name}", partial(through_server, steps), check=is_right)
            recorder.run_in_turn([bare, served])
            _record_rate(recorder, served, _record_rate(recorder, bare))
        socket.close()


def _record_rate(recorder: Recorder, trial: Trial, control: Row | None = None) -> Row:
    first, *rates = (_STEPS / run.seconds for run in trial.runs)
    return recorder.note(
        trial.name, float(np.median(rates)), "updates/s", control, first=first, repeats=rates
    )


def _drags(scan: qem_dask.Scan) -> dict[str, list[Step]]:
    """Each step has another detector or selection. On the CPU, a small scan's frames stay decoded."""
    (row, column), radius = scan.find_disk()
    rows, columns = scan.shape[:2]
    height, width = max(rows // 16, 1), max(columns // 16, 1)

    def image(shape: str, inner: float, outer: float, shift: float) -> Step:
        detector = {"shape": shape, "row": row, "column": column + shift, "inner": inner, "outer": outer}
        request = {"panel": "image", "product": "custom", "detector": detector}
        return request, lambda: scan.virtual_image(scan.ring((row, column + shift), inner, outer))

    def pattern(shape: str, share: float) -> Step:
        top, left = int(share * (rows - height)), int(share * (columns - width))
        selection = {"shape": shape, "row": top, "column": left, "rows": height, "columns": width}
        region = np.s_[top : top + height, left : left + width]
        bare = partial(scan.read, (top, left)) if shape == "position" else partial(scan.mean_pattern, region)
        return {"panel": "pattern", "selection": selection}, bare

    shares = np.linspace(0, 1, _STEPS).tolist()
    return {
        "a disk": [image("disk", 0, radius, share * radius / 4) for share in shares],
        "a ring": [image("ring", 1.2 * radius, 2.2 * radius, share * radius / 4) for share in shares],
        "a position": [pattern("position", share) for share in shares],
        f"a {height}x{width} region": [pattern("region", share) for share in shares],
    }


def _compute(steps: Sequence[Step]) -> Any:
    for _, product in steps:
        values = product()
    return values


async def _connect(address: str) -> WebSocketClientConnection:
    url = address.replace("http:", "ws:").replace("/?", "/socket?")
    return await websocket_connect(url, max_message_size=_LARGEST_REPLY)


async def _drag(socket: WebSocketClientConnection, requests: Sequence[Json]) -> Any:
    """The last one's values."""
    for number, request in enumerate(requests):
        common = {"lane": request["panel"], "id": number, "scan": 0, "withoutHot": True}
        await socket.write_message(json.dumps(request | common))
        values = await _reply(socket)
    return values


async def _reply(socket: WebSocketClientConnection) -> Any:
    while True:
        packet = await socket.read_message()
        assert isinstance(packet, bytes)
        start = 4 + int.from_bytes(packet[:4], "little")
        reply = json.loads(packet[4:start])
        assert "error" not in reply, reply["error"]
        if "progress" not in reply:
            return np.frombuffer(packet, reply["dtype"], offset=start).reshape(reply["shape"])

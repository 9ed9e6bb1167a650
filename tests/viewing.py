"""What the viewer's tests share: a scan whose every answer NumPy knows, and ways to serve it."""

import asyncio
import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
from tornado.httpclient import HTTPRequest
from tornado.websocket import websocket_connect

import qem_dask

SHAPE, CENTER, RADIUS, HOT_PIXEL = (24, 48, 28, 36), (13, 19), 6, (4, 30)
DEADLINE = 60


def within(center, inner, outer):
    distance = np.hypot(*(np.indices(SHAPE[2:]) - np.reshape(center, (2, 1, 1))))
    return (inner <= distance) & (distance <= outer)


def counts(seed=0):
    """No two axes are equally long and the disk is off centre, so a swap of axes shows."""
    means = np.where(within(CENTER, 0, RADIUS), 40, 1.0)
    data = np.random.default_rng(seed).poisson(means, SHAPE).astype(np.uint16)
    data[(..., *HOT_PIXEL)] = 60_000
    return data


def cool():
    mask = np.ones(SHAPE[2:], bool)
    mask[HOT_PIXEL] = False
    return mask


def total(data, mask):
    return data[..., mask & cool()].sum(axis=-1, dtype=np.int64)


def mean(data):
    return data.mean(axis=(0, 1)) * cool()


def highest(data):
    return data.max(axis=(0, 1)) * cool()


def variance(data):
    return data.var(axis=(0, 1)) * cool()


def centers(data, mask=True):
    kept = data * (mask & cool())
    return np.stack(
        [(kept * axis).sum(axis=(2, 3)) / kept.sum(axis=(2, 3)) for axis in np.indices(SHAPE[2:])]
    )


def write_scan(path, data, **options):
    calibration = {"scan_sampling_a": 0.5, "detector_sampling_mrad": 2, "voltage_kv": 200}
    return qem_dask.convert(data, path, backend="cpu", **calibration | options).output


def run_python(code, **given):
    exec(code, given)
    return given["image" if "image" in given else "pattern"]


def redirect_of(argument):
    """Return the private page that a browser is given, and the address that the page leads to."""
    page = Path(url2pathname(urlsplit(argument).path))
    return page, urlsplit(re.search(r'url=([^"]+)', page.read_text())[1])


@contextmanager
def served(paths, **options):
    """Run `qem_dask.view` in a thread, and yield the argument that it gives to the browser."""
    argument, is_done = Future(), threading.Event()

    def browse(given):
        argument.set_result(given)
        is_done.wait()
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as thread:
        try:
            with patch("webbrowser.open", browse):
                viewer = thread.submit(qem_dask.view, paths, **options)
                wait([argument, viewer], return_when=FIRST_COMPLETED)
            if viewer.done():
                raise viewer.exception()
            yield argument.result()
        finally:
            is_done.set()


class Tab:
    """A browser tab without its page: it talks to the viewer's WebSocket."""

    def __init__(self, address, **headers):
        async def connect():
            url = f"ws://{address.netloc}/socket?{address.query}"
            return await websocket_connect(HTTPRequest(url, headers=headers))

        self.address, self.sent, self._runner = address, 0, asyncio.Runner()
        try:
            self._socket = self._runner.run(connect())
        except BaseException:
            self._runner.close()
            raise

    def close(self):
        """Close the socket, and wait until the server has done so too."""
        if self._socket:
            self._run(self._close)
            self._runner.close()
            self._socket = None

    def write(self, text):
        self._run(lambda: self._socket.write_message(text))

    def read(self):
        """Return the next message with its data, or None if the server has closed the socket."""
        if (packet := self._run(self._socket.read_message)) is None:
            return None
        start = 4 + int.from_bytes(packet[:4], "little")
        return json.loads(packet[4:start]), packet[start:]

    def send(self, lane, **request):
        self.sent += 1
        self.write(json.dumps({"lane": lane, "id": self.sent, "scan": 0, **request}))
        return self.sent

    def reply(self):
        while {"progress", "changed"} & (message := self.read())[0].keys():
            pass
        return message

    def ask(self, lane, **request):
        self.send(lane, **request)
        return self.reply()

    def picture(self, **request):
        reply, data = self.ask(request["panel"], **request)
        assert "error" not in reply, reply["error"]
        return np.frombuffer(data, reply["dtype"], np.prod(reply["shape"])).reshape(reply["shape"])

    def python(self, **request):
        return self.ask("python", **request)[0]["code"]

    def hears_of_a_change(self):
        return self.read()[0] == {"changed": True}

    async def _close(self):
        self._socket.close()
        while self._socket.close_code is None and await self._socket.read_message():
            pass

    def _run(self, start):
        async def in_time():
            return await asyncio.wait_for(start(), DEADLINE)

        return self._runner.run(in_time())


@contextmanager
def command(*arguments):
    """Yields the process of `qem-dask view`, and the address that it printed."""
    line = [sys.executable, "-m", "qem_dask", "view", *map(str, arguments), "--no-browser"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


def interrupt(process):
    process.send_signal(signal.SIGINT)
    return process.wait(DEADLINE)

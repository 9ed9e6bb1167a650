"""The viewer as a page: on loopback, for whoever has the token, and for the given scans alone.

A request never names a file. A message to the page is four bytes with the length of its JSON, the JSON,
and its data.
"""

import asyncio
import json
import secrets
import socket
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tornado import httpserver, netutil, web, websocket

from qem_dask.errors import UsageError
from qem_dask.util.fields import Json
from qem_dask.util.text import reason
from qem_dask.util.threads import Background
from qem_dask.viewer.front_end import script, text_of
from qem_dask.viewer.scans import ViewedSeries
from qem_dask.viewer.session import Session

_LOOPBACK = "127.0.0.1"
_LARGEST_REQUEST = 2**16
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class _TokenHandler(web.RequestHandler):
    """A handler that answers only a request with the server's token."""

    def set_default_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        given = self.request.query_arguments.get("token", [b""])[0]
        if not secrets.compare_digest(given, self.settings["token"].encode()):
            self.set_status(403)
            self.set_header("Content-Type", "text/plain; charset=utf-8")
            self.finish("Open the whole address that qem-dask view printed, with its token.\n")


class _TextHandler(_TokenHandler):
    def initialize(self, kind: str, text: str) -> None:
        self._kind = kind
        self._text = text

    def get(self) -> None:
        self.set_header("Content-Type", f"{self._kind}; charset=utf-8")
        self.write(self._text)


class _SocketHandler(_TokenHandler, websocket.WebSocketHandler):
    def open(self, *args: str, **kwargs: str) -> None:
        self.set_nodelay(True)
        self.settings["sockets"].add(self)
        self._session = Session(self.settings["series"], partial(self._send, asyncio.get_running_loop()))

    def on_message(self, message: str | bytes) -> None:
        try:
            self._session.receive(json.loads(message))
        except (ValueError, KeyError, TypeError):
            self.close(1003, "That is not a request of the viewer's.")

    def on_close(self) -> None:
        if self in self.settings["sockets"]:
            self.settings["sockets"].remove(self)
            self._session.close()

    def _send(self, loop: asyncio.AbstractEventLoop, message: Json, data: bytes) -> None:
        header = json.dumps(message).encode()
        packet = b"".join([len(header).to_bytes(4, "little"), header, data])
        if not loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._write(packet), loop)

    async def _write(self, packet: bytes) -> None:
        with suppress(websocket.WebSocketClosedError):
            await self.write_message(packet, binary=True)


@contextmanager
def serving(series: ViewedSeries, port: int = 0) -> Iterator[str]:
    """Serve the viewer, and yield its address. The server has a thread, since the caller may have a loop."""
    try:
        listeners = netutil.bind_sockets(port, _LOOPBACK)
    except OSError as error:
        raise UsageError(
            f"The viewer cannot listen on port {port}: {reason(error)}. "
            "Give another --port, or none to get a free one."
        ) from None
    token = secrets.token_urlsafe(24)
    loop = asyncio.new_event_loop()
    stop = asyncio.Event()
    application = _application(series, token)

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(_serve(application, listeners, stop))

    thread = Background("view")
    running = thread.start(run)
    try:
        yield f"http://{_LOOPBACK}:{listeners[0].getsockname()[1]}/?token={token}"
    finally:
        loop.call_soon_threadsafe(stop.set)
        running.result()
        thread.stop()


@contextmanager
def opened_in_browser(address: str) -> Iterator[None]:
    """Open `address` through a private page that redirects to it, and remove that page afterwards.

    The address holds the token, and every user of a machine can read a browser's command line.
    """
    # A browser that is a snap, as Ubuntu's are, sees the home folder but has a /tmp of its own.
    parent = Path.home() if (Path.home() / "snap").is_dir() else None
    with TemporaryDirectory(prefix="qem-dask-view-", dir=parent) as folder:
        page = Path(folder, "open.html")
        page.touch(0o600)
        page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={address}">', "utf-8")
        webbrowser.open(page.as_uri())
        yield


def _application(series: ViewedSeries, token: str) -> web.Application:
    routes: list[Any] = [
        ("/", _TextHandler, {"kind": "text/html", "text": text_of("page.html").replace("TOKEN", token)}),
        (r"/viewer\.js", _TextHandler, {"kind": "text/javascript", "text": script("page.js")}),
        (r"/viewer\.css", _TextHandler, {"kind": "text/css", "text": text_of("viewer.css")}),
        ("/socket", _SocketHandler),
    ]
    return web.Application(
        routes,
        series=series,
        token=token,
        sockets=set(),
        websocket_max_message_size=_LARGEST_REQUEST,
        log_function=lambda handler: None,  # its lines would hold the token
    )


async def _serve(application: web.Application, listeners: list[socket.socket], stop: asyncio.Event) -> None:
    server = httpserver.HTTPServer(application, max_body_size=_LARGEST_REQUEST)
    server.add_sockets(listeners)
    await stop.wait()
    server.stop()
    for each in list(application.settings["sockets"]):
        each.close()
        each.on_close()
    await server.close_all_connections()

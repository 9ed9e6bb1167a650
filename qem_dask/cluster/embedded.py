"""The cluster inside this process: one worker, kept for later calls, that keeps out of its host's way.

It has a thread and an event loop of its own, takes none of the user's Dask settings, and logs nothing.
"""

import asyncio
import contextvars
import copy
import logging
import threading
import warnings
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask
from distributed import Client, Scheduler, Worker

from qem_dask.support.threads import Result, per_process, usable_cores

_THREAD = "qem-cluster"
_SETTINGS = {
    # Watching itself would cost an idle notebook 4% of a core.
    "admin.tick.interval": "1s",
    "admin.system-monitor.interval": "1 minute",
    "worker.profile.enabled": False,
    "admin.low-level-log-length": 0,
    "diagnostics.computations.max-history": 0,
    "diagnostics.nvml": False,
    "scheduler.work-stealing": False,
    "scheduler.active-memory-manager.start": False,
    "scheduler.worker-ttl": None,
    "scheduler.http.routes": [],
    "worker.http.routes": [],
}
# Only HTTP has a socket, which Dask opens even with no routes.
_LISTENING: dict[str, Any] = {"protocol": "inproc", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
# Our tasks need no extension, and that for spans would remember every call for good.
_BARE: dict[str, Any] = {**_LISTENING, "extensions": {}}


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self.task_threads = ThreadPoolExecutor(usable_cores(), "qem-task")

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        """Dask also uses a pool that it makes on import, whose thread a forked child does not inherit."""
        return super().run_in_executor(executor if executor is self.task_threads else None, func, *args)


@per_process
def own_loop() -> _Loop:
    """The embedded cluster runs on it, and so do the clients that we make for an address."""
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in ("distributed", "tornado", "asyncio"):
            logging.getLogger(name).addFilter(_is_not_ours)
    loop = _Loop()
    threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return loop


def on_own_loop(coroutine: Coroutine[Any, Any, Result]) -> Result:
    # An empty context, so that nothing of the caller's, such as its annotations, stays with the cluster.
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, coroutine, own_loop()).result()


def embedded_client() -> Client:
    clients, lock = _clients()
    with lock:
        if not clients or clients[-1].status != "running":  # somebody may close every client
            clients.append(on_own_loop(_start()))
        return clients[-1]


@per_process
def _clients() -> tuple[list[Client], threading.Lock]:
    return [], threading.Lock()


def _is_not_ours(record: logging.LogRecord) -> bool:
    return record.threadName != _THREAD


async def _start() -> Client:
    defaults = copy.deepcopy(dask.config.merge(*dask.config.defaults)["distributed"])
    dask.config.set(_SETTINGS, config=defaults)
    with dask.config.set({"distributed": defaults, "temporary-directory": None}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Couldn't detect a suitable IP address")
        scheduler = await Scheduler(**_BARE)
        threads = own_loop().task_threads
        await Worker(scheduler.address, nthreads=usable_cores(), executor=threads, memory_limit=0, **_BARE)
        client: Client = await Client(scheduler.address, asynchronous=True, set_as_default=False)
    return client

"""The Dask cluster that a call runs on: the user's, one at an address, or our embedded one."""

import asyncio
import contextvars
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from distributed import Client, Security, default_client, get_worker
from distributed.comm.addressing import get_address_host_port

from qem_dask.backends.choice import release_backends
from qem_dask.cluster import inherited_clients, worker
from qem_dask.cluster.embedded import embedded_client, on_own_loop
from qem_dask.errors import UsageError, WorkerError
from qem_dask.support.text import reason
from qem_dask.support.threads import Result, per_process

_CONNECT_SECONDS = 5
_PARTING_SECONDS = 0.5  # for each step of leaving a cluster, so that Ctrl-C is prompt
# Pinning memory is slow, so the embedded cluster keeps its buffers for a next call this long.
_KEEP_BUFFERS_SECONDS = 30


@dataclass(eq=False)
class Cluster:
    """A client, and what all the jobs of one call know about its workers."""

    client: Any
    embedded: bool
    stopping: threading.Event = field(default_factory=threading.Event)  # Ctrl-C reaches only the main thread
    used: set[str] = field(default_factory=set)
    doubted: set[str] = field(default_factory=set)  # a job went on without them, so later jobs may too
    reachable: dict[str, bool] = field(default_factory=dict)  # from here, not just from the scheduler

    def check_running(self) -> None:
        if self.stopping.is_set():
            raise KeyboardInterrupt
        if self.client.status != "running":
            raise lost_scheduler("the connection was closed")

    def start(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Run on the client's event loop, so that one slow worker blocks nothing else."""
        context = contextvars.Context() if self.embedded else contextvars.copy_context()
        return context.run(asyncio.run_coroutine_threadsafe, coroutine, self.client.loop.asyncio_loop)

    async def run_on(self, address: str, function: Any, *arguments: object) -> Any:
        """Outside the task system, so that it needs no free thread."""
        return (await self.client.run(function, *arguments, workers=[address]))[address]


def lost_scheduler(cause: str) -> WorkerError:
    return WorkerError(f"Lost the Dask scheduler: {cause}. Start it again, then run the same command.")


def active_client() -> Client | None:
    """The notebook's client. Inside a task there is none: waiting on its own worker could deadlock."""
    with suppress(ValueError):
        get_worker()
        return None
    with suppress(ValueError):
        client: Client = default_client()
        return client if _is_usable(client) else None
    return None


@contextmanager
def connect(
    client: Client | None = None, scheduler: str | None = None, *, local: bool = False
) -> Iterator[Cluster]:
    """With `local`, the embedded cluster whatever else there is."""
    if client is not None and scheduler is not None:
        raise UsageError("Give a client or a scheduler address, not both.")
    if client is not None and not _is_usable(client):
        raise UsageError("client must be a running, synchronous distributed.Client of this process.")
    chosen = (
        None
        if local
        else client or (active_client() if scheduler is None else on_own_loop(_connected(scheduler)))
    )
    cluster = Cluster(chosen or embedded_client(), embedded=chosen is None)
    while cluster.embedded and _release_timers():
        with suppress(IndexError):
            _release_timers().pop().cancel()
    try:
        yield cluster
    finally:
        if cluster.embedded:
            _release_soon()
        else:
            _leave(cluster, close=scheduler is not None)


def _is_usable(client: object) -> bool:
    is_running = isinstance(client, Client) and client.status == "running" and not client.asynchronous
    return is_running and client not in inherited_clients


async def _connected(address: str) -> Client:
    try:
        # Checked here, since a Client that fails this early hangs while it is collected.
        if not address.startswith("inproc://"):
            get_address_host_port(address, strict=False)
        if address.startswith("tls://") and not Security().get_connection_args("client")["ssl_context"]:
            raise ValueError("Dask's TLS settings name no certificates")
        client: Client = await Client(
            address, timeout=_CONNECT_SECONDS, asynchronous=True, set_as_default=False
        )
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise WorkerError(
            f"Cannot reach a Dask scheduler at {address}: {reason(error)}. "
            "Check the address and that the scheduler is running, or leave out --scheduler."
        ) from None
    return client


def _leave(cluster: Cluster, *, close: bool) -> None:
    async def closed() -> None:
        await cluster.client.close()

    if cluster.client.status == "running":
        calls = [cluster.start(cluster.run_on(address, worker.release)) for address in cluster.used]
        for unanswered in wait(calls, _PARTING_SECONDS).not_done:
            unanswered.cancel()
    if close:
        wait([cluster.start(closed())], _PARTING_SECONDS)


def _release_soon() -> None:
    release_backends(host=False)
    timer = threading.Timer(_KEEP_BUFFERS_SECONDS, release_backends, kwargs={"host": True})
    timer.daemon = True
    timer.start()
    _release_timers().append(timer)


@per_process
def _release_timers() -> list[threading.Timer]:
    return []

"""The Dask cluster that a call runs on: the user's, one at an address, or our embedded one."""

import asyncio
import atexit
import logging
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import dask
from distributed import Client, LocalCluster, Security, default_client, get_worker
from distributed.comm.addressing import get_address_host_port
from distributed.utils_comm import gather_from_workers

from qem_dask.backends.choice import release_backends
from qem_dask.errors import UsageError, WorkerError
from qem_dask.graphs import worker_side
from qem_dask.system import usable_cores
from qem_dask.text import reason

_Result = TypeVar("_Result")
_CONNECT_SECONDS = 5
_PARTING_SECONDS = 0.5  # for each step of leaving a cluster, so that Ctrl-C is prompt
POLL_SECONDS = 0.1
# Pinning memory is slow, so the embedded cluster keeps its buffers for a next call this long.
_KEEP_BUFFERS_SECONDS = 30
_embedded_lock = threading.Lock()


class Cluster:
    """A client, and the bookkeeping that all runs on it share."""

    def __init__(self, client: Client, *, embedded: bool) -> None:
        self.client: Any = client
        self.embedded = embedded
        self.changed = threading.Condition()  # notified when a task ends
        self.tasks_ended = 0
        self.busy = Counter[str]()  # our tasks on each worker
        self.used: set[str] = set()
        self.doubted: set[str] = set()  # workers that a job went on without, so later jobs may too
        self.stopping = threading.Event()  # Ctrl-C reaches only the main thread
        self._relayed: set[str] = set()  # workers that only the scheduler can reach

    def check_running(self) -> None:
        if self.stopping.is_set():
            raise KeyboardInterrupt
        if self.client.status != "running":
            raise self.lost(ConnectionError("the connection was closed"))

    def start(self, coroutine: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        """Run on the client's event loop, so that one slow worker blocks nothing else."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.client.loop.asyncio_loop)

    async def run_on(self, address: str, function: Any, *arguments: object) -> Any:
        """Outside the task system, so that it needs no free thread."""
        return (await self.client.run(function, *arguments, workers=[address]))[address]

    async def compute_on(self, address: str, key: object, task: Callable[[], _Result]) -> _Result:
        future = self.client.submit(task, key=key, workers=[address], pure=False)
        try:
            if error := await future.exception():
                raise error
            result: _Result = await self._fetch(address, key)
            return result
        finally:
            future.release()

    def lost(self, error: BaseException) -> WorkerError:
        return WorkerError(
            f"Lost the Dask scheduler: {reason(error)}. Start it again, then run the same command."
        )

    async def _fetch(self, address: str, key: Any) -> Any:
        """Not `client.gather`, which pools requests: a frozen worker or a cancellation would stop all."""
        if address not in self._relayed and self.client.direct_to_workers is not False:
            found, *_ = await gather_from_workers({key: [address]}, self.client.rpc)
            if key in found:
                return found[key]
        answer = await self.client.scheduler.gather(keys=[key])
        if answer["status"] != "OK":
            raise ConnectionError("its result was lost")
        self._relayed.add(address)
        return answer["data"][key]


def active_client() -> Client | None:
    """The notebook's client. Inside a task there is none: waiting on its own worker could deadlock."""
    with suppress(ValueError):
        get_worker()
        return None
    with suppress(ValueError):
        client: Client = default_client()
        return client if client.status == "running" and not client.asynchronous else None
    return None


@contextmanager
def connect(
    client: Client | None = None, scheduler: str | None = None, *, local: bool = False
) -> Iterator[Cluster]:
    """With `local`, the embedded cluster whatever else there is."""
    if client is not None and scheduler is not None:
        raise UsageError("Give a client or a scheduler address, not both.")
    if client is not None and (
        not isinstance(client, Client) or client.status != "running" or client.asynchronous
    ):
        raise UsageError("client must be a running, synchronous distributed.Client.")
    with ExitStack() as stack:
        if local:
            client = None
        elif scheduler is not None:
            client = _connect_to(scheduler)
            stack.callback(_close, client)
        else:
            client = client or active_client()
        cluster = Cluster(client or _embedded_client(), embedded=client is None)
        stack.enter_context(_embedded_buffers.in_use() if cluster.embedded else _released_afterwards(cluster))
        yield cluster


def _connect_to(address: str) -> Client:
    try:
        # Checked here, since a Client that fails this early hangs while it is collected.
        if not address.startswith("inproc://"):
            get_address_host_port(address, strict=False)
        if address.startswith("tls://") and not Security().get_connection_args("client")["ssl_context"]:
            raise ValueError("Dask's TLS settings name no certificates")
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise WorkerError(
            f"Cannot reach a Dask scheduler at {address}: {reason(error)}. "
            "Check the address and that the scheduler is running, or leave out --scheduler."
        ) from None


def _close(client: Client) -> None:
    with suppress(TimeoutError):  # the scheduler is gone or frozen
        client.close(_PARTING_SECONDS)


@contextmanager
def _released_afterwards(cluster: Cluster) -> Iterator[None]:
    try:
        yield
    finally:
        if cluster.client.status == "running":
            calls = [cluster.start(cluster.run_on(address, worker_side.release)) for address in cluster.used]
            for unanswered in wait(calls, _PARTING_SECONDS).not_done:
                unanswered.cancel()


class _EmbeddedBuffers:
    def __init__(self) -> None:
        self._timer: threading.Timer | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if self._timer:
            self._timer.cancel()
        try:
            yield
        finally:
            release_backends(host=False)
            self._timer = threading.Timer(_KEEP_BUFFERS_SECONDS, release_backends, kwargs={"host": True})
            self._timer.daemon = True
            self._timer.start()


_embedded_buffers = _EmbeddedBuffers()


def _embedded_client() -> Client:
    with _embedded_lock:
        client = _start_embedded(os.getpid())
        if client.status != "running":  # somebody closed every client
            _start_embedded.cache_clear()
        return _start_embedded(os.getpid())


@cache
def _start_embedded(process: int) -> Client:
    """One worker in this process, kept for later calls. Only its HTTP routes listen, on loopback."""
    settings: dict[str, object] = {
        # Watching itself would cost an idle notebook 4% of a core.
        "distributed.admin.tick.interval": "1s",
        "distributed.admin.system-monitor.interval": "1 minute",
        "distributed.worker.profile.enabled": False,
        "distributed.scheduler.work-stealing": False,
        "distributed.scheduler.active-memory-manager.start": False,
        "distributed.scheduler.worker-ttl": None,
        "distributed.scheduler.idle-timeout": None,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
    }
    with dask.config.set(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Couldn't detect a suitable IP address")
        cluster = LocalCluster(
            n_workers=1,
            threads_per_worker=usable_cores(),
            processes=False,
            protocol="inproc",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        )
        client = Client(cluster, set_as_default=False)
    _stop_batching(client, cluster)
    atexit.register(_close_embedded, client, cluster, process)
    return client


def _stop_batching(client: Any, cluster: Any) -> None:
    """Dask holds messages back for up to 10 ms to save packets. In one process that only idles the GPU."""
    with suppress(AttributeError):  # it has no setting for this, and may move the attributes
        scheduler, (worker,) = cluster.scheduler, cluster.workers.values()
        streams = [*scheduler.client_comms.values(), *scheduler.stream_comms.values()]
        for stream in (client.scheduler_comm, worker.batched_stream, *streams):
            stream.interval = 0


def _close_embedded(client: Client, cluster: LocalCluster, process: int) -> None:
    if os.getpid() == process:
        workers: Any = cluster.workers
        executors = [worker.executor for worker in workers.values()]
        with suppress(Exception):
            client.close()
            cluster.close()
        # A cancelled task runs on. Stopped by the interpreter, it could keep h5py's lock and hang the exit.
        for executor in executors:
            executor.shutdown(wait=True)

"""Reaching a Dask cluster, and leaving it as it was found."""

import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from qem_dask.errors import SchedulerError, UsageError
from qem_dask.execution import probing
from qem_dask.execution.probing import Resources, in_background
from qem_dask.execution.run import is_usable_client
from qem_dask.util.text import reason

_CONNECT_SECONDS = 5
_SCHEDULER_SECONDS = 30
_PARTING_SECONDS = 0.5  # for each step of leaving a cluster, so that Ctrl-C is prompt


@dataclass(eq=False)
class Cluster:
    """A client, and what all the jobs of one call know about its workers."""

    client: Any
    used: set[str] = field(default_factory=set)
    suspected: dict[str, float] = field(default_factory=dict)  # since when: a job has gone on without them
    homes: Counter[str] = field(default_factory=Counter)  # how many jobs have their home on each
    lock: threading.Lock = field(default_factory=threading.Lock)

    def workers(self) -> dict[str, Resources]:
        """Ask the scheduler for its workers, by address."""
        while True:
            with self.reaching():
                asking = in_background(partial(self.client.scheduler_info, n_workers=-1))
                info = asking.result(_SCHEDULER_SECONDS)
            # Dask may answer with the client's own periodic summary, which lists only a few workers.
            if len(info["workers"]) == info["n_workers"]:
                workers = info["workers"].items()
                return {
                    address: Resources(each["nthreads"], each["memory_limit"]) for address, each in workers
                }

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Turn a failure to talk to the scheduler into an error that says so."""
        try:
            if self.client.status != "running":
                raise ConnectionError("the connection was closed")
            yield
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, OSError):
                raise
            raise SchedulerError(
                f"Lost the Dask scheduler: {reason(error)}. Start it again, then run the same command."
            ) from None


@contextmanager
def connect(client: Any, scheduler: str | None) -> Iterator[Cluster]:
    """Use a client, or make one for a scheduler's address and close it afterwards."""
    if scheduler is None and not is_usable_client(client):
        raise UsageError("client must be a running, synchronous distributed.Client of this process.")
    cluster = Cluster(client if scheduler is None else _client_for(scheduler))
    try:
        yield cluster
    finally:
        # Only a client that is about to be closed must wait for the workers to free their buffers.
        releasing = [in_background(partial(_release_buffers, cluster))] if cluster.used else []
        if scheduler is not None:
            wait(releasing, _PARTING_SECONDS)
            wait([in_background(cluster.client.close)], _PARTING_SECONDS)


def _release_buffers(cluster: Cluster) -> None:
    if cluster.client.status == "running":
        cluster.client.run(probing.release_buffers, workers=list(cluster.used), on_error="ignore")


def _client_for(address: str) -> Any:
    from distributed import Client, Security
    from distributed.comm.addressing import get_address_host_port

    try:
        # Checked here, since a Client that fails this early hangs while it is collected.
        if not address.startswith("inproc://"):
            get_address_host_port(address, strict=False)
        if address.startswith("tls://") and not Security().get_connection_args("client")["ssl_context"]:
            raise ValueError("Dask's TLS settings name no certificates")
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise SchedulerError(
            f"Cannot reach a Dask scheduler at {address}: {reason(error)}. "
            "Check the address and that the scheduler is running, or leave out --scheduler."
        ) from None

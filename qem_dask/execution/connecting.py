"""Reaching a Dask cluster, and leaving it as it was found."""

import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from qem_dask.errors import UsageError, WorkerError
from qem_dask.execution import probing
from qem_dask.execution.probing import in_background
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

    def threads(self) -> dict[str, int]:
        """Ask the scheduler for its workers, with the threads of each."""
        with self.reaching():
            threads: dict[str, int] = in_background(self.client.nthreads).result(_SCHEDULER_SECONDS)
        return threads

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
            raise WorkerError(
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
        if cluster.used and cluster.client.status == "running":
            release = partial(cluster.client.run, workers=list(cluster.used), on_error="ignore")
            wait([in_background(partial(release, probing.release_buffers))], _PARTING_SECONDS)
        if scheduler is not None:
            wait([in_background(cluster.client.close)], _PARTING_SECONDS)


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
        raise WorkerError(
            f"Cannot reach a Dask scheduler at {address}: {reason(error)}. "
            "Check the address and that the scheduler is running, or leave out --scheduler."
        ) from None

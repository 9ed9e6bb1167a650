"""Computing Dask graphs: on this process's threads, or on the workers of a cluster.

Dask places the tasks and repeats them. We check each worker first, and leave out one that fails.
A run on one machine never imports `distributed`.
"""

import os
import sys
from contextlib import suppress
from typing import Any

# A forked child inherits its parent's default client, but not the thread that makes it work.
_inherited_clients: list[object] = []


def active_client() -> Any:
    """Return the notebook's client, or None. Inside a task there is none: waiting there could deadlock."""
    if (distributed := sys.modules.get("distributed")) and not worker_address():
        with suppress(ValueError):
            client = distributed.default_client()
            return client if is_usable_client(client) else None
    return None


def is_usable_client(client: Any) -> bool:
    distributed = sys.modules.get("distributed")
    if not (distributed and isinstance(client, distributed.Client)):
        return False
    return client.status == "running" and not client.asynchronous and client not in _inherited_clients


def worker_address() -> str:
    """Return the address of the cluster's worker that runs this task. It is empty anywhere else."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return str(distributed.get_worker().address)
    return ""


def _note_inherited_client() -> None:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            _inherited_clients.append(distributed.default_client())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_inherited_client)

"""Running tasks on Dask, which places them, repeats them and notices lost workers.

Ours are the check of each worker, and the window that keeps tasks from running ahead of a slow disk.
"""

import os
import sys
from contextlib import suppress

# A forked child inherits its parent's default client, but not the thread that makes it work.
inherited_clients: list[object] = []


def _note_inherited_client() -> None:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            inherited_clients.append(distributed.default_client())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_inherited_client)

"""Sharing pure-Python work among processes, where threads would only trade the GIL.

`multiprocessing` would import the user's script again, or fork our threads.
"""

import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import IO, TypeVar, cast

from qem_dask.errors import WorkerError
from qem_dask.util.threads import Result

Item = TypeVar("Item")
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def mapped_in_processes(
    work: Callable[[Item], Result], items: Sequence[Item], count: int
) -> Generator[Result, None, None]:
    """Like `map`. This process is one of the `count`, which take the items in turn."""
    with ExitStack() as stack:
        helpers = [stack.enter_context(_start()) for _ in range(1, count)]
        for helper in helpers:
            stack.callback(helper.kill)
        try:
            for turn, helper in enumerate(helpers, 1):
                with cast(IO[bytes], helper.stdin) as requests:
                    pickle.dump((work, items[turn::count]), requests)
            for index, item in enumerate(items):
                turn = index % count
                yield pickle.load(cast(IO[bytes], helpers[turn - 1].stdout)) if turn else work(item)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise WorkerError("A helper process died. Check the free memory, then run again.") from None


def _start() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", _START, *map(str, sys.path)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def serve() -> None:
    work, items = pickle.load(sys.stdin.buffer)
    for item in items:
        pickle.dump(work(item), sys.stdout.buffer)

"""Run jobs in helper processes: to share work that holds the GIL, or to survive a library that crashes.

`multiprocessing` would import the user's script again, or fork our threads. loky cannot start inside a Dask
worker's daemonic process, and its three processes outlive a parent that is killed.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import IO, Any, TypeVar, cast

import psutil

from qem_dask.errors import WorkerError
from qem_dask.util.threads import Background, Result

Item = TypeVar("Item")
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_POLL_SECONDS = 0.5


class HelperDiedError(WorkerError):
    """A helper process ended before it had replied."""

    def __init__(
        self, message: str = "A helper process died. Check the free memory, then run again."
    ) -> None:
        super().__init__(message)


class HelperProcess:
    """A new Python process that runs picklable jobs in order. It ends when this process does."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Or Ctrl-C would look like a crash. The second is Windows' way to say it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._parent_id = os.getpid()
        self._worker_id = self._process.pid
        self._listener = Background("helper")

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def send(self, jobs: Sequence[Callable[[], Any]], cpu_seconds: float = 0) -> None:
        """Start on jobs, whose results `receive` gives. A job that takes `cpu_seconds` ends the helper."""
        requests = cast(IO[bytes], self._process.stdin)
        try:
            requests.write(pickle.dumps((jobs, cpu_seconds)))
            requests.flush()
        except OSError:
            raise HelperDiedError from None

    def receive(self) -> Any:
        """Wait for the next job, and return its result or raise its error."""
        return _unpacked(self._reply())

    def wait_until_started(self, cpu_seconds: float) -> None:
        """Wait for Python to start, so that `call` charges no job for that."""
        # In a virtual environment on Windows, the process that we started is only a launcher.
        self._worker_id = self.call(os.getpid, cpu_seconds)

    def call(self, job: Callable[[], Result], cpu_seconds: float) -> Result:
        """Run one job. Kills the helper, and raises HelperDiedError, once the job has used `cpu_seconds`."""
        try:
            cpu_times = psutil.Process(self._worker_id).cpu_times
            limit = sum(cpu_times()[:2]) + cpu_seconds
            self.send([job], 2 * cpu_seconds)  # the helper's own limit is for when we are killed
            pending = self._listener.start(self._reply)
            while not wait([pending], _POLL_SECONDS).done:
                if sum(cpu_times()[:2]) >= limit:
                    raise HelperDiedError
            reply = pending.result()
        except BaseException as error:
            self.close()  # or the next job would be given this one's reply
            if isinstance(error, psutil.Error):
                raise HelperDiedError from None
            raise
        return cast(Result, _unpacked(reply))

    def close(self) -> None:
        """Kill the helper, unless this is a fork of the process that started it."""
        if os.getpid() == self._parent_id:
            with suppress(OSError), self._process:  # which closes the pipes, and waits
                self._process.kill()

    def _reply(self) -> tuple[Any, Exception | None]:
        try:
            value, error = pickle.load(cast(IO[bytes], self._process.stdout))
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            raise HelperDiedError from None
        return value, error


def _unpacked(reply: tuple[Any, Exception | None]) -> Any:
    value, error = reply
    if error:
        raise error
    return value


def serve() -> None:
    """Run the jobs that arrive on standard input, until the parent ends and so closes the pipe."""
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # HDF5's plugins print
        while True:
            jobs, cpu_seconds = pickle.load(sys.stdin.buffer)
            for job in jobs:
                if sys.platform != "win32":  # the signal ends even an endless loop that holds the GIL
                    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
                reply: tuple[Any, Exception | None]
                try:
                    reply = job(), None
                except Exception as error:
                    reply = None, error
                pickle.dump(reply, replies)
                replies.flush()


def mapped_in_processes(
    work: Callable[[Item], Result], items: Sequence[Item], count: int
) -> Generator[Result, None, None]:
    """Apply `work` to each item, like `map`, in `count` processes. This process is one of them."""
    with ExitStack() as stack:
        helpers = [stack.enter_context(closing(HelperProcess())) for _ in range(1, count)]
        for turn, helper in enumerate(helpers, 1):
            helper.send([partial(work, item) for item in items[turn::count]])
        for index, item in enumerate(items):
            turn = index % count
            yield helpers[turn - 1].receive() if turn else work(item)

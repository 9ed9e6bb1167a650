"""Scheduler, worker and driver processes for tests. All of them listen on loopback only."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import faults
import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from distributed import Client
from qem_files import body_of

import qem_dask

CHUNKS = 40


def environment(**extra):
    folders = [Path(__file__).parent, Path(qem_dask.__file__).parents[1]]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | extra


def unused_address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{listener.getsockname()[1]}"


class Processes:
    """`dask scheduler`, and single-threaded `dask worker`s without nannies."""

    def __init__(self, folder, protocol="tcp", **variables):
        self._folder, self._protocol, self._variables = folder, protocol, variables
        self._file = folder / "scheduler.json"
        self.workers = []
        self.scheduler = self._start("scheduler", "--port", "0")

    def __enter__(self):
        try:
            self.address = faults.wait_until(self._published_address)
            self.client = Client(self.address, set_as_default=False, timeout=faults.DEADLINE)
        except BaseException:
            self._kill()
            raise
        return self

    def __exit__(self, *error):
        try:
            self.client.close(5)
        except TimeoutError:
            pass  # the test killed the scheduler
        finally:
            self._kill()

    def scale(self, count, preload="faults"):
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        for worker in self.workers[count:]:
            worker.kill()
            worker.wait()
        del self.workers[count:]
        while len(self.workers) < count:
            self.add_worker(preload=preload)
        faults.wait_until(lambda: len(self.client.nthreads()) == count)
        return self

    def add_worker(self, host="127.0.0.1", prefix=(), preload="faults"):
        """Start a worker at a loopback address. `prefix` is a command to run it through."""
        options = ["--nthreads", "1", "--no-nanny", "--memory-limit", "0", "--local-directory", self._folder]
        if preload:
            options += ["--preload", preload]
        self.workers.append(self._start("worker", *options, host=host, prefix=prefix))
        return self.workers[-1]

    def address_of(self, process_id):
        return next(address for address, found in self.client.run(os.getpid).items() if found == process_id)

    def holds_nothing(self):
        tasks = self.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        results = self.client.run(lambda dask_worker: len(dask_worker.data))
        return not (tasks or self.client.futures or any(results.values()))

    def _start(self, role, *options, host="127.0.0.1", prefix=()):
        command = [*prefix, sys.executable, "-m", f"distributed.cli.dask_{role}", *options]
        command += ["--host", host, "--no-dashboard", "--dashboard-address", f"{host}:0"]
        command += ["--protocol", self._protocol, "--scheduler-file", self._file]
        with (self._folder / f"{role}.log").open("a") as log:
            return subprocess.Popen(command, env=environment(**self._variables), stdout=log, stderr=log)

    def _published_address(self):
        assert self.scheduler.poll() is None, (self._folder / "scheduler.log").read_text()
        try:
            return json.loads(self._file.read_text())["address"]
        except (OSError, ValueError):
            return None

    def _kill(self):
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()


class Sample(NamedTuple):
    """An acquisition of CHUNKS chunks, and the body that it must give under `faults.shrink`."""

    master: Path
    data: np.ndarray
    body: bytes


def make_sample(folder, chunks=CHUNKS, seed=0):
    data = poisson((chunks, faults.CHUNK_FRAMES, 12, 12), seed=seed)
    master = write_acquisition(folder / "source", data, 3000)
    with pytest.MonkeyPatch.context() as patch:
        faults.shrink(patch.setattr)
        output = qem_dask.convert(data, folder / "expected.qem", backend="cpu").output
    return Sample(master, data, body_of(output))


def start_driver(step, action, *arguments):
    """The command line in a process of its own, which does `action` at `step`: see faulty_driver.py."""
    command = [sys.executable, "-m", "faulty_driver", step, action, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=environment(), text=True, **pipes)


def finish(process):
    """Its exit status and standard error."""
    try:
        _, errors = process.communicate(timeout=faults.DEADLINE)
    finally:
        process.kill()
    return process.returncode, errors

"""What the viewer's tests share: a scan whose every answer NumPy knows, and ways to serve it."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np

import qem_dask

SHAPE, CENTER, RADIUS, HOT_PIXEL = (24, 48, 28, 36), (13, 19), 6, (4, 30)
DEADLINE = 60


def within(center, inner, outer):
    distance = np.hypot(*(np.indices(SHAPE[2:]) - np.reshape(center, (2, 1, 1))))
    return (inner <= distance) & (distance <= outer)


def counts(seed=0):
    """No two axes are equally long and the disk is off centre, so a swap of axes shows."""
    means = np.where(within(CENTER, 0, RADIUS), 40, 1.0)
    data = np.random.default_rng(seed).poisson(means, SHAPE).astype(np.uint16)
    data[(..., *HOT_PIXEL)] = 60_000
    return data


def cool():
    mask = np.ones(SHAPE[2:], bool)
    mask[HOT_PIXEL] = False
    return mask


def total(data, mask):
    return data[..., mask & cool()].sum(axis=-1, dtype=np.int64)


def mean(data):
    return data.mean(axis=(0, 1)) * cool()


def centers(data, mask=True):
    kept = data * (mask & cool())
    return np.stack(
        [(kept * axis).sum(axis=(2, 3)) / kept.sum(axis=(2, 3)) for axis in np.indices(SHAPE[2:])]
    )


def write_scan(path, data, **options):
    calibration = {"scan_sampling_a": 0.5, "detector_sampling_mrad": 2, "voltage_kv": 200}
    return qem_dask.convert(data, path, backend="cpu", **calibration | options).output


def run_python(code, **given):
    exec(code, given)
    return given["image" if "image" in given else "pattern"]


@contextmanager
def command(*arguments):
    """Yields the process of `qem-dask view`, and the address that it printed."""
    line = [sys.executable, "-m", "qem_dask", "view", *map(str, arguments), "--no-browser"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


def interrupt(process):
    process.send_signal(signal.SIGINT)
    return process.wait(DEADLINE)

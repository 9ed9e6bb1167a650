"""The products of opened scans run on the active cluster, a user's own function too."""

import os
import threading
import traceback

import numpy as np
import pytest
from acquisitions import poisson
from clusters import Processes
from distributed import Client
from messages import messages_of, raises_naming

import qem_dask

pytestmark = pytest.mark.slow
DATA = poisson((3, 600, 6, 8))


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    path = qem_dask.convert(DATA, folder / "scan.qem", backend="cpu").output
    with Processes(folder) as processes, Client(processes.scale(2).address):
        yield qem_dask.open([path, path], backend="cpu", keep_hot_pixels=True)


def test_the_workers_compute_every_product(series):
    assert os.getpid() not in series.map(lambda frames: [os.getpid()] * len(frames))
    assert np.array_equal(series.map(lambda frames: frames[:, 2]), [DATA[:, :, 2]] * 2)
    assert np.allclose(series.variance_pattern(), DATA.var(axis=(0, 1)))
    weights = np.arange(96).reshape(2, 6, 8) * (1 + 2j)
    assert np.allclose(series.virtual_image(weights), np.einsum("yxrc,krc->kyx", DATA, weights))
    binned = series[0].derive(bin=2).radial_profile((0, 0))
    assert np.array_equal(binned[..., 0], DATA[..., :2, :2].sum(axis=(2, 3)))


def test_an_error_of_the_function_is_not_blamed_on_a_worker(series, recwarn):
    class OwnError(MemoryError):
        pass

    def no_peak(frames):
        raise OwnError("nothing found")

    with pytest.raises(OwnError) as caught:
        series.map(no_peak)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "no_peak"
    assert not messages_of(recwarn, qem_dask.QemWarning)
    assert series.max_pattern().shape == (2, 6, 8)


def test_a_function_that_cannot_travel_is_refused_with_a_way_out(series):
    lock = threading.Lock()
    with raises_naming(qem_dask.UsageError, "qem_dask.load"):
        series.map(lambda frames: [lock.locked()] * len(frames))

"""Mean diffraction patterns of many kinds, around a direct beam at `CENTER`."""

import numpy as np

import qem_dask

CENTER = np.array([44.3, 50.6])
ROWS, COLUMNS = np.indices((96, 104))


def distance(center=CENTER):
    return np.hypot(ROWS - center[0], COLUMNS - center[1])


def disk(radius, center=CENTER):
    return np.clip(radius + 0.5 - distance(center), 0, 1)


def spot(sigma, center=CENTER):
    """A Gaussian that holds one count."""
    squared = distance(center) ** 2
    weights = np.exp((squared.min() - squared) / (2 * sigma**2))
    return weights / weights.sum()


def lattice(shape, height, spacing=17, orders=2, center=CENTER):
    """`shape(center=...)` at each point of a slanting lattice, times `height(i, j)`."""
    basis, indices = spacing * np.array([[0.96, 0.28], [-0.28, 0.96]]), range(-orders, orders + 1)
    return sum(height(i, j) * shape(center=center + (i, j) @ basis) for i in indices for j in indices)


def noisy(mean, frames=(4, 4), dtype=np.uint16):
    counts = np.random.default_rng(0).poisson(mean, (*frames, *mean.shape))
    return counts.clip(max=np.iinfo(dtype).max).astype(dtype)


def scan_of(folder, data, **options):
    np.save(folder / "scan.npy", data)
    return qem_dask.load(folder / "scan.npy", axes="y,x,ky,kx", backend="cpu", **options)

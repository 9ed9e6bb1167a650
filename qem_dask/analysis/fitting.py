"""A linear fit that outliers do not pull."""

import numpy as np

from qem_dask.util.memory import HostArray

_ROUNDS = 12


def least_absolute_fit(design: HostArray, values: HostArray) -> HostArray:
    """Return the `x` for which `abs(design @ x - values)` has the least sum.

    It is found by least squares, with each round weighted by the errors of the one before.
    """
    errors = np.ones(len(values))
    for _ in range(_ROUNDS):
        weighted = design.T / errors
        solution = np.linalg.lstsq(weighted @ design, weighted @ values, rcond=None)[0]
        errors = np.abs(values - design @ solution)
        if not errors.any():
            break
        errors = np.maximum(errors, errors.mean() / 100)
    return np.asarray(solution)

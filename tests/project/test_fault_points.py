"""Each named fault point is somewhere in the package, so that no fault is planted in vain."""

import faults


def test_each_point_exists():
    optional = {"system read"}  # a Python that was built for macOS 10 has no preadv
    assert [point for point in faults.POINTS.keys() - optional if not hasattr(*faults.locate(point))] == []

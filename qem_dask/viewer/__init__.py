"""Showing scans: the preview picture, and the interactive viewer."""

from collections.abc import Sequence
from typing import Any

from qem_dask.scan import BaseScan


def notebook_widget(scans: Sequence[BaseScan]) -> Any:
    """Return the viewer of some scans as a Jupyter widget, or say how to install the extra that it needs."""
    from qem_dask.viewer.front_end import require

    require("anywidget")
    from qem_dask.viewer.scans import ViewedScan, ViewedSeries
    from qem_dask.viewer.widget import Viewer

    return Viewer(ViewedSeries([ViewedScan(scan) for scan in scans]))

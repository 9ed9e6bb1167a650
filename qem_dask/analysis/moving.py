"""The images of one mask on a GPU that keeps each loaded scan's last image, as for a dragged detector.

A mask that is much like the last costs only the pixels in which the two differ. The result is that of
`virtual_images`, which also covers every other case.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from qem_dask.analysis.access import Subject
from qem_dask.analysis.loading import LastImage, Resident
from qem_dask.analysis.weighting import Tiles, differences
from qem_dask.codecs.kernels import DamagedStreamError, DoesNotFitError
from qem_dask.codecs.reductions import ImageUpdate
from qem_dask.errors import GpuMemoryError
from qem_dask.util.memory import HostArray, Indices, Mask


class _Change(NamedTuple):
    """The way to the image of `mask`: the last three fields of an `ImageUpdate`, and a `LastImage`'s cost."""

    mask: Mask
    fields: Indices | None
    pixels: Indices
    signs: HostArray
    cost: int


def moved_images(subjects: Sequence[Subject], mask: Mask) -> HostArray | None:
    """Return scans x frames of int64, or None if the scans are not all loaded in a way that allows this."""
    residents = [each for subject in subjects if (each := subject.scan.own_resident) and each.keeps_an_image]
    if len(residents) < len(subjects) or any(each.backend is not residents[0].backend for each in residents):
        return None
    # Whoever takes a scan's image owns it. So it is never changed twice at once, nor kept after a failure.
    taken = [resident.take_last_image() for resident in residents]
    # Scans that have the same bad pixels and were last given the same mask share one change, and its arrays.
    changes: dict[tuple[bytes, bytes, int], _Change] = {}
    updates, latest = [], []
    for subject, resident, last in zip(subjects, residents, taken, strict=True):
        key = (subject.usable_key, resident.valid_key, id(last.mask))
        if key not in changes:
            changes[key] = _change(mask & subject.usable, last, resident)
        updates.append(ImageUpdate(last.image, changes[key].fields, changes[key].pixels, changes[key].signs))
        latest.append(LastImage(last.image, changes[key].mask, changes[key].cost))
    # The general way names a damaged file, and goes on without a full GPU.
    with suppress(DamagedStreamError, DoesNotFitError, GpuMemoryError):
        images = residents[0].backend.update_images(updates)
        for resident, last in zip(residents, latest, strict=True):
            resident.keep_last_image(last)
        return images
    return None


def _change(mask: Mask, last: LastImage, resident: Resident) -> _Change:
    """Choose between correcting the last image and starting from the stored sums."""
    if last.mask is not None and np.count_nonzero(mask != last.mask) <= last.cost:
        return _Change(mask, None, *differences(mask, last.mask), last.cost)
    tiling = Tiles.of(resident.valid_key, mask.shape).cover(mask)
    return _Change(mask, *tiling, tiling.cost)

"""The images of one mask on a GPU that keeps each loaded scan's last image, as for a dragged detector.

A mask that is much like the last costs only the pixels in which the two differ. The result is that of
`virtual_images`, which also covers every other case.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from qem_dask.analysis.access import Subject
from qem_dask.analysis.loading import LastImage, Resident
from qem_dask.analysis.weighting import Tiles, differences
from qem_dask.codecs.kernels import DamagedStreamError, DoesNotFitError
from qem_dask.codecs.reductions import ImageUpdate
from qem_dask.errors import GpuMemoryError
from qem_dask.util.memory import HostArray, Indices, Mask

_Change = tuple[Indices | None, Indices, HostArray, int]  # an update's fields, pixels and signs; and the cost


def moved_images(subjects: Sequence[Subject], mask: Mask) -> HostArray | None:
    """Return scans x frames of int64, or None if the scans are not all loaded in a way that allows this."""
    residents = [each for subject in subjects if (each := subject.scan.own_resident) and each.keeps_an_image]
    if len(residents) < len(subjects) or any(each.backend is not residents[0].backend for each in residents):
        return None
    # Whoever takes a scan's image owns it. So it is never changed twice at once, nor kept after a failure.
    taken = [resident.take_last_image() for resident in residents]
    masks: dict[bytes, Mask] = {}
    changes: dict[tuple[object, ...], _Change] = {}
    updates, latest = [], []
    for subject, resident, last in zip(subjects, residents, taken, strict=True):
        if subject.usable_key not in masks:
            masks[subject.usable_key] = mask & subject.usable
        own = masks[subject.usable_key]
        key = (id(own), id(last.mask), resident.valid_key)  # the scans of a series share these
        fields, pixels, signs, cost = changes[key] = changes.get(key) or _change(own, last, resident)
        updates.append(ImageUpdate(last.image, fields, pixels, signs))
        latest.append(LastImage(last.image, own, cost))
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
        return None, *differences(mask, last.mask), last.cost
    tiling = Tiles.of(resident.valid_key, mask.shape).cover(mask)
    return tiling.fields, tiling.pixels, tiling.signs, tiling.cost

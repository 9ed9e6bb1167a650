"""Upstream's lossy codec for derived results: standard streams of 16-bit codes.

Each region of the scan has its own scale and offset. We read and copy such files, and never encode one.
"""

import math
from typing import Any

import numpy as np

from qem_dask.codecs.base import Chunk, Codec, Encoding, Extent
from qem_dask.codecs.constants import BLOCK_FRAMES
from qem_dask.codecs.kernels import Block, RaggedArray, blocks_of
from qem_dask.codecs.standard import Standard
from qem_dask.util.fields import Json, integer, integers, is_finite, of_kind, require
from qem_dask.util.memory import HostArray, Indices

_KEY = "intensity_calibration"
_STORAGE = "scaled_uint16"
_RECORD = "scaled_uint16_quantization"


class _Scaled(Standard):
    name = "scaled-uint16-column-rans-v1"
    label = "scaled"
    dtypes = ("uint16",)
    array_roles = Standard.array_roles[:3]
    has_sums = has_valid = False
    is_lossy = True

    def __init__(self, regions: list[Json]) -> None:
        self._stops = np.array([region["stop_frame"] for region in regions], np.int64)
        self._scales = np.array([[region["scale"]] for region in regions], np.float64)
        self._offsets = np.array([[region["offset"]] for region in regions], np.float64)

    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        return super().array_bounds(frames, lanes, fields)[:3]

    def check_header(self, document: Json) -> None:
        super().check_header({"metadata": {}} | document)
        calibration = of_kind(document.get(_KEY), dict, _KEY)
        expected = {
            "version": 2,
            "storage": _STORAGE,
            "complete": True,
            "source_shape": document.get("shape"),
        }
        for key, value in expected.items():
            require(calibration.get(key) == value, f"{key} of {_KEY} must be {value!r:.80}")
        stop = 0
        for item in of_kind(calibration.get("regions"), list, "regions"):
            region = of_kind(item, dict, "a region")
            integer(region.get("first_frame"), "a region's first_frame", stop, stop)
            stop = integer(region.get("stop_frame"), "a region's stop_frame", stop + 1)
            numbers = map(region.get, ("scale", "offset", "intensity_min", "intensity_max"))
            is_valid = (
                all(map(is_finite, numbers)) and region["scale"] > 0 and region.get("storage") == _STORAGE
            )
            require(is_valid, f"a region must be {_STORAGE}, with finite numbers and a scale above 0")
        shape = of_kind(document.get("shape"), list, "shape")
        require(
            stop == math.prod(integer(size, "an axis") for size in shape[:2]),
            "the regions must cover the scan",
        )
        records = of_kind(document.get("scientific_metadata"), dict, "scientific_metadata").get("processing")
        declared = {"operation": _RECORD, "changes_measurements": True}.items()
        is_declared = any(
            isinstance(each, dict) and declared <= each.items()
            for each in of_kind(records, list, "processing")
        )
        require(is_declared, f"processing must declare that {_RECORD} changes measurements")

    def for_file(self, document: Json) -> Codec:
        return _Scaled(document[_KEY]["regions"])

    def entry(self, chunk: Chunk) -> Json:
        return super().entry(chunk) | {"region": int(self._regions_of(chunk.first))}

    def read_arrays(self, entries: list[Json]) -> list[list[Extent]]:
        for entry, region in zip(entries, integers(entries, "region"), strict=True):
            ends = [entry["first"], min(entry["first"] + entry["scans"], 2**63) - 1]
            is_inside = (self._regions_of(ends) == region).all()
            require(is_inside, "a chunk does not lie in the region that it names")
        return super().read_arrays(entries)

    def blocks(
        self, encoding: Encoding, chunk: Chunk, data: Any, tables: list[Any]
    ) -> tuple[list[Block], list[Block]]:
        return blocks_of(RaggedArray(*chunk.split(data)), encoding.lanes, chunk.frame_range, BLOCK_FRAMES), []

    def values_of(self, codes: HostArray, positions: Indices) -> HostArray:
        values = np.empty(codes.shape, np.float32)
        regions = self._regions_of(positions)
        step = 2**18 // max(codes.shape[1], 1) + 1  # double precision takes four times the room
        for at in range(0, len(codes), step):
            rows = slice(at, at + step)
            values[rows] = codes[rows] * self._scales[regions[rows]] + self._offsets[regions[rows]]
        return values

    def _regions_of(self, frames: Any) -> Any:
        return np.searchsorted(self._stops, frames, "right")


CODECS = [_Scaled([])]

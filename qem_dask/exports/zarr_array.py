"""Writing a Zarr array at the root of a folder. The zarr package writes the metadata, and we the chunks.

Chunks are Blosc frames of whole patterns, in both formats. Every chunk is written, empty ones too.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.analysis.derived_metadata import changes_of
from qem_dask.codecs.base import Shape
from qem_dask.errors import UsageError
from qem_dask.format.calibration import AXES, axis_scales, read_calibration
from qem_dask.util.extras import install_line
from qem_dask.util.fields import Json
from qem_dask.util.memory import HostArray, Mask

_COMPRESSOR, _LEVEL = "zstd", 1


def choose_format(wanted: int | None) -> int:
    """Return the Zarr format to write: by default, the newest that the installed zarr can."""
    try:
        import zarr
    except ImportError:
        raise UsageError(
            f"Exporting to Zarr needs the zarr package. Install it with: {install_line('zarr')}"
        ) from None
    formats = (2, 3) if hasattr(zarr, "create_array") else (2,)
    if wanted not in (None, *formats):
        raise UsageError(
            f"zarr {zarr.__version__} cannot write format {wanted}. "
            f"Choose {' or '.join(map(str, formats))}, or leave the format out."
        )
    return wanted or formats[-1]


def frames_of_tiles(shape: Shape, tile: tuple[int, int]) -> dict[tuple[int, int], range]:
    """Map the first scan position of each tile, which is whole rows or a part of one, to its frames."""
    (rows, columns), (height, width) = shape[:2], tile
    return {
        (row, column): range(
            row * columns + column, (min(row + height, rows) - 1) * columns + min(column + width, columns)
        )
        for row in range(0, rows, height)
        for column in range(0, columns, width)
    }


class ZarrArray(NamedTuple):
    """The layout of an exported array."""

    zarr_format: int
    shape: Shape
    dtype: np.dtype[Any]
    tile: tuple[int, int]  # a chunk's scan rows and columns: whole scan rows, or a part of one

    def chunks(self) -> dict[str, range]:
        """Map the name of each chunk's file to its frames, in the order of the frames."""
        key = "c/{}/{}/0/0" if self.zarr_format == 3 else "{}.{}.0.0"
        height, width = self.tile
        return {
            key.format(row // height, column // width): frames
            for (row, column), frames in frames_of_tiles(self.shape, self.tile).items()
        }

    def compress(self, frames: range, values: HostArray) -> list[bytes]:
        """Compress the chunks that these frames make up, given as frames x pixels."""
        (height, width), columns = self.tile, self.shape[1]
        chunks, start = [], 0
        while start < len(frames):
            chunk = values[start:][: height * min(width, columns - frames[start] % columns)]
            start += len(chunk)
            if missing := height * width - len(chunk):  # Zarr stores a chunk at an edge in full size
                chunk = np.pad(chunk, ((0, missing), (0, 0)))
            chunks.append(_blosc().encode(chunk))
        return chunks

    def create(self, path: Path, scientific: Json, valid: Mask) -> None:
        """Write the array's metadata, with the scan's calibration and flagged pixels as attributes."""
        import zarr

        calibration = read_calibration(scientific)
        attributes = {
            "axes": [axis._asdict() for axis in axis_scales(calibration)],
            "calibration": calibration.known(),
            "flagged_pixels": np.argwhere(~valid).tolist(),
            "processing": changes_of(scientific),
        }
        chunks = (*self.tile, *self.shape[2:])
        layout = {"shape": self.shape, "chunks": chunks, "dtype": self.dtype}
        if self.zarr_format == 3:
            blosc = zarr.codecs.BloscCodec(cname=_COMPRESSOR, clevel=_LEVEL, shuffle="bitshuffle")
            array = zarr.create_array(
                path,
                zarr_format=3,
                fill_value=0,
                filters=None,
                serializer=zarr.codecs.BytesCodec(endian="little"),
                compressors=blosc,
                chunk_key_encoding={"name": "default", "separator": "/"},
                dimension_names=AXES,
                **layout,
            )
        else:
            layout["fill_value"] = None  # in this format, xarray takes it to mean a missing value
            if hasattr(zarr, "create_array"):  # zarr 3, whose default is format 3
                layout["zarr_format"] = 2
            array = zarr.open_array(
                path, mode="w-", compressor=_blosc(), order="C", dimension_separator=".", **layout
            )
            attributes["_ARRAY_DIMENSIONS"] = AXES
        array.attrs.update(attributes)


def open_zarr(folder: Path) -> Any:
    import zarr

    return zarr.open_array(folder, mode="r")


def _blosc() -> Any:
    from numcodecs import Blosc

    return Blosc(_COMPRESSOR, _LEVEL, Blosc.BITSHUFFLE)

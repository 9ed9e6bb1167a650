"""Gatan's DigitalMicrograph files, .dm3 and .dm4."""

import math
import struct
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from qem_dask.format import calibration
from qem_dask.format.calibration import iso_date, kind_of
from qem_dask.metadata.axes import Axis, Labels
from qem_dask.metadata.conventions import settings_in
from qem_dask.sources.binary.fields import declared_scan, flattened, number_in, quantities_in
from qem_dask.sources.binary.layout import FileLayout, NoScanError, check_size, rosetta_plugin
from qem_dask.sources.stored import dense_strides
from qem_dask.storage.files import SourceFile
from qem_dask.util.fields import Json
from qem_dask.util.text import shape_text

_FILETIME_OF_1970 = 116_444_736e9  # Windows counts tenths of a microsecond from 1601
# By version: the file's version, the length of its tags, and its byte order.
_HEADERS = {3: struct.Struct(">III"), 4: struct.Struct(">IQI")}
_OTHER_TYPES = dict.fromkeys((8, 23), "an RGB image") | dict.fromkeys((5, 27, 28), "a Fourier transform")
_LONGEST_TAG = 2**16  # values; a longer array is passed over
_PIXEL_TIME = (calibration.DWELL_TIME, "ImageTags/SI/Acquisition/Pixel time (s)", "s")


def read_gatan(path: Path) -> FileLayout:
    """Read the layout of the scan in a DigitalMicrograph file, which may hold other images too."""
    file, library = SourceFile.at(path), rosetta_plugin("digitalmicrograph._api", path)
    with path.open("rb") as stream:
        images = [library.ImageObject(tags, stream) for tags in _image_tags(library, file, stream)]
    if not images:
        raise NoScanError(f"{path} holds tags, and no image. Pass a scan's file.")
    image = max(images, key=lambda each: (sum(size > 1 for size in each.shape), math.prod(each.shape)))
    tags, shape = image.imdict.to_dict(), image.shape
    if kind := _OTHER_TYPES.get(tags["ImageData"]["DataType"]):
        raise NoScanError(
            f"{path} holds {kind} of {shape_text(shape)}, which is no scan. Pass a scan's file."
        )
    fields, stored = dict(flattened(tags)), tags["ImageData"]["Data"]
    dtype = np.dtype(image.dtype).newbyteorder("<" if stored["endian"] == "little" else ">")
    if dtype.kind != "c" and math.prod(shape) * dtype.itemsize != stored["size_bytes"]:
        raise ValueError("its values do not fill its shape")
    sizes = (
        declared_scan([fields.get(f"ImageTags/{tag} {axis}") for axis in "YX"], "header", "its tags")
        for tag in ("SI Dimensions/Size", "4D STEM Tags/Scan shape")
    )
    axes, order = _axes_and_order(image, fields)
    mapped = _mapped_metadata(image, fields)
    labels = Labels(
        axes,
        order,
        scan=next(filter(None, sizes), None),
        recorded=settings_in(mapped) | quantities_in(fields, _PIXEL_TIME),
        acquired=_gatan_date(fields, mapped),
    )
    offset, strides = stored["offset"], dense_strides(shape, dtype.itemsize)
    return FileLayout("gatan-dm", file, offset, shape, strides, dtype, labels, fields)


def _axes_and_order(image: Any, fields: Json) -> tuple[list[Axis], str]:
    """Describe an image's axes, and give their order if the tags say it and no reciprocal unit does.

    Gatan's own scans have the detector's axes first, unless a tag says that they were swapped.
    """
    axes = [
        Axis("", str(unit), float(f"{scale:.7g}"), offset=float(f"{offset:.7g}"))
        for unit, scale, offset in zip(image.units, image.scales, image.offsets, strict=True)
    ]
    swapped = number_in(fields, "ImageTags/Meta Data/Data Order Swapped")
    is_scan = swapped is not None or fields.get("ImageTags/Meta Data/Format") == "Diffraction image"
    are_plain = all(kind_of(axis.unit) in (None, calibration.LENGTH) for axis in axes)
    if not (len(axes) == 4 and is_scan and are_plain):
        return axes, ""
    # A camera that was calibrated for images labels its pixels with a length, which is no step of a pattern.
    if swapped:
        return [*axes[:2], Axis(), Axis()], "y,x,ky,kx"
    return [Axis(), Axis(), *axes[2:]], "ky,kx,y,x"


def _mapped_metadata(image: Any, fields: Json) -> Json:
    """Apply RosettaSciIO's mapping to an image's tags, as HyperSpy would."""
    original = {f"ImageList.TagGroup0.{key.replace('/', '.')}": value for key, value in fields.items()}
    mapped = {}
    for key, (target, convert) in image.get_mapping().items():
        with suppress(KeyError, TypeError, ValueError):
            mapped[target.replace(".", "/")] = convert(original[key]) if convert else original[key]
    return mapped


def _gatan_date(fields: Json, mapped: Json) -> str | None:
    if ticks := number_in(fields, "ImageTags/DataBar/Acquisition Time (OS)"):
        return iso_date((ticks - _FILETIME_OF_1970) / 1e7)
    with suppress(KeyError, TypeError, ValueError):
        day = date.fromisoformat(mapped["General/date"])
        if day.day > 12 or day.day == day.month:  # it is written as the PC's locale likes, day or month first
            return iso_date(f"{day}T{mapped.get('General/time') or ''}".removesuffix("T"))
    return None


def _image_tags(library: Any, file: SourceFile, stream: BinaryIO) -> list[Json]:
    """Parse a file's tags, and return those of each image but the thumbnails."""
    start = stream.read(_HEADERS[4].size)
    versions = [version for version in _HEADERS if version.to_bytes(4, "big").startswith(start[:4])]
    if not versions:
        raise ValueError("it does not begin as a file of version 3 or 4 does")
    check_size(file, _HEADERS[4].size)
    header, reader = _HEADERS[versions[0]], _bounded_reader(library, file.size)(stream)
    try:
        reader.parse_file()
    except (ValueError, struct.error):
        check_size(file, header.size + header.unpack_from(start)[1])
        raise
    return reader.get_image_dictionaries() or []


def _bounded_reader(library: Any, size: int) -> Any:
    """Make a parser that raises ValueError if the tags claim more values than the file has bytes.

    RosettaSciIO trusts the sizes in the tags, and a wrong one can keep it busy for years.
    """

    class BoundedReader(library.DigitalMicrographReader):  # type: ignore[misc]
        room = size  # for elements: each takes a byte at least

        def spend(self, elements: int) -> None:
            self.room -= elements
            if elements < 0 or self.room < 0:
                raise ValueError("its tags claim more values than it has bytes")

        def read_array(self, size: int, enc_eltype: int, extra: Any = None, skip: bool = False) -> Any:
            self.spend(size)
            return super().read_array(size, enc_eltype, extra, skip or size > _LONGEST_TAG)

        def read_string(self, length: int, skip: bool = False) -> Any:
            self.spend(length)
            return super().read_string(length, skip)

    return BoundedReader

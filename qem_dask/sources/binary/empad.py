"""EMPAD: a .raw of float32 frames, and an .xml that describes the scan."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from qem_dask.errors import IncompleteSourceError
from qem_dask.format import calibration
from qem_dask.format.calibration import iso_date, measured, paired
from qem_dask.metadata.axes import Labels
from qem_dask.sources.binary.fields import (
    LARGEST_SIDECAR,
    declared_scan,
    flattened,
    quantities_in,
)
from qem_dask.sources.binary.layout import (
    FRAME_ORDER,
    FileLayout,
    NoScanError,
    check_size,
    rosetta_plugin,
)
from qem_dask.storage.files import SourceFile
from qem_dask.util.fields import Json

_NAME_WITH_SHAPE = re.compile(r".*_x(\d+)_y(\d+)\.raw", re.IGNORECASE)
_FRAME_SHAPE, _RECORD_BYTES = (128, 128), 130 * 128 * 4  # two more rows hold the readout's state
_MOST_UNCHECKED_FRAMES = 4096 * 4096


def read_empad(path: Path) -> FileLayout:
    """Read the layout of a .raw, given that file or its .xml.

    Without an .xml, the name of the .raw gives the scan shape.
    """
    metadata = path if path.suffix.lower() == ".xml" else empad_metadata_of(path)
    if metadata is None:
        if not (named := _NAME_WITH_SHAPE.fullmatch(path.name)):
            raise NoScanError(
                f"{path} does not say what it holds. For an EMPAD scan, put its .xml beside it. "
                "Read any other raw file in Python, and convert the array."
            )
        return _layout_of(
            path,
            Labels(
                order=FRAME_ORDER, scan=declared_scan([int(named[2]), int(named[1])], "header", "its name")
            ),
            {},
            [],
        )
    if not (raw := _raw_file_named_in(metadata)):
        raise NoScanError(f"{path} is not an EMPAD's metadata: it names no raw_file. Pass a scan's file.")
    if not raw.exists():
        raise IncompleteSourceError(f"{raw} is missing. Put it beside {metadata.name}.")
    _check_claimed_size(metadata, raw)
    (signal,) = rosetta_plugin("empad", path).file_reader(str(metadata), lazy=True)
    fields = dict(flattened(signal["original_metadata"]["root"]))
    axes = {axis["name"]: axis for axis in signal["axes"]}
    rows, columns = (axes.get(name, {"size": 1}) for name in ("scan_y", "scan_x"))
    steps = {
        path: measured(path, float(axis.get("scale", 0)), axis.get("units") or "", "its field of view")
        for path, axis in zip(calibration.SCAN_STEP, (rows, columns), strict=True)
    }
    about = {key.removeprefix("iom_measurements/").replace("/", "."): value for key, value in fields.items()}
    recorded = quantities_in(
        about,
        *((calibration.VOLTAGE, key, "V") for key in ("source.get_voltage", "high_voltage")),
        *(
            (calibration.CAMERA_LENGTH, key, "m")
            for key in ("optics.get_cameralength", "nominal_camera_length")
        ),
        *((path, "calibrated_diffraction_angle", "rad") for path in calibration.DETECTOR_STEP),
        (calibration.DWELL_TIME, "exposure_time", "ms"),
    )
    scan = None
    if "series_count" not in axes:
        scan = declared_scan([rows["size"], columns["size"]], "companion", metadata.name)
    labels = Labels(
        order=FRAME_ORDER,
        scan=scan,
        recorded=recorded | paired(steps),
        acquired=iso_date(about.get("timestamp.isoformat")),
    )
    return _layout_of(raw, labels, fields, [metadata])._replace(
        planned=axes.get("series_count", {}).get("size")
    )


def _check_claimed_size(metadata: Path, raw: Path) -> None:
    """Refuse an absurd size, for which RosettaSciIO would build a Dask graph without end."""
    tree = ElementTree.parse(metadata)
    named = _NAME_WITH_SHAPE.fullmatch(raw.name)
    sizes = [tree.findtext(tag) or "1" for tag in ("pix_x", "pix_y")]
    claims = ([tree.findtext("scan_parameters/series_count") or "1"], sizes, named.groups() if named else ())
    frames = max(math.prod(abs(int(size)) for size in claim) for claim in claims)
    if frames > _MOST_UNCHECKED_FRAMES:
        check_size(SourceFile.at(raw), frames * _RECORD_BYTES)


def empad_metadata_of(raw: Path) -> Path | None:
    """Find the .xml beside a .raw that names it."""
    found = [
        path
        for path in sorted(raw.parent.glob("[!.]*.[xX][mM][lL]"))
        if path.is_file() and _raw_file_named_in(path) == raw
    ]
    return found[0] if found else None


def _raw_file_named_in(metadata: Path) -> Path | None:
    """Return the .raw that an .xml names, or None for any other XML file.

    RosettaSciIO is not needed, so converting a folder works without it.
    """
    with suppress(OSError), metadata.open("rb") as file:
        if named := re.search(
            rb"""<raw_file\s[^>]*?\bfilename=(["'])([^/\\\0]+?)\1""", file.read(LARGEST_SIDECAR)
        ):
            return metadata.parent / os.fsdecode(named[2])
    return None


def _layout_of(raw: Path, labels: Labels, fields: Json, sidecars: list[Path]) -> FileLayout:
    file = SourceFile.at(raw)
    shape, strides = (-(-file.size // _RECORD_BYTES), *_FRAME_SHAPE), (_RECORD_BYTES, 512, 4)
    return FileLayout(
        "empad-raw", file, 0, shape, strides, np.dtype("<f4"), labels, fields, sidecars, records_from=0
    )

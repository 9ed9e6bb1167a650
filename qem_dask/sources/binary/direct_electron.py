"""The NAME_info.txt that Direct Electron's cameras write beside a NAME_movie.mrc."""

import re
from dataclasses import replace
from pathlib import Path

from qem_dask.format import calibration
from qem_dask.format.calibration import iso_date
from qem_dask.sources.binary.fields import declared_scan, number_in, quantities_in, read_settings
from qem_dask.sources.binary.layout import FileLayout
from qem_dask.storage.files import names_starting
from qem_dask.util.fields import Json

_CAMERA = (
    (calibration.VOLTAGE, "Instrument Accelerating Voltage (V)", "V"),
    (calibration.CAMERA_LENGTH, "Instrument Project Camera Length (centimeters)", "cm"),
    (calibration.DETECTOR_STEP[0], "Diffraction Pixel Size Y", "1/nm"),
    (calibration.DETECTOR_STEP[1], "Diffraction Pixel Size X", "1/nm"),
)
_SCAN = (
    (calibration.DWELL_TIME, "Scan - Dwell Time (microseconds)", "us"),
    (calibration.SCAN_STEP[0], "Specimen Pixel Size Y (nanometers)", "nm"),
    (calibration.SCAN_STEP[1], "Specimen Pixel Size X (nanometers)", "nm"),
)


def with_info_file(layout: FileLayout) -> FileLayout:
    """Add the scan shape, calibration and date from a movie's _info.txt, if it has one."""
    if not (info := _info_file_of(layout.file.path)):
        return layout
    settings = read_settings(info, "=")
    labels = replace(
        layout.labels,
        recorded=quantities_in(settings, *_CAMERA),
        acquired=iso_date(number_in(settings, "Timestamp (seconds since Epoch)")),
    )
    if _is_on(settings, "Scan - Enable"):
        area = "Scan - ROI " if _is_on(settings, "Scan - ROI Enable") else "Scan - "
        scan = declared_scan(
            [number_in(settings, f"{area}Size {axis}") for axis in "YX"], "companion", info.name
        )
        odd = [
            key for key in ("Scan - Type", f"{area}Type") if settings.get(key, "Raster").lower() != "raster"
        ]
        if not scan or scan.frames != layout.shape[0]:
            counts = ("Scan - Subsampling", "Scan - Camera Frames Per Point", "Autosave Movie Sum Count")
            odd += [key for key in counts if number_in(settings, key) not in (None, 1)]
        labels = replace(
            labels,
            scan=scan,
            unusual_scan=f"{info.name} says that {odd[0]!r} is {settings[odd[0]]!r}" if odd else None,
            recorded=labels.recorded | quantities_in(settings, *_SCAN),
        )
    return layout._replace(labels=labels, fields=layout.fields | settings, sidecars=[info])


def _is_on(settings: Json, key: str) -> bool:
    return settings.get(key, "").lower() in ("enable", "on", "true")


def _info_file_of(movie: Path) -> Path | None:
    """Find a movie's settings. A movie may have a number after the name that the two files share."""
    if not movie.stem.endswith("_movie"):
        return None
    name = movie.stem.removesuffix("_movie")
    own, common = (movie.with_name(f"{each}_info.txt") for each in (name, re.sub(r"_\d+$", "", name)))
    if own.is_file():
        return own
    # Settings that several movies share describe none of them alone.
    if not common.is_file():
        return None
    namesakes = names_starting(movie.parent, common.name.removesuffix("info.txt"))
    return common if [each for each in namesakes if "movie." in each] == [movie.name] else None

"""EMPAD and EMPAD2: a .raw of float32 frames, and an .xml that describes the scan.

RosettaSciIO's reader knows neither the EMPAD2 nor a .raw that a user has named, so it only parses the .xml.
"""

import json
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

import numpy as np

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.format import calibration
from qem_dask.format.calibration import Quantities, iso_date, measured, paired
from qem_dask.metadata.axes import Labels
from qem_dask.metadata.selection import Declared
from qem_dask.sources.binary.fields import (
    LARGEST_SIDECAR,
    declared_scan,
    file_beside,
    flattened,
    number_in,
    quantities_in,
)
from qem_dask.sources.binary.layout import FRAME_ORDER, FileLayout, NoScanError, rosetta_plugin
from qem_dask.storage.files import SourceFile, reusable
from qem_dask.util.fields import Json
from qem_dask.util.text import shape_text

_NAME_WITH_SHAPE = re.compile(r".*_x(\d+)_y(\d+)\.raw", re.IGNORECASE)
_SIDE = 128
_ROW_BYTES = 4 * _SIDE
# The bytes of a frame. The first generation adds two rows, which hold the readout's state.
_EMPAD, _EMPAD2 = (_SIDE + 2) * _ROW_BYTES, _SIDE * _ROW_BYTES
# In 65 frames of the wrong length, a row slides once through the whole frame.
_SAMPLE_FRAMES, _FEWEST_SAMPLE_FRAMES = 65, 16
_PLAIN_RATIO = 3  # of two contrasts. With noise alone it is 1, give or take 0.2
_PLAIN_SHARE = 0.25  # of the rows' variance, which may also come from frames of unequal brightness
_EXPONENT_BITS = 0x7F800000
_OTHER_RAW = "Read any other raw file in Python, and convert the array."
_MICROSCOPE = "iom_measurements/"
_SETTINGS = (
    *(
        (calibration.VOLTAGE, _MICROSCOPE + key, "V")
        for key in ("source/get_voltage", "high_voltage", "ColumnSourceHighVoltage")
    ),
    *(
        (calibration.CAMERA_LENGTH, _MICROSCOPE + key, "m")
        for key in (
            "optics/get_cameralength",
            "nominal_camera_length",
            "ColumnOpticsGetCameraLengthNominalCameraLength",
        )
    ),
    *((path, _MICROSCOPE + "calibrated_diffraction_angle", "rad") for path in calibration.DETECTOR_STEP),
    (calibration.DWELL_TIME, "exposure_time", "ms"),
    (calibration.DWELL_TIME, "scan/exposure_time", "s"),
)


def read_empad(path: Path) -> FileLayout:
    """Read the layout of a .raw, given that file or its .xml.

    Without an .xml, the name of the .raw gives the scan shape.
    """
    if metadata := path if path.suffix.lower() == ".xml" else empad_metadata_of(path):
        return _described_layout(metadata)
    if not (scan := _scan_in_name(path.name, "header", "its name")):
        raise SourceError(
            f"{path} does not say what it holds. For an EMPAD scan, put its .xml beside it. {_OTHER_RAW}"
        )
    file = SourceFile.at(path)
    return _layout(file, _frame_bytes(file, scan.frames, None), Labels(order=FRAME_ORDER, scan=scan), {}, [])


def empad_metadata_of(raw: Path) -> Path | None:
    """Find the .xml beside a .raw that describes it."""
    return _metadata_by_raw_file(raw.parent).get(raw)


@reusable
def _metadata_by_raw_file(folder: Path) -> dict[Path, Path | None]:
    """Map each .raw of a folder to the first .xml that describes it, if any does."""
    candidates = filter(Path.is_file, sorted(folder.glob("[!.]*.[xX][mM][lL]"), reverse=True))
    described = {raw: path for path in candidates if (raw := _raw_file_of(path))}
    return dict.fromkeys(folder.glob("*.[rR][aA][wW]")) | described


def _raw_file_of(metadata: Path) -> Path | None:
    """Return the .raw that an .xml names or, if both were renamed, its namesake. None for other XML files."""
    if not (name := _raw_name_in(metadata)):
        return None
    named = metadata.parent / name
    return named if named.exists() else next(iter(file_beside(metadata, ".raw")), named)


def _raw_name_in(metadata: Path) -> str | None:
    """Read the name of the .raw. RosettaSciIO is not needed, so converting a folder works without it."""
    with suppress(OSError, ValueError, LookupError, ElementTree.ParseError), metadata.open("rb") as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag in ("raw_file", "rawfile"):
                return PureWindowsPath(
                    (element.get("filename") or element.findtext("filename", "")).strip()
                ).name
            if file.tell() > LARGEST_SIDECAR:
                break
    return None


def _described_layout(metadata: Path) -> FileLayout:
    if not (raw := _raw_file_of(metadata)):
        raise NoScanError(f"{metadata} is not an EMPAD's metadata: it names no raw_file. Pass a scan's file.")
    if not raw.exists():
        raise IncompleteSourceError(f"{raw} is missing. Put it beside {metadata.name}.")
    file, root = SourceFile.at(raw), ElementTree.parse(metadata).getroot()
    parsed = rosetta_plugin("utils.xml", metadata).convert_xml_to_dict(root)
    fields = dict(flattened(parsed.to_dict()[root.tag]))
    planned = int(number_in(fields, "scan_parameters/series_count") or 0) or None
    scan, doubt = (None, None) if planned else _scan_in(metadata, root, file)
    labels = Labels(
        order=FRAME_ORDER,
        scan=scan,
        unusual_scan=doubt,
        recorded=quantities_in(fields, *_SETTINGS) | (_scan_steps(fields, scan) if scan else {}),
        acquired=iso_date(fields.get("timestamp/isoformat")),
    )
    frames = scan.frames if scan else planned
    frame_bytes = _frame_bytes(file, file.size // _EMPAD if doubt else frames, root)  # a search scan's
    return _layout(file, frame_bytes, labels, fields, [metadata])._replace(planned=planned)


def _scan_in_name(name: str, origin: str, where: str) -> Declared | None:
    named = _NAME_WITH_SHAPE.fullmatch(name)
    return declared_scan([int(named[2]), int(named[1])], origin, where) if named else None


def _scan_in(
    metadata: Path, root: ElementTree.Element, raw: SourceFile
) -> tuple[Declared | None, str | None]:
    """Read the scan shape from an .xml. Also returns a reason to doubt the shape, if there is one."""

    def shape_at(stem: str) -> Declared | None:
        sizes = {axis: root.findtext(stem + axis) for axis in "yx"}
        return declared_scan([number_in(sizes, axis) for axis in sizes], "companion", metadata.name)

    if scan := shape_at("pix_") or _scan_in_name(_raw_name_in(metadata) or "", "companion", metadata.name):
        return scan, None
    # The settings of both modes are listed, and nothing says which was used.
    acquire, search = (
        shape_at(f"scan_parameters[@mode='{mode}']/scan_resolution_") for mode in ("acquire", "search")
    )
    if not (acquire and search and search.frames != acquire.frames and raw.size == search.frames * _EMPAD):
        return acquire, None
    if search.frames > acquire.frames:
        return search, None
    return acquire, (
        f"{metadata.name} gives {shape_text(search.raster)} for searching, which the frames fill, and "
        f"{shape_text(acquire.raster)} for acquiring, of which they may be the start"
    )


def _scan_steps(fields: Json, scan: Declared) -> Quantities:
    """Divide the field of view among the positions, as RosettaSciIO does."""
    width, factor = (
        number_in(fields, f"{_MICROSCOPE}full_scan_field_of_view/{key}") for key in ("x", "scale_factor")
    )
    steps = [width / factor / max(scan.raster)] * 2 if width and factor else []
    with suppress(KeyError, TypeError, ValueError):  # older software lists the lengths of both axes
        lengths = json.loads(fields[_MICROSCOPE + "optics/get_full_scan_field_of_view"])
        steps = [length / size for length, size in zip(lengths, scan.raster, strict=True)]
    found = zip(calibration.SCAN_STEP, steps, strict=False)
    return paired({path: measured(path, step, "m", "its field of view") for path, step in found})


def _frame_bytes(raw: SourceFile, frames: int | None, root: ElementTree.Element | None) -> int:
    """Tell the two generations apart: by the values, the .xml, or the size of whole scans of `frames`.

    Frames of the wrong generation would slide by two rows each, so a file that could be either is refused.
    Whole frames prove nothing, since a file may be cut anywhere.
    """
    tags = set() if root is None else {element.tag for element in root}
    shown = _frame_bytes_shown(raw)
    exact = next((each for each in (_EMPAD, _EMPAD2) if frames and raw.size == frames * each), None)
    if "rawfile" in tags:
        return shown or exact or _EMPAD2
    if tags & {"pix_x", "camserver_parameters"}:
        if (shown or exact) == _EMPAD2:
            raise SourceError(
                f"{raw.path} looks like an EMPAD2 scan, but its .xml is a first-generation EMPAD's. "
                "Put its own .xml beside it, or compare its size with that of the file that was recorded."
            )
        return _EMPAD
    repeated = [each for each in (_EMPAD, _EMPAD2) if frames and not raw.size % (frames * each)]
    if found := shown or exact or (len(repeated) == 1 and repeated[0]):
        return found
    raise SourceError(
        f"{raw.path} is of no kind that qem_dask can tell: its {raw.size:,} bytes are not a whole scan of an "
        f"EMPAD or an EMPAD2. Check that it was copied whole, with the detector's own .xml. {_OTHER_RAW}"
    )


def _frame_bytes_shown(raw: SourceFile) -> int | None:
    """Find after how many bytes the bright and dark rows repeat. Returns None unless that is plain.

    The rows are averaged over frames of either length. With the wrong length, their contrast is smeared out.
    Rows count by their rank, since the first generation's two extra rows may hold any bits.
    """
    with raw.path.open("rb") as stream:
        start = stream.read(_SAMPLE_FRAMES * _EMPAD)
    if len(start) < _FEWEST_SAMPLE_FRAMES * _EMPAD:
        return None
    rows = np.frombuffer(start, "<f4", len(start) // _ROW_BYTES * _SIDE).reshape(-1, _SIDE)
    with np.errstate(all="ignore"):
        ranks = np.unique(rows.sum(axis=1), return_inverse=True)[1]

    def contrast(frame_bytes: int) -> float:
        length = frame_bytes // _ROW_BYTES
        return float(ranks[: ranks.size // length * length].reshape(-1, length).mean(axis=0).var())

    first, second = contrast(_EMPAD), contrast(_EMPAD2)
    if max(first, second) <= max(_PLAIN_RATIO * min(first, second), _PLAIN_SHARE * ranks.var()):
        return None
    return _EMPAD if first > second else _EMPAD2


def _check_floats(raw: SourceFile) -> None:
    """Refuse a file of integers. Taken as floats, most of them would have no exponent."""
    with raw.path.open("rb") as stream:
        start = stream.read(_EMPAD2)
    words = np.frombuffer(start, "<u4", len(start) // 4)
    if 2 * np.count_nonzero(words & _EXPONENT_BITS) < np.count_nonzero(words):
        raise SourceError(
            f"{raw.path} holds integers, such as an EMPAD2's words before calibration, which are no counts. "
            f"Export it as float32 with the detector's software. {_OTHER_RAW}"
        )


def _layout(
    raw: SourceFile, frame_bytes: int, labels: Labels, fields: Json, sidecars: list[Path]
) -> FileLayout:
    if frame_bytes == _EMPAD2:
        _check_floats(raw)
    name = "empad-raw" if frame_bytes == _EMPAD else "empad2-raw"
    shape, strides = (-(-raw.size // frame_bytes), _SIDE, _SIDE), (frame_bytes, _ROW_BYTES, 4)
    return FileLayout(name, raw, 0, shape, strides, np.dtype("<f4"), labels, fields, sidecars, records_from=0)

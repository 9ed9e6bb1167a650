"""One function for each format, from a path to where its frames lie and what it says about them."""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.format import calibration
from qem_dask.format.calibration import Quantities, paired
from qem_dask.metadata.axes import Axis, Labels
from qem_dask.metadata.conventions import iso_date, settings_in
from qem_dask.metadata.selection import Declared, as_raster
from qem_dask.metadata.units import measured
from qem_dask.sources.binary.gatan_tags import check_tags
from qem_dask.sources.binary.layout import Layout, NoScanError, check_size, flattened, rosetta
from qem_dask.sources.stored import StridedArray, dense_strides
from qem_dask.storage.files import SourceFile
from qem_dask.util.fields import Json
from qem_dask.util.text import shape_text

_FRAMES = "frame,ky,kx"
_LARGEST_SIDECAR = 2**20
# RosettaSciIO describes the values as a Dask array, whose graph would grow with what a header claims.
_UNREAD = {"lazy": True, "chunks": -1}


def _number(fields: Json, key: str) -> float | None:
    with suppress(KeyError, TypeError, ValueError):
        return value if math.isfinite(value := float(fields[key])) else None
    return None


def _recorded(fields: Json, *places: tuple[str, str, str]) -> Quantities:
    """Each place is a quantity, a key and a unit. The last one that has a value counts."""
    found = ((path, measured(path, _number(fields, key), unit, key)) for path, key, unit in places)
    return paired({path: value for path, value in found if value})


def _scan(sizes: list[Any], origin: str, where: str) -> Declared | None:
    raster = as_raster(sizes)
    return Declared(raster, origin, where) if raster else None


def _settings_file(path: Path, separator: str) -> Json:
    with path.open(errors="backslashreplace", encoding="utf-8-sig") as file:
        pairs = [line.partition(separator) for line in file.read(_LARGEST_SIDECAR).splitlines()]
    return {key.strip(" :"): value.strip() for key, found, value in pairs if found and value.strip()}


def _beside(path: Path, *endings: str) -> list[Path]:
    return [other for other in map(path.with_suffix, endings) if os.path.isfile(other)][:1]


# Merlin

_MERLIN_MARK, _MERLIN_DIGITS = b"MQ1,", 6
_SHORTEST_MERLIN_HEADER = 384


def merlin(path: Path) -> Layout:
    if path.suffix.lower() == ".hdr":
        if not (frames := _beside(path, ".mib", ".MIB")):
            raise NoScanError(f"{path} has no .mib beside it. Pass the file that holds the frames.")
        return merlin(frames[0])
    file, library = SourceFile.at(path), rosetta("quantumdetector", path)
    _check_merlin_start(file)
    try:
        values, headers = library.load_mib_data(str(path), mmap_mode="r", return_headers=True)
    except NotImplementedError:
        raise SourceError(
            f"{path} is in Merlin's raw mode, which RosettaSciIO cannot read. "
            "Keep it, or read it with LiberTEM and convert the array from Python."
        ) from None
    if values.dtype.kind != "u" or not headers[0].startswith(_MERLIN_MARK):
        raise ValueError("its first frame's header gives no type that is known")
    sidecars = _beside(path, ".hdr", ".HDR")
    fields = _settings_file(sidecars[0], "\t") if sidecars else {}
    fields["first frame header"] = headers[0].decode(errors="backslashreplace").strip("\0 ")
    fields["exposure"] = library.parse_exposures(headers[:1], max_index=1)[0]
    planned = int(_number(fields, "Frames in Acquisition (Number)") or 0)
    scan, unusual = (
        _merlin_scan(fields, planned, path) or _scan_by_pauses(library, headers, planned or len(values)),
        None,
    )
    # The frames of an aborted scan do not show how long its rows are.
    if scan and max(scan.frames, len(values)) < planned:
        positions = shape_text(scan.raster)
        unusual = f"{scan.where} plans {planned:,} frames for {positions} positions, so rows may be longer"
    labels = Labels(
        order=_FRAMES,
        scan=scan,
        unusual_scan=unusual,
        recorded=_recorded(fields, (calibration.DWELL_TIME, "exposure", "ms")),
        acquired=iso_date(library.parse_timestamps(headers[:1], max_index=1)[0]),
    )
    record, row, value = values.strides
    last_row = headers.itemsize + (values.shape[1] - 1) * row  # Merlin stores the bottom row first
    return Layout(
        *("merlin-mib", file, last_row, values.shape, (record, -row, value), values.dtype, labels, fields),
        *(sidecars, planned or None, 0, _check_merlin_numbers),
    )


def _check_merlin_start(file: SourceFile) -> None:
    """Refuse a file that ends within its first frame, in which RosettaSciIO finds no header."""
    with file.path.open("rb") as stream:
        start = stream.read(_SHORTEST_MERLIN_HEADER)
    if _MERLIN_MARK.startswith(start[: len(_MERLIN_MARK)]):
        check_size(file, _SHORTEST_MERLIN_HEADER)
        if sizes := re.match(rb"MQ1,\d+,(\d+),\d+,(\d+),(\d+),U(\d+)", start):
            header, width, height, bits = map(int, sizes.groups())
            check_size(file, header + width * height * bits // 8)


def _check_merlin_numbers(array: StridedArray, frames: range) -> None:
    """Each header has a mark and the next number. Numbers may start again, or be left blank throughout."""
    first, width = max(frames.start - 1, 0), len(_MERLIN_MARK) + _MERLIN_DIGITS
    starts = np.empty((frames.stop - first, width), np.uint8)
    headers = StridedArray(array.file, 0, (array.shape[0], width), (array.strides[0], 1), starts.dtype)
    headers.read((slice(first, frames.stop), slice(0, width)), starts)
    text, previous = starts.tobytes(), None
    for frame, at in enumerate(range(0, len(text), width), first):
        mark, digits = text[at : at + len(_MERLIN_MARK)], text[at + len(_MERLIN_MARK) : at + width]
        number = int(digits) if digits.isdigit() else None
        if mark != _MERLIN_MARK or number is None:
            problem = "has no header"
        elif previous is not None and number > 1 and number != previous + 1:
            problem = f"has the number {number}, after {previous}"
        else:
            previous = number
            continue
        raise SourceError(
            f"{array.file.path} is damaged: its frame {frame} {problem}. "
            "Copy it again from where it was recorded."
        )


def _merlin_scan(fields: Json, planned: int, path: Path) -> Declared | None:
    rows, columns, line = (_number(fields, key) for key in ("ScanY", "ScanX", "Frames per Trigger (Number)"))
    if scan := _scan([rows, columns], "companion", f"{path.stem}.hdr"):
        return scan if 1 not in (scan.frames, planned) else None
    is_line = line and 1 < line < planned and not planned % line
    return _scan([planned // line, line], "companion", f"{path.stem}.hdr") if line and is_line else None


def _scan_by_pauses(library: Any, headers: Any, frames: int) -> Declared | None:
    """With a trigger for each position, only the flyback shows where a row ends."""
    try:
        timestamps = library.parse_timestamps(headers)
    except (IndexError, ValueError):  # reading that frame will say what is wrong with it
        return None
    waits = np.diff(
        np.array([each.removesuffix("Z") for each in timestamps], "datetime64[ns]").astype(np.int64)
    )
    if (
        waits.size < 3 or (longest := waits.max() - (usual := np.median(waits))) < 1000
    ):  # ns; above the jitter
        return None
    ends = np.flatnonzero(waits > usual + longest / 2) + 1
    width = int(ends[1] - ends[0] if ends.size > 1 else ends[0])
    # The flyback's own frame may come first in each row.
    is_regular = ends[0] in (1, width) and np.array_equal(ends, np.arange(ends[0], len(timestamps), width))
    if not is_regular or width < 2 or frames % width:
        return None
    return _scan([frames // width, width], "timestamps", "the timing of its frames")


# EMPAD

_EMPAD_NAME = re.compile(r".*_x(\d+)_y(\d+)\.raw", re.IGNORECASE)
_EMPAD_FRAME, _EMPAD_RECORD_BYTES = (128, 128), 130 * 128 * 4  # two more rows hold the readout's state
_MOST_EMPAD_FRAMES_ON_TRUST = 4096 * 4096


def empad(path: Path) -> Layout:
    metadata = path if path.suffix.lower() == ".xml" else empad_metadata_of(path)
    if metadata is None:
        if not (named := _EMPAD_NAME.fullmatch(path.name)):
            raise NoScanError(
                f"{path} does not say what it holds. For an EMPAD scan, put its .xml beside it. "
                "Read any other raw file in Python, and convert the array."
            )
        return _empad_layout(
            path,
            Labels(order=_FRAMES, scan=_scan([int(named[2]), int(named[1])], "header", "its name")),
            {},
            [],
        )
    if not (raw := _raw_file_named_in(metadata)):
        raise NoScanError(f"{path} is not an EMPAD's metadata: it names no raw_file. Pass a scan's file.")
    if not raw.exists():
        raise IncompleteSourceError(f"{raw} is missing. Put it beside {metadata.name}.")
    _check_empad_claim(metadata, raw)
    (signal,) = rosetta("empad", path).file_reader(str(metadata), lazy=True)
    fields, axes = (
        dict(flattened(signal["original_metadata"]["root"])),
        {a["name"]: a for a in signal["axes"]},
    )
    rows, columns = (axes.get(name, {"size": 1}) for name in ("scan_y", "scan_x"))
    steps = {
        path: measured(path, float(axis.get("scale", 0)), axis.get("units") or "", "its field of view")
        for path, axis in zip(calibration.SCAN_STEP, (rows, columns), strict=True)
    }
    about = {key.removeprefix("iom_measurements/").replace("/", "."): value for key, value in fields.items()}
    recorded = _recorded(
        about,
        *((calibration.VOLTAGE, key, "V") for key in ("source.get_voltage", "high_voltage")),
        *(
            (calibration.CAMERA_LENGTH, key, "m")
            for key in ("optics.get_cameralength", "nominal_camera_length")
        ),
        *((path, "calibrated_diffraction_angle", "rad") for path in calibration.DETECTOR_STEP),
        (calibration.DWELL_TIME, "exposure_time", "ms"),
    )
    labels = Labels(
        order=_FRAMES,
        scan=None
        if "series_count" in axes
        else _scan([rows["size"], columns["size"]], "companion", metadata.name),
        recorded=recorded | paired(steps),
        acquired=iso_date(about.get("timestamp.isoformat")),
    )
    return _empad_layout(raw, labels, fields, [metadata])._replace(
        planned=axes.get("series_count", {}).get("size")
    )


def _check_empad_claim(metadata: Path, raw: Path) -> None:
    """Refuse an absurd size, for which RosettaSciIO would build a Dask graph without end."""
    tree = ElementTree.parse(metadata)
    named = _EMPAD_NAME.fullmatch(raw.name)
    sizes = [tree.findtext(tag) or "1" for tag in ("pix_x", "pix_y")]
    claims = ([tree.findtext("scan_parameters/series_count") or "1"], sizes, named.groups() if named else ())
    frames = max(math.prod(abs(int(size)) for size in claim) for claim in claims)
    if frames > _MOST_EMPAD_FRAMES_ON_TRUST:
        check_size(SourceFile.at(raw), frames * _EMPAD_RECORD_BYTES)


def empad_metadata_of(raw: Path) -> Path | None:
    found = [
        path
        for path in sorted(raw.parent.glob("[!.]*.[xX][mM][lL]"))
        if path.is_file() and _raw_file_named_in(path) == raw
    ]
    return found[0] if found else None


def _raw_file_named_in(metadata: Path) -> Path | None:
    """Without the library, so that a folder run can tell other XML files apart."""
    with suppress(OSError), metadata.open("rb") as file:
        if named := re.search(
            rb"""<raw_file\s[^>]*?\bfilename=(["'])([^/\\\0]+?)\1""", file.read(_LARGEST_SIDECAR)
        ):
            return metadata.parent / os.fsdecode(named[2])
    return None


def _empad_layout(raw: Path, labels: Labels, fields: Json, sidecars: list[Path]) -> Layout:
    file = SourceFile.at(raw)
    shape, strides = (-(-file.size // _EMPAD_RECORD_BYTES), *_EMPAD_FRAME), (_EMPAD_RECORD_BYTES, 512, 4)
    return Layout(
        "empad-raw", file, 0, shape, strides, np.dtype("<f4"), labels, fields, sidecars, records_from=0
    )


# Gatan

_FILETIME_OF_1970 = 116_444_736e9  # Windows counts tenths of a microsecond from 1601


def digital_micrograph(path: Path) -> Layout:
    file = SourceFile.at(path)
    check_tags(file)
    signals = rosetta("digitalmicrograph", path).file_reader(str(path), **_UNREAD)
    signal = max(signals, key=lambda each: each["data"].size)
    image = signal["original_metadata"]["ImageList"]["TagGroup0"]
    fields, stored, shape = dict(flattened(image)), image["ImageData"]["Data"], signal["data"].shape
    dtype = signal["data"].dtype.newbyteorder("<" if stored["endian"] == "little" else ">")
    if dtype.kind != "c" and math.prod(shape) * dtype.itemsize != stored["size_bytes"]:
        raise ValueError("its values do not fill its shape")
    # Gatan's own scans have the detector's axes first, unless a tag says that they were swapped.
    is_scan = len(shape) == 4 and fields.get("ImageTags/Meta Data/Format") == "Diffraction image"
    is_swapped = bool(fields.get("ImageTags/Meta Data/Data Order Swapped"))
    axes = [
        Axis(
            "",
            axis["units"],
            float(f"{axis['scale']:.7g}"),
            (index < 2) == is_swapped if is_scan else None,
        )
        for index, axis in enumerate(signal["axes"])
    ]
    sizes = (
        _scan([fields.get(f"ImageTags/{tag} {axis}") for axis in "YX"], "header", "its tags")
        for tag in ("SI Dimensions/Size", "4D STEM Tags/Scan shape")
    )
    mapped = _mapped_metadata(signal)
    labels = Labels(
        axes,
        scan=next(filter(None, sizes), None),
        recorded=settings_in(mapped),
        acquired=_gatan_date(fields, mapped),
    )
    offset, strides = stored["offset"], dense_strides(shape, dtype.itemsize)
    return Layout("gatan-dm", file, offset, shape, strides, dtype, labels, fields)


def _mapped_metadata(signal: Json) -> Json:
    """What HyperSpy would make of a reader's `mapping`."""
    original = {key.replace("/", "."): value for key, value in flattened(signal["original_metadata"])}
    mapped = {}
    for key, (target, convert) in signal["mapping"].items():
        with suppress(KeyError, TypeError, ValueError):
            mapped[target.replace(".", "/")] = convert(original[key]) if convert else original[key]
    return mapped


def _gatan_date(fields: Json, mapped: Json) -> str | None:
    if ticks := _number(fields, "ImageTags/DataBar/Acquisition Time (OS)"):
        return iso_date((ticks - _FILETIME_OF_1970) / 1e7)
    with suppress(KeyError, TypeError, ValueError):
        day = date.fromisoformat(mapped["General/date"])
        if day.day > 12 or day.day == day.month:  # it is written as the PC's locale likes, day or month first
            return iso_date(f"{day}T{mapped.get('General/time') or ''}".removesuffix("T"))
    return None


# MRC

_MRC_HEADER_BYTES, _MRC_STAMP, _MRC_VERSION = 1024, 212, slice(108, 112)
_VOLUME_STACKS = range(401, 631)


def mrc(path: Path) -> Layout:
    file = SourceFile.at(path)
    with path.open("rb") as stream:
        start = stream.read(_MRC_HEADER_BYTES)
    check_size(file, _MRC_HEADER_BYTES)
    order = ">" if start[_MRC_STAMP : _MRC_STAMP + 2] == b"\x11\x11" else "<"
    (signal,) = rosetta("mrc", path).file_reader(str(path), endianness=order, metadata_file=None, **_UNREAD)
    fields = dict(flattened(signal["original_metadata"]["std_header"]))
    shape, dtype = (fields["NZ"], fields["NY"], fields["NX"]), signal["data"].dtype.newbyteorder(order)
    # Bytes have had a sign since the standard of 2014.
    if dtype == np.uint8 and 20140 <= np.frombuffer(start[_MRC_VERSION], f"{order}u4")[0] < 30000:
        dtype = np.dtype(np.int8)
    is_4d = (
        fields["ISPG"] + fields["NSYMBT"] in _VOLUME_STACKS and fields["MZ"] and not shape[0] % fields["MZ"]
    )
    scan = _scan([shape[0] // fields["MZ"], fields["MZ"]], "header", "its header") if is_4d else None
    labels, sidecars = Labels(order=_FRAMES, scan=scan), []
    if path.stem.endswith("_movie"):
        sidecars = _beside(path.with_name(path.stem.removesuffix("movie") + "info.txt"), ".txt")
    if sidecars:
        fields |= _settings_file(sidecars[0], "=")
        labels = _direct_electron_labels(fields, sidecars[0].name, scan)
    offset, strides = _MRC_HEADER_BYTES + fields["NEXT"], dense_strides(shape, dtype.itemsize)
    return Layout("mrc", file, offset, shape, strides, dtype, labels, fields, sidecars)


def _direct_electron_labels(fields: Json, name: str, scan: Declared | None) -> Labels:
    size = "Scan - ROI Size" if fields.get("Scan - ROI Enable") == "Enable" else "Scan - Size"
    is_scan, pattern = fields.get("Scan - Enable") == "Enable", fields.get("Scan - Type", "Raster")
    steps = (f"Specimen Pixel Size {axis} (nanometers)" for axis in "YX")
    return Labels(
        order=_FRAMES,
        scan=_scan([_number(fields, f"{size} {axis}") for axis in "YX"], "companion", name)
        if is_scan
        else scan,
        unusual_scan=f"{name} says that the scan is {pattern!r}" if is_scan and pattern != "Raster" else None,
        recorded=_recorded(
            fields,
            (calibration.CAMERA_LENGTH, "Instrument Project Camera Length (centimeters)", "cm"),
            *((path, key, "nm") for path, key in zip(calibration.SCAN_STEP, steps, strict=True) if is_scan),
        ),
        acquired=iso_date(_number(fields, "Timestamp (seconds since Epoch)")),
    )


# NanoMegas

_BLOCK_MARK, _BLOCK_HEADER_BYTES, _BLOCK_LEAD_BYTES = b"IMGBLO", 240, 6
_BLOCK_NOTE_END = slice(8, 12)  # the field that says where the header's note ends


def blockfile(path: Path) -> Layout:
    file, library = SourceFile.at(path), rosetta("blockfile", path)
    with path.open("rb") as stream:
        header = stream.read(_BLOCK_HEADER_BYTES)
    if not _BLOCK_MARK.startswith(header[: len(_BLOCK_MARK)]):
        raise ValueError("it does not begin with IMGBLO")
    check_size(file, max(_BLOCK_HEADER_BYTES, int.from_bytes(header[_BLOCK_NOTE_END], "little")))
    (signal,) = library.file_reader(str(path), **_UNREAD)
    fields, general = (
        dict(flattened(signal["original_metadata"]["blockfile_header"])),
        signal["metadata"]["General"],
    )
    side, start = fields["DP_SZ"], fields["Data_offset_2"]
    recorded = _recorded(
        fields | {"Camera_length": fields["Camera_length"] / 10},
        (calibration.VOLTAGE, "Beam_energy", "V"),
        (calibration.CAMERA_LENGTH, "Camera_length", "mm"),
        *((path, key, "nm") for path, key in zip(calibration.SCAN_STEP, ("SY", "SX"), strict=True)),
    )
    labels = Labels(
        order=_FRAMES,
        scan=_scan([fields["NY"], fields["NX"]], "header", "its header"),
        recorded=recorded,
        acquired=iso_date(f"{general['date']}T{general['time']}") if fields["Acquisition_time"] else None,
    )
    shape, strides = (fields["NY"] * fields["NX"], side, side), (_BLOCK_LEAD_BYTES + side * side, side, 1)
    return Layout(
        "blockfile", file, start + _BLOCK_LEAD_BYTES, shape, strides, np.dtype(np.uint8), labels, fields
    )


# NumPy


def npy(path: Path) -> Layout:
    file, library = SourceFile.at(path), np.lib.format
    with path.open("rb") as stream:
        if library.MAGIC_PREFIX.startswith(stream.read(len(library.MAGIC_PREFIX))):
            check_size(file, library.MAGIC_LEN)
        stream.seek(0)
        is_first = library.read_magic(stream) == (1, 0)
        header_bytes = int.from_bytes(stream.read(2 if is_first else 4), "little")
        check_size(file, stream.tell() + header_bytes)
        stream.seek(library.MAGIC_LEN)
        shape, is_fortran, dtype = (
            library.read_array_header_1_0 if is_first else library.read_array_header_2_0
        )(stream)
        offset = stream.tell()
    strides = (
        dense_strides(shape[::-1], dtype.itemsize)[::-1]
        if is_fortran
        else dense_strides(shape, dtype.itemsize)
    )
    return Layout("npy", file, offset, shape, strides, dtype, Labels(), {})


READERS: dict[str, Callable[[Path], Layout]] = {
    **dict.fromkeys((".mib", ".hdr"), merlin),
    **dict.fromkeys((".xml", ".raw"), empad),
    **dict.fromkeys((".dm3", ".dm4"), digital_micrograph),
    **dict.fromkeys((".mrc", ".mrcs"), mrc),
    ".blo": blockfile,
    ".npy": npy,
}

"""What a user may say about a source, and deciding its scan shape, which a Dectris master does not record."""

import math
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from qem_dask.codecs.base import LONGEST_AXIS
from qem_dask.codecs.lanes import TYPED_LANES
from qem_dask.errors import IncompleteSourceError, MismatchError, SourceError, UsageError, damaged
from qem_dask.format import calibration
from qem_dask.format.calibration import Measured, Quantities
from qem_dask.format.envelope import Origin, unpack_mask
from qem_dask.format.header import Header
from qem_dask.metadata.packing import Packing, packing_in
from qem_dask.storage.files import PathLike, as_path
from qem_dask.util.fields import Json, is_positive
from qem_dask.util.memory import Mask
from qem_dask.util.text import listed, reason, shape_text

ScanShapeLike = str | tuple[int, int] | list[int]
PairLike = float | str | tuple[float, float] | list[float]
AxesLike = str | Sequence[str]
Raster = tuple[int, int]
GIVEN, GUESSED = "user", "guess"  # where a scan shape, or an order of axes, came from
AS_STORED = "as stored"  # the order of the axes in every copy that records none
MOST_PIXELS = 4500 * 4500
# 8192x8192 positions: the list of chunks then fills most of the largest header.
MOST_FRAMES = 2**26
_MOST_SUGGESTIONS = 8
_ABORTED_HINT = "If the run was aborted, convert --allow-incomplete keeps its whole scan rows."


class Reading(NamedTuple):
    """How stored numbers become a scan's values, apart from the order of the axes."""

    reversed_axes: tuple[str, ...] = ()  # of y, x, ky and kx, those whose coordinates fall
    packing: Packing | None = None

    def records(self) -> dict[str, Json]:
        """Return the details of each `processing` record that declares it, by operation."""
        records: dict[str, Json] = {}
        if self.reversed_axes:
            records["axis_reversal"] = {"axes": list(self.reversed_axes)}
        if self.packing:
            scale, offset, missing = self.packing
            records["value_unpacking"] = {
                "scale_factor": scale,
                "add_offset": offset,
                "missing_value": list(missing),
            }
        return records

    @classmethod
    def declared_in(cls, processing: list[Json]) -> "Reading":
        records = {record["operation"]: record for record in processing}
        axes = records.get("axis_reversal", {}).get("axes", ())
        return cls(tuple(map(str, axes)), packing_in(records.get("value_unpacking", {})))


@dataclass(frozen=True)
class Selection:
    """Which frames of a source to take, and how to arrange them."""

    scan_shape: tuple[int, int] | None = None
    dataset: str | None = None
    channel: str | int | None = None
    allow_incomplete: bool = False
    mask: PathLike | ArrayLike | None = None  # more flagged pixels
    is_recorded: bool = False  # by a copy's header, not asked for by anyone
    axes: str | None = None
    only_if_unrecorded: bool = False  # as in a folder: the scan shape and the axes yield to a source's own
    # A copy's header may hand on what nobody chose.
    scan_shape_from: str = GIVEN
    axes_from: str = GIVEN
    reading: Reading | None = None  # by default, as the source says
    checks_guess: bool = True  # against a sample of the frames
    needs_calibration: bool = True  # comparing counts does not, so a faulty dataset.yaml need not stop it
    skip_frames: int = 0  # strays before the scan. A reader that can skip them sets this back to 0
    repeat: int | None = None  # of frames that fill the scan shape several times
    # One of several scans is opened as a part of their series. If none is chosen, that is the first.
    as_series: bool = False

    @property
    def chooses_frames(self) -> bool:
        choices = (self.scan_shape, self.dataset, self.channel, self.mask, self.axes)
        return self.skip_frames > 0 or any(choice is not None for choice in choices)

    def may_repeat(self, own: "Declared | None", frames: int) -> bool:
        """Tell whether `frames` that fill the scan shape several times are a series.

        They are not if the source's `own` shape takes them all in rows of another length, nor if a copy of
        one whole scan is being compared with a source that has grown.
        """
        if self.is_recorded:
            return self.repeat is not None
        declared = self.declared_shape(own)
        return not (own and declared and own.frames >= frames and own.raster[1] != declared.raster[1])

    def declared_shape(self, own: "Declared | None") -> "Declared | None":
        """Choose between the selected scan shape and the one that the source records.

        Raises UsageError if frames were to be skipped, and the source's reader has not done so.
        """
        if self.skip_frames and not (self.only_if_unrecorded or self.is_recorded):
            raise UsageError(
                f"--skip-frames {self.skip_frames} is only for Merlin's .mib files. Leave it out, or open "
                "the frames in Python and convert a slice of them."
            )
        if self.scan_shape is None or (own and self.only_if_unrecorded):
            return own
        is_confirmed = own and own.raster == self.scan_shape and self.scan_shape_from != GIVEN
        origin = own.origin if own and is_confirmed else self.scan_shape_from
        return Declared(self.scan_shape, origin, "--scan-shape")


def parse_selection(
    scan_shape: ScanShapeLike | None,
    axes: AxesLike | None,
    dataset: str | None,
    channel: str | int | None,
    allow_incomplete: bool = False,
    mask: PathLike | ArrayLike | None = None,
    skip_frames: int = 0,
) -> Selection:
    """Check the options with which a user chooses frames."""
    if isinstance(skip_frames, bool) or not isinstance(skip_frames, int | np.integer) or skip_frames < 0:
        raise UsageError(f"--skip-frames must be a whole number, 0 or more, not {skip_frames!r}.")
    repeated = re.fullmatch(r"(.+)/(\d{1,9})", str(channel))
    return Selection(
        parse_scan_shape(scan_shape),
        dataset,
        repeated[1] if repeated else channel,
        allow_incomplete,
        mask,
        axes=parse_axes(axes),
        skip_frames=int(skip_frames),
        repeat=int(repeated[2]) if repeated else None,
    )


def parse_scan_shape(given: ScanShapeLike | None) -> tuple[int, int] | None:
    """Read rows and columns from a pair, or from text such as "512x256"."""
    if given is None:
        return None
    try:
        sizes = map(int, re.split("[xX×,]", given)) if isinstance(given, str) else map(operator.index, given)
        rows, columns = sizes
    except (TypeError, ValueError):
        rows = columns = 0
    if not (0 < rows <= LONGEST_AXIS and 0 < columns <= LONGEST_AXIS):
        raise UsageError(f"{given!r} is not a scan shape. Give rows and columns, such as 512x256.")
    return rows, columns


def parse_axes(given: AxesLike | None) -> str | None:
    """Check an order of axes, and spell it with commas, as in "kx,ky,x,y"."""
    if given is None:
        return None
    words = given if isinstance(given, str) else ",".join(map(str, np.ravel(given)))
    roles = re.findall(r"[^\s,;()]+", words.lower())
    for_series = ("time", "tilt", "series", "frame" if "y" in roles else "channel")
    roles = ["channel" if role in for_series else role for role in roles]
    scan = sorted(role for role in roles if role != "channel")
    if scan not in (["kx", "ky", "x", "y"], ["frame", "kx", "ky"]) or len(roles) > len(scan) + 1:
        raise UsageError(
            f"{given!r} is not an order of axes. Name them as they are stored, such as kx,ky,x,y: ky and kx "
            "for the detector, y and x or else frame for the scan, and channel for a series."
        )
    return ",".join(roles)


def parse_overrides(
    voltage_kv: float | None,
    semiangle_mrad: float | None,
    scan_sampling_a: PairLike | None,
    detector_sampling_mrad: PairLike | None,
    rotation_deg: float | None,
    mirrored: bool | None,
) -> Quantities:
    """Check the calibration that a user gave, and return it by path."""
    overrides: Quantities = {}
    if rotation_deg is not None:
        overrides[calibration.ROTATION] = Measured(_angle(rotation_deg), "given as --rotation-deg")
    if mirrored is not None:
        if not isinstance(mirrored, bool | np.bool_):
            raise UsageError(f"mirrored must be True or False, not {mirrored!r}.")
        overrides[calibration.MIRRORED] = Measured(bool(mirrored), "given as --mirrored")
    for flag, paths, given in (
        ("--voltage-kv", (calibration.VOLTAGE,), voltage_kv),
        ("--semiangle-mrad", (calibration.SEMIANGLE,), semiangle_mrad),
        ("--scan-sampling-a", calibration.SCAN_STEP, scan_sampling_a),
        ("--detector-sampling-mrad", calibration.DETECTOR_STEP, detector_sampling_mrad),
    ):
        if given is not None:
            for path, value in zip(paths, _numbers(flag, given, len(paths)), strict=True):
                if allowed := calibration.allowed_instead(path, value):
                    raise UsageError(f"{flag} is {value:g}, but must be {allowed}.")
                overrides[path] = Measured(value, f"given as {flag}")
    return overrides


def _angle(given: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(given, bool | np.bool_) and math.isfinite(degrees := float(given)):
            return degrees
    raise UsageError(f"--rotation-deg must be a number of degrees, not {given!r}.")


def _numbers(flag: str, given: Any, count: int) -> list[float]:
    items = given if hasattr(given, "__len__") else [given]
    if isinstance(given, str):
        items = given.split(",")
    try:
        numbers = [float(item) for item in items]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) not in (1, count) or not all(map(is_positive, numbers)):
        wanted = "a number above 0" + (", or two as ROW,COLUMN" if count == 2 else "")
        raise UsageError(f"{flag} must be {wanted}, not {given!r}.")
    return numbers * (count // len(numbers))


class SidecarMetadata(NamedTuple):
    """What a dataset.yaml says about a scan."""

    overrides: Mapping[str, Measured] = {}
    sample: Json | None = None
    documents: Sequence[Json] = ()
    warnings: Sequence[str] = ()

    def displaced_by(self, flags: Mapping[str, Measured]) -> Iterator[str]:
        """Yield a warning for each value of the file that a flag contradicts."""
        for path, given in flags.items():
            if (recorded := self.overrides.get(path)) and recorded.value != given.value:
                flag, file = given.evidence.split()[-1], recorded.evidence.split()[0]
                if isinstance(recorded.value, bool):
                    yield f"{flag if given.value else '--no-mirrored'} displaces what {file} says."
                else:
                    yield f"{flag} {given.value:g} displaces the {recorded.value:g} of {file}."


def read_added_flags(given: object, detector: tuple[int, int]) -> Mask:
    """Return the pixels that a user's mask flags. The mask is a .npy file or an array."""
    advice = f"Give a {shape_text(detector)} array of numbers in a .npy file, non-zero for flagged pixels."
    name = as_path(given) if isinstance(given, str | os.PathLike) else None
    try:
        mask = np.lib.format.open_memmap(name, "r") if name is not None else np.asarray(given)
    except (OSError, ValueError, EOFError) as error:
        raise SourceError(f"Cannot read the mask {name or 'array'}: {reason(error)}. {advice}") from None
    if mask.shape != detector or mask.dtype.kind not in "buif":
        raise SourceError(f"The mask {name or 'array'} is {shape_text(mask.shape)} {mask.dtype}. {advice}")
    return np.array(mask != 0)


def recorded_selection(header: Header, name: object, *, with_order: bool = False) -> Selection:
    """Return the choices that a .qem was converted with, so that its source opens alike.

    `with_order` adds the order of the axes, their reversal and the packing, as that conversion took them.
    """
    chosen = header.origin.selection if header.origin else {}
    encoding = header.encoding
    try:
        rows, columns = map(int, chosen.get("planned_scan_shape", encoding.shape[:2]))
        flags = unpack_mask(chosen["flags"], encoding.shape[2:]) if "flags" in chosen else None
        dataset, channel, axes = (
            None if chosen.get(key) is None else str(chosen[key]) for key in ("dataset", "channel", "axes")
        )
        reading = None
        if with_order:
            axes = header.origin.axes if header.origin else ""
            axes = parse_axes(axes) if axes else AS_STORED
            reading = Reading.declared_in(header.scientific["processing"])
        else:
            axes = parse_axes(axes)
        skip_frames = operator.index(chosen.get("skip_frames", 0))
        repeat = operator.index(chosen["repeat"]) if "repeat" in chosen else None
        if min(rows, columns) < 1 or skip_frames < 0:
            raise ValueError
    except (TypeError, ValueError):
        raise damaged(name, "its record of the source's selection is malformed") from None
    origin = header.origin or Origin(scan_shape_from=GUESSED)  # another program's word is no user's
    return Selection(
        (rows, columns),
        dataset,
        channel,
        bool(chosen.get("allow_incomplete")),
        flags,
        is_recorded=True,
        axes=axes,
        scan_shape_from=origin.scan_shape_from,
        axes_from=origin.axes_from if with_order else GIVEN,
        reading=reading,
        needs_calibration=False,
        skip_frames=skip_frames,
        repeat=repeat,
        as_series=bool(origin.part and origin.part.series_id),
    )


def as_raster(value: object) -> Raster | None:
    """Return a file's value as rows and columns, if it is a list of two positive whole numbers."""
    if not isinstance(value, list) or len(value) != 2:
        return None
    usable = all(type(size) in (int, float) and size >= 1 and size == int(size) for size in value)
    return (int(value[0]), int(value[1])) if usable else None


def check_type(name: object, dtype: np.dtype[Any]) -> None:
    """Refuse a type of value that no codec holds."""
    if dtype.name not in (*TYPED_LANES.dtypes, "bool"):
        raise SourceError(
            f"{name} holds {dtype} values, but a .qem holds integers and floats of up to 64 bits. "
            "Convert the values first, and pass them from Python as an array."
        )


def check_frames(name: object, frames: int, detector: tuple[int, ...]) -> None:
    """Refuse too many frames, or too large ones, before anything is allocated for them."""
    if not 0 < detector[0] * detector[1] <= MOST_PIXELS or max(detector) > LONGEST_AXIS:
        raise SourceError(
            f"{name} has frames of {shape_text(detector)} pixels; the limit is 1 to {MOST_PIXELS:,} pixels. "
            "If those axes are not the detector's, give the order with --axes."
        )
    if frames > MOST_FRAMES:
        raise SourceError(
            f"{name} has {frames:,} frames; the limit is {MOST_FRAMES:,}. Make it several scans."
        )


class Declared(NamedTuple):
    """A scan shape, and who or what gave it."""

    raster: Raster
    origin: str  # as the header records it: user, array, attribute, header, companion, timestamps or guess
    where: str  # as a message says it

    @property
    def frames(self) -> int:
        return self.raster[0] * self.raster[1]


class ShapeMismatchError(SourceError):
    """The frames do not fill the declared shape."""

    found = ""  # how a copy with that shape differs from the source

    def against(self, file: object) -> MismatchError:
        """Restate the fault for a shape that came from a file that is being verified."""
        return MismatchError(f"{file} {self.found}. Keep the source, and convert it again.")


class _TooFewFramesError(ShapeMismatchError, IncompleteSourceError):
    """The frames end before the declared shape does."""


class Repeats(NamedTuple):
    """How frames that were opened as one tall scan divide into the scans of a series."""

    rows: int  # of each scan
    times: tuple[float, ...] = ()  # at which each began, in seconds after the first
    clock: str = "time"  # or "nominal time", if those are worked out from a setting


class SettledShape(NamedTuple):
    """The scan shape that was meant, and the rows that are there."""

    declared: Declared
    raster: Raster  # with the rows of every repeat
    is_cut: bool  # frames are missing at the end, or some are not in a whole row

    @property
    def repeats(self) -> Repeats | None:
        return Repeats(self.declared.raster[0]) if self.raster[0] > self.declared.raster[0] else None


def settle_scan_shape(
    name: str,
    frames: int,
    declared: Declared | None,
    planned: int | None,
    *,
    aborted: bool,
    allow_incomplete: bool | None,
    may_repeat: bool,
    plans_repeats: bool,
) -> SettledShape:
    """Return the scan shape that was meant, and the part of it that `frames` fill.

    Without a `declared` shape, a square is guessed. `planned` is the number of frames that the detector was
    set to record. `allow_incomplete` is None for a source that the option does not apply to.
    With `may_repeat`, the frames may fill the shape several times. With `plans_repeats`, the source says
    that they will, so one whole scan is not all of it.
    """
    short_of_plan = planned is not None and frames < planned
    if declared is None:
        if short_of_plan and not allow_incomplete:
            raise IncompleteSourceError(
                f"{name} holds {frames:,} of {planned:,} planned frames.",
                advice=f"{_ABORTED_HINT} Otherwise {suggestion(frames)}",
            )
        meant = None if aborted else frames
        if short_of_plan:
            meant = planned
        side = math.isqrt(meant or 0)
        if not meant or side * side != meant:
            problem = f"{name} has {frames:,} frames and records no scan shape."
            if aborted or short_of_plan:
                raise IncompleteSourceError(problem, advice=f"To go on, {suggestion(meant)}")
            raise SourceError(f"{problem} To go on, {suggestion(meant)}")
        declared = Declared((side, side), GUESSED, "a square")

    rows, columns = declared.raster
    if max(rows, columns) > LONGEST_AXIS:
        raise SourceError(
            f"{name}: a scan axis may have {LONGEST_AXIS:,} positions. Give another --scan-shape."
        )
    intended = max(frames, planned or 0)
    is_multiple = intended > declared.frames and not intended % declared.frames
    is_series = is_multiple and (may_repeat if frames > declared.frames else plans_repeats)
    if is_series and short_of_plan and not allow_incomplete:
        raise IncompleteSourceError(
            f"{name} holds {frames:,} of {planned:,} planned frames, for "
            f"{intended // declared.frames:,} scans of {shape_text(declared.raster)}.",
            advice=_ABORTED_HINT,
        )
    if is_series and frames >= columns:
        return SettledShape(declared, (frames // columns, columns), short_of_plan)
    may_cut = allow_incomplete and (frames < declared.frames or aborted or short_of_plan)
    if frames == declared.frames or (may_cut and columns <= frames < declared.frames + columns):
        return SettledShape(declared, (frames // columns, columns), frames != declared.frames)
    if may_cut and frames < columns:
        raise IncompleteSourceError(
            f"{name} has {frames:,} frames, not one whole scan row of {columns:,}.",
            advice="Nothing can be kept.",
        )
    found = f"{name} has {frames:,} frames"
    problem = f"{found}, but {declared.where} says {shape_text(declared.raster)} = {declared.frames:,}."
    way_out = f"To convert it all, {suggestion(frames, declared.raster, alone=declared.origin != GIVEN)}"
    error: ShapeMismatchError
    if frames < declared.frames and allow_incomplete is not None:
        error = _TooFewFramesError(problem, advice=f"{_ABORTED_HINT} {way_out}")
    else:
        error = ShapeMismatchError(f"{problem} {_likely_cause(frames, declared)}{way_out}")
    error.found = f"has a scan of another size: {found}"
    raise error


def refuse_unusual(name: object, why: str, frames: int, near: Raster | None) -> NoReturn:
    """Refuse a scan that is not one raster, and suggest shapes in which to store its frames."""
    raise SourceError(
        f"{name} is not one raster: {why}. "
        f"To store the frames in the order recorded, {suggestion(frames, near, alone=near is not None)}"
    )


def suggestion(frames: int | None, near: Raster | None = None, *, alone: bool = False) -> str:
    """Suggest scan shapes that fit so many frames, preferring those that share an axis with `near`.

    `alone` is for a scan that records a shape, which it would keep if its whole folder were converted.
    """
    if not frames or frames > MOST_FRAMES:
        return "give the planned shape with --scan-shape ROWSxCOLS."
    small = [rows for rows in range(1, math.isqrt(frames) + 1) if frames % rows == 0]
    shapes = {shape for rows in small for shape in ((rows, frames // rows), (frames // rows, rows))}

    def distance(shape: Raster) -> tuple[bool, float, int]:
        shares_an_axis = near is not None and (shape[0] == near[0] or shape[1] == near[1])
        return not shares_an_axis, max(shape) / min(shape), shape[0]

    closest = sorted(shapes, key=distance)[:_MOST_SUGGESTIONS]
    step = "name it alone and give --scan-shape" if alone else "give --scan-shape"
    return f"{step}; these fit: {listed(map(shape_text, closest))}."


def _likely_cause(frames: int, declared: Declared) -> str:
    rows, columns = declared.raster
    if frames < declared.frames or frames % declared.frames == 0:
        return ""
    if frames % rows == 0:
        return f"Each row may have {frames // rows - columns} more for the flyback. "
    return ""

"""Deciding which axis of a stored array is which: by the user's word, else its file's, else by custom."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from qem_dask.errors import SourceError
from qem_dask.format import calibration
from qem_dask.format.calibration import Quantities, paired
from qem_dask.format.envelope import MOST_PARTS, Part
from qem_dask.metadata.packing import Packing
from qem_dask.metadata.selection import (
    AS_STORED,
    Declared,
    Reading,
    Selection,
    ShapeMismatchError,
    check_frames,
)
from qem_dask.util.fields import is_finite
from qem_dask.util.memory import Mask
from qem_dask.util.text import listed, shape_text

ASSUMED = "assumed"
PLAIN_ORDERS = ("y,x,ky,kx", "frame,ky,kx")
_STEPS = dict(zip(("y", "x", "ky", "kx"), calibration.AXIS_STEPS, strict=True))
_SCAN, _DETECTOR, _OTHER = "scan", "detector", "other"
_BY_UNIT = {calibration.RECIPROCAL: _DETECTOR, calibration.ANGLE: _DETECTOR}
_BY_UNIT |= {calibration.TIME: _OTHER, calibration.VOLTS: _OTHER}
_SERIES_RANKS = {_OTHER: 0, _DETECTOR: 1, None: 2, _SCAN: 3}  # the likeliest first; a tilt is an angle
_FINEST_PIXEL_ANGSTROM = 1e4
_MOST_COMPONENTS = 4  # an axis this short is rather colours, or a tensor's
_BY_NAME = {
    _SCAN: re.compile(r"(r|real|scan|probe|pos(ition)?|nav)?[xy](scan|pos(ition)?)?|scan(row|col(umn)?)s?"),
    _DETECTOR: re.compile(
        r"([kqd]|det(ector)?|diff(raction)?|sig(nal)?|pixel)([xy]|rows?|col(umn)?s?)|[xy]det(ector)?"
    ),
    _OTHER: re.compile(r"t|time|frames?|index|series|tilt|(de)?focus|energy(loss)?|channel"),
}
_ACROSS, _DOWN = re.compile(r".*(x|col(umn)?s?)|x.*"), re.compile(r".*(y|rows?)|y.*")


class Axis(NamedTuple):
    """What a file says about one axis of an array."""

    name: str = ""
    unit: str = ""
    step: float | None = None  # below 0 if its coordinates fall
    navigates: bool | None = None
    falls_unevenly: bool = False
    offset: float = 0.0  # the first coordinate
    coordinates: tuple[float, ...] = ()  # if the file lists them, and a series can have so many scans

    def coordinate(self, index: int) -> float | None:
        """Return the coordinate at an index. Counting from 0 without a unit is no calibration."""
        if index < len(self.coordinates):
            return self.coordinates[index]
        if self.step and self.step_size and (self.step != 1 or self.unit or self.offset):
            return float(f"{self.offset + index * self.step:.12g}")
        return None

    @property
    def step_size(self) -> float | None:
        return abs(self.step) if self.step and is_finite(self.step) else None

    @property
    def falls(self) -> bool:
        """Whether the axis's coordinates decrease."""
        return self.falls_unevenly or (self.step_size is not None and self.step_size != self.step)


@dataclass(frozen=True)
class Labels:
    """What a file says about one of its arrays."""

    axes: Sequence[Axis] = ()  # in stored order
    order: str = ""  # if its format allows only one
    is_column_major: bool = False  # its writer's last axis is stored first
    scan: Declared | None = None  # for frames that lie along one axis
    unusual_scan: str | None = None  # why the frames are not one raster
    recorded: Quantities = field(default_factory=dict)
    acquired: str | None = None
    channels: Sequence[str] = ()  # their names
    packing: Packing | None = None
    valid: Mask | None = None  # the detector's usable pixels, in stored order


class Arrangement(NamedTuple):
    """How a stored array maps onto a scan: the role of each axis, and the chosen channel."""

    stored_shape: tuple[int, ...]
    roles: tuple[str, ...]  # of each stored axis; "" for one of length 1 that falls away
    origin: str  # user, file or assumed
    channels: Sequence[str] = ()
    channel: int = 0
    reading: Reading = Reading()
    name: str = ""  # of the array, for messages

    @property
    def axes(self) -> list[int]:
        """The indices of the stored axes, in the order y, x (or frame), ky, kx."""
        return [self.roles.index(role) for role in ("y", "x", "frame", "ky", "kx") if role in self.roles]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored_shape[axis] for axis in self.axes)

    @property
    def frames(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def detector(self) -> tuple[int, int]:
        return self.shape[-2], self.shape[-1]

    @property
    def other_channels(self) -> list[str]:
        return [name for index, name in enumerate(self.channels) if index != self.channel]

    @property
    def declared(self) -> Declared | None:
        """The scan shape, if the array has two scan axes."""
        rows, columns = self.shape[:2]
        return Declared((rows, columns), "array", "the array's shape") if "y" in self.roles else None

    @property
    def flips(self) -> tuple[slice, ...]:
        """For each of `axes`, the slice that makes its coordinates rise."""
        falling = self.reading.reversed_axes
        return tuple(slice(None, None, -1 if self.roles[axis] in falling else 1) for axis in self.axes)

    def __str__(self) -> str:
        return ",".join(filter(None, self.roles))


def arrange(name: str, shape: tuple[int, ...], labels: Labels, selection: Selection) -> Arrangement:
    """Decide the order of an array's axes, which of them to reverse, and which channel to take.

    A channel may be one scan of a series.
    """
    if selection.axes and _takes_axes(name, shape, labels, selection):
        arrangement = order_of(name, shape, labels, selection.axes)
        arrangement = arrangement._replace(origin=selection.axes_from or ASSUMED)
    else:
        arrangement = order_of(name, shape, labels)
        _check_order_of_copy(name, arrangement, selection)
    roles = zip(arrangement.roles, labels.axes, shape, strict=False)
    falling = tuple(role for role, axis, size in roles if role in _STEPS and axis.falls and size > 1)
    arrangement = arrangement._replace(
        reading=selection.reading or Reading(falling, labels.packing), name=name
    )
    if "channel" in arrangement.roles:
        count = shape[arrangement.roles.index("channel")]
        check_frames(name, count, arrangement.detector)
        is_named = len(labels.channels) == len(set(labels.channels)) == count
        names = list(labels.channels if is_named else map(str, range(count)))
        channel = choose_channel(name, names, selection.channel, selection) if count > 1 else 0
        return arrangement._replace(channels=names, channel=channel)
    return arrangement


def _check_order_of_copy(name: str, arrangement: Arrangement, selection: Selection) -> None:
    """Say why a copy does not fit its source, if it has the axes as they are stored and they mean others."""
    first_two = arrangement.stored_shape[:2]
    is_whole = not selection.allow_incomplete and selection.repeat is None
    is_as_stored = selection.is_recorded and is_whole and selection.scan_shape == first_two
    if (
        is_as_stored
        and len(arrangement.axes) == len(arrangement.roles) == 4
        and math.prod(first_two) != arrangement.frames
    ):
        error = ShapeMismatchError(f"{name} stores its axes as {arrangement}, not as y,x,ky,kx.")
        error.found = (
            f"has its axes in the wrong order: {name} stores them as {arrangement}, "
            "and the copy takes them for y,x,ky,kx, as version 0.1.0 did"
        )
        raise error


def _takes_axes(name: str, shape: tuple[int, ...], labels: Labels, selection: Selection) -> bool:
    """Tell whether the selection's axes apply to this array.

    In a folder run, which sets `only_if_unrecorded`, they apply only to the arrays that they fit, and whose
    files say nothing of their own.
    """
    if not selection.only_if_unrecorded:
        return True
    try:
        order_of(name, shape, labels, selection.axes)  # raises unless they fit
        return order_of(name, shape, labels).origin == ASSUMED
    except SourceError:
        return False


def order_of(name: str, shape: tuple[int, ...], labels: Labels, given: str | None = None) -> Arrangement:
    """Give each axis of an array its role: from the `given` order, or else from the labels."""
    if len(shape) < 3:
        raise SourceError(
            f"{name} is {shape_text(shape) or 'a number'}, so it is not a scan. Pass one with 3 to 5 axes."
        )
    if given == AS_STORED:
        given = "frame,ky,kx" if len(shape) == 3 else "y,x,ky,kx"
    if text := given or labels.order:
        roles = text.split(",")
        origin = "user" if given else "file"
        if len(roles) == len(_kept(shape, len(roles))) - 1 == 4:
            roles.insert(0, "channel")
        kept = _kept(shape, len(roles))
        if len(kept) != len(roles):
            raise SourceError(
                f"{name} is {shape_text(shape)}, but --axes names {len(roles)} axes. Name each of them."
            )
    else:
        kept = _kept(shape, len(shape) if len(shape) < 5 else 3)
        if len(kept) > 5:
            raise SourceError(
                f"{name} is {shape_text(shape)}, and a series of scans has at most 5 axes. "
                "Open it in Python, and convert each scan as an array."
            )
        axes = [labels.axes[axis] if labels.axes else Axis() for axis in kept]
        roles, origin = _roles(axes, [shape[axis] for axis in kept], labels.is_column_major)
    by_axis = dict(zip(kept, roles, strict=True))
    return Arrangement(shape, tuple(by_axis.get(axis, "") for axis in range(len(shape))), origin)


def choose_channel(
    name: object, channels: Sequence[str], wanted: str | int | None, selection: Selection
) -> int:
    """Return the index of the channel that is wanted, by name or by its position counted from 0."""
    if selection.as_series and len(channels) > MOST_PARTS:
        raise SourceError(
            f"{name} would be a series of {len(channels):,} scans; the limit is {MOST_PARTS:,}. "
            "Check --scan-shape and --axes."
        )
    if wanted is None and selection.as_series:
        return 0
    for choices in (channels, [str(index) for index in range(len(channels))]):
        if str(wanted) in choices:
            return choices.index(str(wanted))
    problem = f"holds {len(channels):,} scans" if wanted is None else f"has no channel {wanted!r}"
    raise SourceError(f"{name} {problem}. Choose one with --channel: {listed(channels)}.")


def part_of(arrangement: Arrangement, labels: Labels) -> Part | None:
    """Return the place of the chosen channel among several, with its time or angle if the file gives that."""
    index, names = arrangement.channel, arrangement.channels
    if len(names) < 2:
        return None
    axis = labels.axes[arrangement.roles.index("channel")] if labels.axes else Axis()
    value = axis.coordinate(index)
    unit = "" if value is None else axis.unit.strip("[]")  # EMD puts units in brackets
    return Part(index, len(names), names[index], axis.name, value, unit)


def calibration_of(arrangement: Arrangement, labels: Labels) -> Quantities:
    """Return the calibration that a file records, with the steps of the array's axes."""
    steps = {
        _STEPS[role]: calibration.measured(
            _STEPS[role], axis.step_size, axis.unit, f"the step of axis {index}"
        )
        for index, (role, axis) in enumerate(zip(arrangement.roles, labels.axes, strict=False))
        if role in _STEPS
    }
    return labels.recorded | paired(steps)


def flags_of(arrangement: Arrangement, labels: Labels) -> Mask | None:
    """Return the pixels that the file's own mask flags, as the scan's detector has them."""
    if labels.valid is None or labels.valid.all():
        return None
    valid = labels.valid if arrangement.axes[-2] < arrangement.axes[-1] else labels.valid.T
    if valid.shape != arrangement.detector:
        return None
    return ~valid[arrangement.flips[-2:]]


def says_it_is_a_scan(arrangement: Arrangement, labels: Labels) -> bool:
    """Tell whether the labels show diffraction patterns at positions along two axes."""
    raster = arrangement.declared or labels.scan
    sizes = (*raster.raster, *arrangement.detector) if raster else (1,)
    is_small = arrangement.origin == ASSUMED and min(arrangement.detector) <= _MOST_COMPONENTS
    return (
        not labels.unusual_scan and min(sizes) > 1 and not is_small and could_be_patterns(arrangement, labels)
    )


def could_be_patterns(arrangement: Arrangement, labels: Labels) -> bool:
    """Tell whether the frames may be diffraction patterns. Units may show images or spectra."""
    axes = [labels.axes[axis] for axis in arrangement.axes[-2:]] if labels.axes else []
    return all(_kind_by_unit(axis) in (None, _DETECTOR) for axis in axes)


def _kept(shape: tuple[int, ...], count: int) -> list[int]:
    """List the axes that remain when those of length 1 are dropped, from the first, down to `count` axes."""
    spare = [axis for axis, size in enumerate(shape) if size == 1][: max(len(shape) - count, 0)]
    return [axis for axis in range(len(shape)) if axis not in spare]


def _roles(axes: list[Axis], shape: list[int], is_column_major: bool) -> tuple[list[str], str]:
    """Infer each axis's role from units, names and HyperSpy's flags. Also returns "file" or ASSUMED."""
    order = list(range(len(axes)))
    if is_column_major:
        order.reverse()
    names = [re.sub(r"[\W_]", "", axis.name.lower()) for axis in axes]
    by_unit = list(map(_kind_by_unit, axes))
    by_name = [next((kind for kind, form in _BY_NAME.items() if form.fullmatch(n)), None) for n in names]
    kinds = [unit or name for unit, name in zip(by_unit, by_name, strict=True)]
    flagged = _named_detector(order, [_DETECTOR if axis.navigates is False else None for axis in axes])
    # Transposing in HyperSpy keeps units and names, and changes which axes navigate. But its readers also
    # call a detector's axes x and y, so those names count only where nothing navigates.
    named = _named_detector(order, by_unit) or _named_detector(order, by_name)
    implied = _besides_scan(order, by_unit) or (None if flagged else _besides_scan(order, by_name))
    detector = named or implied or flagged
    origin = "file" if named or (implied and flagged in (None, implied)) else ASSUMED
    if not detector:
        # A stack from MATLAB has its frames first or last. Detectors are mostly square.
        is_last = is_column_major and len(shape) == 3 and shape[0] != shape[1] == shape[2]
        detector = order[:2] if is_last else order[-2:]
    rest = [axis for axis in order if axis not in detector]
    roles = dict.fromkeys(rest, "frame")
    if len(rest) == 3:
        # A defocus has a scan's unit, so the names count too. Of equals, the first is taken.
        rank = {axis: (_SERIES_RANKS[kinds[axis]], _SERIES_RANKS[by_name[axis]]) for axis in rest}
        series, second, _ = sorted(rest, key=rank.__getitem__)
        origin = ASSUMED if rank[series] == rank[second] else origin
        roles[rest.pop(rest.index(series))] = "channel"
    # In py4DSTEM's names, such as Rx, x is the slow axis.
    if {"rx", "ry"} & set(names):
        names = [""] * len(names)
    for pair, (down, across) in ((rest, ("y", "x")), (detector, ("ky", "kx"))):
        if len(pair) == 2:
            is_swapped = _ACROSS.fullmatch(names[pair[0]]) and _DOWN.fullmatch(names[pair[1]])
            roles[pair[0]], roles[pair[1]] = (across, down) if is_swapped else (down, across)
    return [roles[axis] for axis in range(len(axes))], origin


def _kind_by_unit(axis: Axis) -> str | None:
    """Tell from its unit whether an axis is the scan's, the detector's or another's.

    A length alone proves nothing: a detector's pixels have one too, and an uncalibrated axis has a step of 1.
    """
    if step := calibration.measured(calibration.SCAN_STEP[0], axis.step_size, axis.unit, ""):
        return _SCAN if step.value < _FINEST_PIXEL_ANGSTROM and axis.step_size != 1 else None
    return _BY_UNIT.get(calibration.kind_of(axis.unit) or "")


def _named_detector(order: list[int], kinds: Sequence[str | None]) -> list[int] | None:
    """Return the two axes whose kind is the detector's, if there are exactly two."""
    named = [axis for axis in order if kinds[axis] == _DETECTOR]
    if len(named) == 3 and len(order) == 5:  # a series of tilts
        return next((pair for pair in (named[1:], named[:2]) if abs(pair[0] - pair[1]) == 1), None)
    return named if len(named) == 2 else None


def _besides_scan(order: list[int], kinds: Sequence[str | None]) -> list[int] | None:
    """Return the detector's axes by exclusion, if exactly two axes are the scan's."""
    rest = [axis for axis in order if kinds[axis] in (None, _DETECTOR)]
    return rest[-2:] if kinds.count(_SCAN) == 2 and len(rest) >= 2 else None

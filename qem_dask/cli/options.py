"""Options that several commands share, and handing them on."""

from typing import Annotated, Any

from typer import Context, Option

from qem_dask.backends import backend_names, wake_devices

Backend = Annotated[
    str, Option(metavar="NAME", help=f"{', '.join(backend_names())}. auto takes a working GPU, or the CPU.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's cluster.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an existing output. A .qem that holds more is kept beside it.")
]
ScanShape = Annotated[str | None, Option(metavar="ROWSxCOLS", help="The scan's rows and columns.")]
Axes = Annotated[
    str | None,
    Option(metavar="ORDER", help="The order of the stored axes, such as kx,ky,x,y or frame,ky,kx."),
]
Dataset = Annotated[
    str | None, Option(metavar="PATH", help="The array to take from a file that holds several.")
]
Channel = Annotated[
    str | None, Option(metavar="NAME", help="The channel, or the scan of a series, by name or from 0.")
]
AllowIncomplete = Annotated[
    bool, Option("--allow-incomplete", help="Keep the whole scan rows of an aborted run, or a sparse store.")
]
Mask = Annotated[str | None, Option(metavar="FILE", help="A .npy file, non-zero for more pixels to flag.")]
Voltage = Annotated[float | None, Option(metavar="KV", help="Set the accelerating voltage.")]
Semiangle = Annotated[float | None, Option(metavar="MRAD", help="Set the convergence semi-angle.")]
ScanStep = Annotated[str | None, Option(metavar="ROW[,COL]", help="Set the scan step, in angstrom.")]
DetectorStep = Annotated[str | None, Option(metavar="ROW[,COL]", help="Set the angle of a pixel, in mrad.")]
Rotation = Annotated[
    float | None, Option(metavar="DEGREES", help="Set the turn of the detector onto the scan, anticlockwise.")
]
Mirrored = Annotated[
    bool | None, Option("--mirrored/--no-mirrored", help="Set whether the detector is mirrored to the scan.")
]
ViaHdf5 = Annotated[
    bool, Option("--via-hdf5", help="Verify, reading all frames with h5py too, not just a sample.")
]
Verify = Annotated[
    bool, Option("--verify", help="Read the result back, and keep it only if every count is right.")
]


def keywords(context: Context, *without: str) -> dict[str, Any]:
    """A command's arguments and flags, for the function of the same name."""
    return {name: value for name, value in context.params.items() if name not in ("as_json", *without)}


def wake(backend: str, scheduler: str | None = None) -> None:
    if scheduler is None:
        wake_devices(backend)

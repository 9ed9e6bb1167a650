"""Options that several commands share, and handing them on."""

from typing import Annotated, Any

from typer import Context, Option

from qem_dask.backends import backend_names, wake_devices

Backend = Annotated[
    str, Option(metavar="NAME", help=f"{', '.join(backend_names())}. auto takes a GPU that works.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's cluster.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an existing output, once the new one is whole.")
]
ScanShape = Annotated[str | None, Option(metavar="ROWSxCOLS", help="The scan's rows and columns.")]
Axes = Annotated[
    str | None, Option(metavar="ORDER", help="The axes as stored, from y, x or frame, ky and kx: kx,ky,x,y.")
]
Dataset = Annotated[
    str | None, Option(metavar="PATH", help="The array to take from a file that holds several.")
]
Channel = Annotated[
    str | None, Option(metavar="NAME", help="The channel, or the scan of a series, by name or from 0.")
]
AllowIncomplete = Annotated[
    bool, Option("--allow-incomplete", help="Keep the whole scan rows of an aborted run.")
]
ViaHdf5 = Annotated[
    bool, Option("--via-hdf5", help="Verify every frame through h5py too, not just a sample.")
]
Verify = Annotated[
    bool, Option("--verify", help="Read the result back and compare every count before publishing it.")
]


def keywords(context: Context, *without: str) -> dict[str, Any]:
    """A command's arguments and flags, for the function of the same name."""
    return {name: value for name, value in context.params.items() if name not in ("as_json", *without)}


def wake(backend: str, scheduler: str | None = None) -> None:
    if scheduler is None:
        wake_devices(backend)

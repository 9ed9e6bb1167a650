"""Writing an opened or loaded scan as a .qem."""

from pathlib import Path

from qem_dask.format.header import Header
from qem_dask.graphs.convert import Handling, convert_source
from qem_dask.graphs.plan import Recipe
from qem_dask.graphs.run import Run, start_run
from qem_dask.memory import plain_bytes
from qem_dask.reading.file import BodyReader
from qem_dask.reading.opened import Opened
from qem_dask.reading.resident import ResidentStore
from qem_dask.sink.copying import write_copy
from qem_dask.sink.output import Output


def save_scan(
    opened: Opened, resident: ResidentStore | None, path: Path, backend: str, *, overwrite: bool
) -> None:
    output = Output(path, overwrite)
    output.check(opened.paths)
    if resident:
        write_copy(
            output,
            opened.description(resident.encoding),
            resident.encoding,
            resident.chunks,
            resident.chunk_bytes,
        )
    else:
        with start_run(backend=backend) as run:
            export_qem(run, opened, output, None)


def export_qem(run: Run, opened: Opened, output: Output, codec: str | None) -> None:
    if not isinstance(opened.content, Header):
        convert_source(
            run,
            opened.content,
            output.path,
            Recipe({}, codec or "standard"),
            Handling(overwrite=output.overwrite),
        )
        return
    body = BodyReader.of(opened.path, opened.content)
    write_copy(
        output,
        opened.description(),
        body.encoding,
        body.chunks,
        lambda index: body.read_chunk(index, plain_bytes),
    )

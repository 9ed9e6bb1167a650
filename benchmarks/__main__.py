"""The command line of the benchmarks."""

import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import click

from benchmarks import (
    analysis,
    archive,
    batches,
    converting,
    exporting,
    loading,
    merlin,
    processes,
    report,
    scaling,
    scans,
    sizes,
    sources,
    viewer,
    webgpu,
)
from benchmarks.recorder import Recorder
from qem_dask.cli.output import reporting
from qem_dask.errors import QemWarning, UsageError

SUITES = {
    "conversion": converting.conversion,
    "loading": loading.loading,
    "analysis": analysis.analysis,
    "cpu-analysis": analysis.without_gpu,
    "series": loading.series,
    "browsing": loading.browsing,
    "batches": batches.batches,
    "process": processes.process,
    "large-detector": processes.large_detector,
    "exporting": exporting.exporting,
    "planning": processes.planning,
    "as-series": converting.as_series,
    "cold-source": converting.cold_source,
    "cpu": converting.cpu,
    "zarr": converting.zarr_peer,
    "compact": loading.compact,
    "merlin": merlin.merlin,
    "sources": sources.sources,
    "scaling": scaling.scaling,
    "viewer": viewer.viewer,
    "webgpu": webgpu.webgpu,
    "archive": archive.archive,
}
_SIZES = "sizes"
_DISK, _MEMORY = map(Path, ("/var/tmp", "/dev/shm") if sys.platform == "linux" else [gettempdir()] * 2)
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(epilog=f"The suites are {', '.join([*SUITES, _SIZES])}. Default: the first two.")
@click.argument("suites", nargs=-1)
@click.option(
    "--side", "sides", multiple=True, default=[512], help="Rows and columns of a scan. May be repeated."
)
@click.option("--preset", default="standard", help="standard, bright or sparse.")
@click.option("--folder", type=_FOLDER, help="Measure the acquisitions below this folder instead.")
@click.option("--manifest", type=Path, help="Pins the folder's masters by SHA-256. Written if absent.")
@click.option("--disk", type=_FOLDER, default=_DISK, help="A folder on the disk to measure.")
@click.option("--memory", type=_FOLDER, default=_MEMORY, help="A folder on a tmpfs.")
@click.option("--mirror", type=_FOLDER, help="A folder on a second disk, for mirrored loads.")
@click.option("--repeats", type=click.IntRange(1), default=5)
@click.option("--out", type=Path, default="benchmark-report", help="Gets report.json, .md and .png.")
@click.option("--history-dir", type=Path, help="Archive the report here, outside the repository.")
@click.option(
    "--baseline",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An earlier report.json. Exits with 1 if a median moved by over 20%.",
)
def main(
    *,
    suites: Sequence[str],
    sides: Sequence[int],
    preset: str,
    folder: Path | None,
    manifest: Path | None,
    disk: Path,
    memory: Path,
    mirror: Path | None,
    repeats: int,
    out: Path,
    history_dir: Path | None,
    baseline: Path | None,
) -> None:
    """Time qem_dask beside controls and peers. Every result is checked, outside the timer."""
    suites, recorder = suites or list(SUITES)[:2], Recorder(repeats)
    with reporting():
        warnings.simplefilter("ignore", QemWarning)
        if unknown := set(suites) - {*SUITES, _SIZES}:
            raise UsageError(f"There is no suite {', '.join(unknown)}. See --help.")
        if baseline and baseline.resolve() == (out / "report.json").resolve():
            raise UsageError(f"This run would replace its baseline, {baseline}. Choose another --out.")
        if history_dir:
            report.check_history_folder(history_dir)
        earlier = json.loads(baseline.read_text()) if baseline else None
        timed = [SUITES[name] for name in suites if name != _SIZES]
        for given in (scans.selected(folder.resolve(), manifest) if folder else sides) if timed else ():
            with _subject(given, preset, folder, [disk, memory, *filter(None, [mirror])]) as subject:
                recorder.scan = subject.label
                for suite in timed:
                    suite(recorder, subject)
        for each in sides if _SIZES in suites else ():
            sizes.sizes(recorder, each)
    made = report.make_report(recorder.rows)
    out.mkdir(parents=True, exist_ok=True)
    (out / "report.json").write_text(json.dumps(made, indent=1))
    (out / "report.md").write_text(report.table(made))
    report.plot(made, out / "report.png")
    print(report.table(made))
    if history_dir:
        print(f"Archived as {report.archive(made, history_dir)}")
    if earlier and (changes := report.moved(made, earlier)):
        print("Moved by over 20% from the baseline:", *changes, sep="\n  ")
        sys.exit(1)


@contextmanager
def _subject(
    given: Path | int, preset: str, folder: Path | None, places: list[Path]
) -> Iterator[scans.Subject]:
    with ExitStack() as stack:
        scratch = [Path(stack.enter_context(TemporaryDirectory(dir=place.resolve()))) for place in places]
        if isinstance(given, int):
            yield scans.Subject(
                f"{preset} {given}x{given}", scans.simulated(scratch[0] / "scan", preset, given), *scratch
            )
        else:
            yield scans.Subject(
                str(given.relative_to(folder.resolve()) if folder else given), given, *scratch
            )


if __name__ == "__main__":
    main()

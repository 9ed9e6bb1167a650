"""Diffing a file's counts against its source's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qem_dask.backends.base import Array, Backend
from qem_dask.backends.decoder import download_joined
from qem_dask.backends.encoder import dense_frames, read_batches, scratch_bytes
from qem_dask.memory import HostArray
from qem_dask.reading.checks import batch_ranges, checked_frames, read_well_formed
from qem_dask.reading.file import BodyReader
from qem_dask.sources.stored import FrameReader, Indices, as_slice, positions_of
from qem_dask.timeline import Timeline

DIFFERENCES_SHOWN = 10


class Difference(NamedTuple):
    frame: int
    pixel: int
    in_source: Any
    in_file: Any


class Findings(NamedTuple):
    compared: int = 0
    differing: int = 0
    first: tuple[Difference, ...] = ()
    frames_via_hdf5: int = 0

    @classmethod
    def of(cls, parts: Sequence["Findings"]) -> "Findings":
        return cls(
            sum(part.compared for part in parts),
            sum(part.differing for part in parts),
            tuple(sorted(item for part in parts for item in part.first)[:DIFFERENCES_SHOWN]),
            sum(part.frames_via_hdf5 for part in parts),
        )


class Sample(NamedTuple):
    positions: Indices
    frames: HostArray


def validate_chunk(backend: Backend, body: BodyReader, index: int, timeline: Timeline) -> Findings:
    with timeline.stage("read back"):
        data = read_well_formed(body, index, backend)
    with (
        body.naming_damage(),
        backend.working(scratch_bytes(backend, body.encoding)),
        timeline.stage("check"),
    ):
        return Findings(
            sum(frames.size for frames in checked_frames(backend, body.encoding, body.chunks[index], data))
        )


def compare_chunk(
    backend: Backend,
    body: BodyReader,
    index: int,
    source: FrameReader,
    sampled: Indices | None,
    timeline: Timeline,
) -> tuple[Findings, list[Sample]]:
    """The file's frames at `sampled` are returned for `second_opinion`. With None, all get it here."""
    encoding, chunk = body.encoding, body.chunks[index]
    with timeline.stage("read back"):
        data = read_well_formed(body, index, backend)
    ranges = batch_ranges(backend, encoding, chunk)
    batches = read_batches(backend, source, ranges, timeline)
    findings, samples = [], []
    with body.naming_damage(), backend.working(scratch_bytes(backend, encoding) * 3 // 2):
        decoded = checked_frames(backend, encoding, chunk, data)
        for frames, stored in zip(ranges, batches, strict=True):
            with timeline.stage("check"):
                in_file, in_source = next(decoded), dense_frames(backend, source, stored)
                positions = positions_of(frames)
                findings.append(_compare(backend, positions, in_source, in_file))
            if findings[-1].differing:
                continue
            if sampled is None:
                whole = Sample(positions, backend.download(in_file))
                findings.append(second_opinion(read_witness(source, positions, timeline), [whole]))
                del whole
            elif wanted := [position for position in sampled.tolist() if position in frames]:
                rows = [in_file[position - frames.start] for position in wanted]
                samples.append(
                    Sample(np.array(wanted), download_joined(backend, rows).reshape(len(rows), -1))
                )
                del rows
            del in_file, in_source, stored
    return Findings.of(findings), samples


def read_witness(source: FrameReader, positions: Indices, timeline: Timeline) -> Sample:
    """Read frames again through h5py, so that our own HDF5 decoder cannot vouch for itself."""
    with timeline.stage("h5py"):
        return Sample(positions, source.read_independently(positions))


def second_opinion(witness: Sample, samples: Sequence[Sample]) -> Findings:
    """Compare samples of the file with the same frames of `witness`, whose positions rise."""
    positions = np.concatenate([sample.positions for sample in samples])
    frames = samples[0].frames if len(samples) == 1 else np.concatenate([sample.frames for sample in samples])
    rows = as_slice(np.searchsorted(witness.positions, positions))
    found = _differences(positions, witness.frames[rows], frames)
    return found._replace(compared=0, frames_via_hdf5=positions.size)


def _compare(backend: Backend, positions: Indices, in_source: Array, in_file: Array) -> Findings:
    if backend.same_bytes([(in_source, in_file)]):
        return Findings(in_file.size)
    return _differences(positions, backend.download(in_source), backend.download(in_file))


def _differences(positions: Indices, in_source: HostArray, in_file: HostArray) -> Findings:
    """Bit for bit, so that NaNs and negative zeros count."""
    bits = f"u{in_file.itemsize}"
    differs = in_source.view(bits) != in_file.view(bits)
    first = [
        Difference(int(positions[row]), int(pixel), in_source[row, pixel].item(), in_file[row, pixel].item())
        for row in np.flatnonzero(differs.any(axis=1))[:DIFFERENCES_SHOWN]
        for pixel in np.flatnonzero(differs[row])[:DIFFERENCES_SHOWN]
    ]
    return Findings(in_file.size, int(np.count_nonzero(differs)), tuple(first[:DIFFERENCES_SHOWN]))

"""Merlin acquisitions as the detector's software writes them, with any timing, in any number of files."""

from datetime import datetime, timedelta

import numpy as np

import qem_dask

START = datetime(2025, 5, 6, 7, 8, 9)
_TYPES = {1: ">u1", 6: ">u1", 12: ">u2", 24: ">u4"}


def counts_of(frames, depth=12, detector=(4, 8), seed=0):
    random = np.random.default_rng(seed)
    return random.integers(2**depth, size=(frames, *detector), dtype=np.min_scalar_type(2**depth - 1))


def in_rows(*lengths, flyback=3000, first=False):
    """Return the exposures of rows of these lengths, in microseconds. Each row has a flyback frame."""
    rows = ([250] * (length - 1) + [flyback] for length in lengths)
    return [exposure for row in rows for exposure in (row[::-1] if first else row)]


def records_of(frames, exposures=250, pauses=0, *, depth=12, chips=1, raw=False, start=START, first=1):
    """Return each frame with its header. The times are in microseconds, and a pause follows its frame."""
    exposures, pauses = np.broadcast_arrays(exposures, pauses, np.empty(len(frames)))[:2]
    size, assembly = (384, "1x1") if chips == 1 else (768, "2x2")
    records = []
    for index, frame in enumerate(frames):
        rows, body = _as_sent(frame[::-1], depth, chips) if raw else (len(frame), None)
        columns = frame.size // rows * (2 if raw and depth == 24 else 1)
        body = body or frame[::-1].astype(_TYPES[depth]).tobytes()
        kind = "R64" if raw else f"U{8 * np.dtype(_TYPES[depth]).itemsize:02}"
        header = (
            f"MQ1,{(first + index) % 10**6:06},{size:05},{chips:02},{columns:04},{rows:04},{kind},"
            f"{assembly:>6},{2**chips - 1:02X},{start:%F %T.%f},{exposures[index] / 1e6:.6f},0,0,0,3RX,511,"
            f"MQ1A,{start:%FT%T.%f}{index % 3}10Z,{exposures[index] * 1000}ns,{depth},"
        )
        records.append(header.encode().ljust(size, b"\0") + body)
        start += timedelta(microseconds=int(exposures[index] + pauses[index]))
    return records


def _as_sent(frame, depth, chips):
    """Return the rows and bytes of a frame in raw mode."""
    if chips == 4:
        (first, second), (third, fourth) = (np.hsplit(half, 2) for half in np.vsplit(frame, 2))
        frame = np.hstack([np.rot90(fourth, 2), np.rot90(third, 2), second, first])
    bits = {1: 1, 6: 8}.get(depth, 16)
    values = np.vstack(np.divmod(frame, 4096)) if depth == 24 else frame
    words = values.reshape(-1, 64 // bits).astype(np.uint64) << np.arange(0, 64, bits, dtype=np.uint64)
    return len(frame), words.sum(axis=1).astype(">u8").tobytes()


def write_recording(folder, name, records, per_file=None, *, digits=1, planned=None, **settings):
    """Write NAME.hdr, and NAME.mib or numbered files. Returns the .hdr."""
    folder.mkdir(exist_ok=True)
    for index, first in enumerate(range(0, len(records), per_file or len(records)), 1):
        number = f"{index:0{digits}}" if per_file else ""
        (folder / f"{name}{number}.mib").write_bytes(b"".join(records[first:][:per_file]))
    lines = {"Frames in Acquisition (Number)": len(records) if planned is None else planned} | settings
    text = "".join(f"{key}:\t{value}\r\n" for key, value in lines.items())
    (folder / f"{name}.hdr").write_bytes(f"HDR,\t\r\n{text}End\t".encode().ljust(2048))
    return folder / f"{name}.hdr"


def assert_restores(copy, folder, back):
    """Check that a copy gives back every file of a folder, byte for byte."""
    assert qem_dask.restore(copy, back).verified
    assert files_in(back) == files_in(folder)


def files_in(folder):
    """Read all the files of a folder, but for copies and the log of deletions."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if "qem" not in path.name}

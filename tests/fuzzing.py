"""`python -m fuzzing FOLDER SEED RUNS` mutates the header of each .qem in FOLDER, under a memory cap.

Checksums are made right again, so the parser proper is reached. It prints a line for each finding.
"""

import copy
import json
import os
import random
import struct
import sys
import traceback
import warnings
from pathlib import Path

import psutil
from qem_files import join, split

import qem_dask

RUNS = int(os.environ.get("QEM_DASK_FUZZ_RUNS", 100))
_MEMORY_HEADROOM = 2**30
_NUMBERS = [0, 1, -1, 7, 512, 2**16, 2**24, 2**31 - 1, 2**32, 2**40, 2**63 - 1, 2**64, 10**400, 0.5, 1e308]
_TEXTS = ["", " ", "uint8", "uint32", "int64", "float32", "float8_e5m2", "\ud800", "\0", "../x", "f" * 64]
_ODDITIES = [*_NUMBERS, *_TEXTS, None, True, False, [], {}, [[]], [{}], [None], [1, 1], {"": {}}]


def places(value):
    """Every (container, key) below a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutate(document, rng):
    """Change one value, in place."""
    everywhere = list(places(document))
    if not everywhere:
        return
    (container, key), (other, other_key) = rng.choice(everywhere), rng.choice(everywhere)
    value, way = container[key], rng.randrange(8)
    if way == 0:
        del container[key]
    elif way == 1:
        container[key] = copy.deepcopy(other[other_key])
    elif way == 2 and isinstance(container, list):
        container.insert(key, copy.deepcopy(value))
    elif way == 2:
        container[str(other_key)] = copy.deepcopy(rng.choice([other[other_key], *_ODDITIES]))
    elif way < 6 and type(value) is int:
        container[key] = rng.choice([value + 1, value - 1, value + 8, value * 2, value // 2, *_NUMBERS])
    elif way < 5 and isinstance(value, str) and value:
        at = rng.randrange(len(value))
        container[key] = value[:at] + rng.choice(["", "0", "f", "=", "é", "\n"]) + value[at + 1 :]
    else:
        container[key] = copy.deepcopy(rng.choice(_ODDITIES))


def lie_about_shape(document, rng):
    """A lie that the axes and the chunks repeat, so that only the body's size can expose it."""
    axis, size = rng.randrange(4), rng.choice([1, 3, 2**10, 2**16, 2**20, 2**24, 2**31 - 1])
    shape = document["shape"]
    shape[axis] = document["scientific_metadata"]["axes"][axis]["size"] = size
    document["chunks"][-1]["scans"] = shape[0] * shape[1] - document["chunks"][-1]["first"]
    if "valid" in document and shape[2] * shape[3] < 2**20:
        document["valid"] = "ff" * -(-shape[2] * shape[3] // 8)


def write_mutant(path, document, body, rng):
    document, way = copy.deepcopy(document), rng.randrange(10)
    if way == 0:
        lie_about_shape(document, rng)
    for _ in range(rng.choice([1, 1, 2, 4]) if way > 2 else 0):
        mutate(document, rng)
    text = bytearray(json.dumps(document).encode())
    if way == 1:
        at = rng.randrange(len(text))
        text[at : at + rng.randrange(3)] = rng.choice([rng.randbytes(1), b"[" * 5000, b"NaN", b"9" * 5000])
    join(path, bytes(text), body)
    if way == 2:
        with path.open("r+b") as file:
            file.seek(rng.choice([8, 16]))
            file.write(struct.pack("<Q", rng.choice([0, 1, len(text) + 1, 2**24, 2**40, 2**64 - 1])))


def read_in_every_way(path):
    json.dumps(qem_dask.info(path))
    scan = qem_dask.open(path, backend="cpu")
    repr(scan), scan._repr_html_(), scan.calibration, scan[0, 0], scan[-1, -1]
    qem_dask.validate(path, backend="cpu")


def findings(original, seed, runs):
    mutant, (document, body) = original.with_suffix(".mutant.qem"), split(original)
    for run in range(runs):
        write_mutant(mutant, document, body, random.Random(f"{seed} {original.name} {run}"))
        try:
            read_in_every_way(mutant)
        except Exception as error:
            if not isinstance(error, qem_dask.QemError) or "memory" in str(error).lower():
                mutant.rename(original.with_suffix(f".{run}.finding"))
                place = traceback.extract_tb(error.__traceback__)[-1]
                yield f"{original.name}, run {run}: {error!r:.200} at {place.filename}:{place.lineno}"


def main(folder, seed, runs):
    warnings.simplefilter("ignore")
    originals = sorted(Path(folder).glob("*.qem"))
    for original in originals:  # this also starts the threads, whose stacks count against the cap
        read_in_every_way(original)
    if psutil.LINUX:  # the others enforce no such cap
        limit = psutil.Process().memory_info().data + _MEMORY_HEADROOM
        psutil.Process().rlimit(psutil.RLIMIT_DATA, (limit, limit))
    for original in originals:
        for finding in findings(original, seed, int(runs)):
            print(finding, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

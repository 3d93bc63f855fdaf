"""Feeds mutated files to the readers. test_fuzz.py runs a few cases; for a long run:

NUMBA_BOUNDSCHECK=1 python -m tests.files.fuzz --seconds 600
"""

import argparse
import faulthandler
import itertools
import random
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from puffer_ext.arrays.ndarray import column_of
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import Recording
from puffer_ext.files.recording import shard_paths
from puffer_ext.files.report import inspect_path
from sb3_bridge.observations import stores_of
from tests.files.support import KINDS, load, make, read_contents, record_counter, write_contents

METHODS = ("auto", "delta", "zstd1", "lz4-block", "rle", "none")
NUMBERS = (0, 1, -1, 2, 15, 16, 17, 255, 2**16, 2**31 - 1, 2**32, 2**40, 2**63 - 1, 2**64)
VALUES = (*NUMBERS, None, True, False, 0.5, float("nan"), "", "Dict", "her", "O", [], [0], {})


def make_samples(folder):
    """Return the paths of good files of every kind."""
    paths = []
    for number, (kind, method) in enumerate(zip(KINDS, METHODS, strict=True)):
        for name, buffer in {
            kind: make(kind, 53),
            method: make("plain", 21, compression_method=method),
        }.items():
            paths.append(folder / f"{number}-{name}")
            buffer.save(paths[-1])
        paths += shard_paths(record_counter(folder / f"{number}", 37, method=method))
    return paths


def damage_bytes(raw, rng):
    """Do what disks and transfers do."""
    raw = bytearray(raw)
    for _ in range(rng.choice((1, 1, 2, 8))):
        at, length = rng.randrange(len(raw) + 1), rng.choice((1, 8, 512))
        span = slice(at, at + length)
        match rng.randrange(6):
            case 0:
                raw[at : at + 1] = bytes(b ^ 1 << rng.randrange(8) for b in raw[at : at + 1])
            case 1:
                raw[span] = rng.randbytes(len(raw[span]))
            case 2:
                raw[span] = bytes(len(raw[span]))
            case 3:
                raw[at:at] = raw[span]
            case 4:
                del raw[span]
            case 5:
                del raw[at:]
    return bytes(raw)


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def falsify(contents, rng):
    """Do what a faulty writer would: change a claim or an array, under right checksums."""
    if rng.random() < 0.4:
        parent, key = rng.choice(list(places(contents.meta)))
        if rng.random() < 0.1:
            del parent[key]
        elif type(parent[key]) is int and rng.random() < 0.7:
            parent[key] = rng.choice((*NUMBERS, parent[key] + 1, parent[key] - 1))
        else:
            parent[key] = rng.choice(VALUES)
        return
    name = rng.choice(sorted(contents.arrays))
    array = contents.arrays.pop(name)
    flat = array.reshape(-1)
    if rng.random() < 0.2 or not flat.size:
        shapes = (flat[1:], np.tile(flat, 2), flat[:0], flat.view(np.uint8), array[np.newaxis])
        contents.arrays[name if rng.random() < 0.8 else "other"] = rng.choice(shapes)
        return
    if flat.dtype.kind in "iu" and rng.random() < 0.5:
        flat[rng.randrange(flat.size)] = np.array(rng.choice(NUMBERS[:-1])).astype(flat.dtype)
    else:
        flat.view(np.uint8)[rng.randrange(flat.nbytes)] ^= 1 << rng.randrange(8)
    contents.arrays[name] = array


def read_everything(path):
    if path.name.endswith(".safetensors"):
        recording = Recording(path.parent)
        assert sum(len(batch.rewards) for batch in recording.batches(50)) == len(recording)
        return
    buffer = load(path)
    for store in stores_of(buffer):
        store.check()
        for number in range(store.columns):
            column = column_of(store, number)
            for row in range(store.filled):
                assert column[row].shape == column.shape[1:]
            batch = np.ones(column.shape[1:], column.dtype)
            column[buffer.pos] = batch
            assert (column[buffer.pos] == batch).all()
        store.check()


def run_case(samples, folder, seed):
    """Mutate one file and read it. Damage must be refused; false claims, refused or harmless."""
    rng = random.Random(seed)
    sample = rng.choice(samples)
    path = folder / ("case.shard.safetensors" if sample.suffix else "case")
    if must_refuse := rng.random() < 0.3:
        raw = sample.read_bytes()
        path.write_bytes(damaged := damage_bytes(raw, rng))
        must_refuse = damaged != raw
    else:
        contents = read_contents(sample)
        for _ in range(rng.choice((1, 1, 1, 3))):
            falsify(contents, rng)
        write_contents(path, contents)
    whole = False
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            whole = inspect_path(path)["whole"]
            read_everything(path)
    except (DamagedDataError, UsageError):
        assert not (whole and must_refuse)
        return "refused"
    assert whole and not must_refuse
    return "read"


def main():
    parser = argparse.ArgumentParser(description="Fuzz the readers of buffers and recordings.")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    faulthandler.enable()
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as name:
        samples, cases = make_samples(Path(name)), Path(name, "cases")
        cases.mkdir()
        deadline = time.monotonic() + args.seconds
        for seed in itertools.count(args.first_seed):
            if time.monotonic() > deadline:
                break
            faulthandler.dump_traceback_later(120, exit=True)  # A hang ends the run as a failure.
            try:
                outcomes[run_case(samples, cases, seed)] += 1
            except Exception as error:
                outcomes["failed"] += 1
                print(f"seed {seed}: {error!r:.300}", flush=True)
    print(f"{outcomes.total()} cases from seed {args.first_seed}: {dict(outcomes)}")
    raise SystemExit(bool(outcomes["failed"]))


if __name__ == "__main__":
    main()

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puffer_ext.codec import Packed, parse_method
from puffer_ext.codec.delta.chunks import END, START, count_records
from puffer_ext.codec.delta.records import PADDING
from puffer_ext.codec.planes import Interleaving, from_planes, to_planes
from puffer_ext.errors import DamagedDataError
from puffer_ext.store import SegmentStore
from tests.core import reference
from tests.core.reference import METHODS, assert_same, drifting

STAGES = [stage for name in METHODS if (stage := parse_method(name).stage)]
seeds = st.integers(0, 2**32)
widths = st.one_of(st.integers(64, 600), st.sampled_from([64, 448, 512, 513, 4096, 7056]))
changes = st.sampled_from([0, 0.002, 0.05, 0.4, 0.85, 1])


def packed(base, chunk, steps):
    data = np.frombuffer(base.tobytes() + chunk + bytes(PADDING), np.uint8)
    job = [0, len(base), len(base) + len(chunk), 0, steps, steps - 1]
    return Packed(data, np.array([job], np.int64), len(base))


def decoded(batch, rows):
    out = np.empty((rows, batch.width), np.uint8)
    batch.decode(out.reshape(-1))
    return out


@given(seeds, widths, changes)
def test_kernels_write_and_read_the_reference_format(seed, width, change):
    series = drifting(seed, 5, (width,), change)
    store = SegmentStore(1, 5, (width,), np.uint8, "delta")
    for t, row in enumerate(series):
        store.write(store.batch(t)[0:1], row[None])
    written = store.pack_segments(np.array([0])).packed
    expected = reference.chunk(series)
    assert written.data[written.jobs[0, START] : written.jobs[0, END]].tobytes() == expected
    assert_same(decoded(packed(series[-1], expected, 5), 5), series)


@given(seeds, widths, changes, st.data())
def test_a_cut_off_chunk_raises(seed, width, change, data):
    series = drifting(seed, 4, (width,), change)
    chunk = reference.chunk(series)
    cut = data.draw(st.integers(0, len(chunk) - 1))
    with pytest.raises(DamagedDataError, match="does not decode"):
        decoded(packed(series[-1], chunk[:cut], 4), 4)


@given(seeds, widths, changes, st.lists(st.tuples(seeds, st.integers(0, 255)), max_size=8))
def test_a_scrambled_chunk_decodes_only_if_it_parses(seed, width, change, edits):
    series = drifting(seed, 4, (width,), change)
    chunk = bytearray(reference.chunk(series))
    for place, value in edits:
        chunk[place % len(chunk) % (1 + place // 7 % len(chunk))] = value  # mostly in the masks
    batch = packed(series[-1], bytes(chunk), 4)
    count = count_records(batch.data, batch.jobs[:, [START, END]], width)[0]
    fenced = np.full((6, width), 0xAA, np.uint8)
    try:
        batch.decode(fenced[1:5].reshape(-1))
    except DamagedDataError:
        assert count < 3
    else:
        assert count >= 3 or count == -1
    assert (fenced[[0, 5]] == 0xAA).all()


@given(st.lists(st.integers(-3, 300) | st.integers(-(2**63), 2**63 - 1), min_size=6, max_size=6))
def test_no_job_reaches_outside_its_arrays(job):
    fenced = np.full((6, 64), 0xAA, np.uint8)
    batch = Packed(np.zeros(200 + PADDING, np.uint8), np.array([job], np.int64), 64)
    try:
        batch.decode(fenced[1:5].reshape(-1))
    except DamagedDataError as error:
        assert "damaged" in str(error)
    assert (fenced[[0, 5]] == 0xAA).all()


def test_offsets_beyond_four_gigabytes():
    series = drifting(0, 4, (100,))
    near = packed(series[-1], reference.chunk(series), 4)
    far = 2**32 + 5
    data = np.zeros(far + len(near.data), np.uint8)  # untouched, so not resident
    data[far:] = near.data
    jobs = near.jobs.copy()
    jobs[:, : END + 1] += far
    assert_same(decoded(Packed(data, jobs, 100), 4), series)


runs = st.lists(st.tuples(st.binary(max_size=200), st.integers(1, 400)), min_size=1, max_size=5)


@given(st.sampled_from(STAGES), runs)
def test_every_stage_gives_back_what_it_sealed(stage, runs):
    pieces = [text + text[-1:] * repeats for text, repeats in runs]
    packets = b"".join(stage.seal(memoryview(piece)) for piece in pieces)
    assert len(packets) <= sum(len(piece) + 8 for piece in pieces)
    assert stage.unseal(memoryview(packets), 10_000) == b"".join(pieces)


@pytest.mark.parametrize("stage", STAGES, ids=str)
def test_runs_longer_than_sixteen_bits_shrink_and_come_back(stage):
    data = b"\x07" * 70_000
    packet = stage.seal(memoryview(data))
    assert len(packet) < 1000
    assert stage.unseal(memoryview(packet), len(data)) == data
    with pytest.raises(DamagedDataError, match="claims to hold 70000"):
        stage.unseal(memoryview(packet), len(data) - 1)


@given(st.sampled_from(STAGES), seeds, st.integers(0, 7))
def test_a_damaged_packet_raises_or_keeps_its_size(stage, place, bit):
    data = reference.coarse_noise(0, 1, (1024,)).tobytes()
    packet = bytearray(stage.seal(memoryview(data)))
    with pytest.raises(DamagedDataError):
        stage.unseal(memoryview(packet)[: 1 + place % (len(packet) - 1)], 4096)
    packet[place % len(packet)] ^= 1 << bit
    try:
        assert len(stage.unseal(memoryview(packet), 4096)) == len(data)
    except DamagedDataError as error:
        assert stage.name in str(error)


@given(
    seeds,
    st.integers(1, 120),
    st.integers(1, 5) | st.integers(1, 40),
    st.sampled_from([1, 1, 3, 4]),
)
def test_planes_equal_a_transpose(seed, pixels, channels, cell):
    data = drifting(seed, 2, (pixels, channels, cell), 1)
    order = Interleaving(pixels, channels, cell)
    planes = to_planes(data.reshape(2, -1), order)
    assert_same(planes, data.transpose(0, 2, 1, 3).reshape(2, -1))
    assert_same(from_planes(planes.copy(), order), data.reshape(2, -1))


@pytest.mark.slow
@pytest.mark.parametrize("path", ["portable", "wide"])
def test_both_vector_paths_pass_with_bounds_checks_on(path):
    # The store's kernels take long to compile, and only the codec inside them differs by path.
    names = [
        "test_codec.py",
        "test_pixels.py",
        *["test_store.py", "test_frames.py"] * (path == "portable"),
    ]
    files = [Path(__file__).with_name(name) for name in names]
    files += ["-k", "not held_once and not index_back"]  # long runs that only measure memory
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-m", "not slow", *files],
        env={**os.environ, "PUFFER_EXT_SIMD": path, "NUMBA_BOUNDSCHECK": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert " passed" in run.stdout

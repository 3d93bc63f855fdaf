"""What `store/protocol.py` promises, asked of every storage. A new one gets a line in STORAGES.

tests/device/test_storage.py asks the same of the storages on a device.
"""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.store.dense import DenseRows
from puffer_ext.store.framing import framing_for
from puffer_ext.store.policy import FRAMES, PIXELS
from puffer_ext.store.pool.pool import FramePool
from puffer_ext.store.ring.coded import CodedFrames
from puffer_ext.store.ring.parts import Parts
from puffer_ext.store.rows import RowType
from puffer_ext.store.segments.coded import CodedSegments
from puffer_ext.store.stacks import FLAT, Stack
from tests.core.reference import assert_same, drifting

LANES, RUN = 12, 5
SLOTS, ENVS = LANES * RUN, 3
ZSTD = Stage("zstd", 1)
SCRATCH = Path(tempfile.gettempdir())  # its files have no names


def stack_for(size):
    return Stack(2) if size >= 128 else FLAT


def pool_for(size, encoding, run=1):
    """Narrower rows are never given to a pool."""
    if size < 64:
        return DenseRows(size)
    framing = framing_for(RowType((size,), np.uint8), stack_for(size))
    return FramePool(SLOTS, ENVS if run == 1 else LANES, framing, encoding, run)


class Restless(Parts):
    """Goes on to another part after every write."""

    def __init__(self, size):
        super().__init__(ENVS, DenseRows(size))
        self._size, self.turn = size, 0

    def write(self, slots, rows):
        super().write(slots, rows)
        self.turn += 1
        known = list(self.by_number.values())
        new = [DenseRows(self._size), CodedFrames(ENVS, self._size, FLAT, ZSTD)]
        new.append(pool_for(self._size, PIXELS))
        self.switch([*known, *new][self.turn * 7 % (len(known) + 3)])


STORAGES = {
    "dense, growing": DenseRows,
    "dense, claimed": lambda size: DenseRows(size, SLOTS),
    "dense, in a file": lambda size: DenseRows(size, folder=SCRATCH),
    "frames, in a file": lambda size: CodedFrames(ENVS, size, FLAT, folder=SCRATCH),
    "frames": lambda size: CodedFrames(ENVS, size, FLAT),
    "frames, stacked and staged": lambda size: CodedFrames(ENVS, size, stack_for(size), ZSTD),
    "segments": lambda size: CodedSegments(LANES, RUN, size),
    "segments, staged": lambda size: CodedSegments(LANES, RUN, size, ZSTD),
    "pool": lambda size: pool_for(size, FRAMES),
    "pool, coded": lambda size: pool_for(size, PIXELS),
    "pool of runs, staged": lambda size: pool_for(size, PIXELS._replace(stage=ZSTD), RUN),
    "parts": Restless,
}

ends = st.integers(0, SLOTS)
spans = st.builds(range, ends, ends)
batches = st.builds(lambda a, b: range(a - a % ENVS, b - b % ENVS), ends, ends)
steps = st.builds(range, ends, ends, st.just(RUN))
scattered = st.sets(st.integers(0, SLOTS - 1)).map(lambda s: np.array(sorted(s), np.int64))
sizes = st.sampled_from([1, 64, 130, 5000])


@pytest.mark.parametrize("name", STORAGES)
@given(size=sizes, data=st.data())
def test_it_holds_what_an_array_would(name, size, data):
    assert_acts_as_an_array(STORAGES[name](size), size, data)


def assert_acts_as_an_array(storage, size, data):
    dense = np.zeros((SLOTS, size), np.uint8)
    for turn in range(data.draw(st.integers(0, 8))):
        if data.draw(st.integers(0, 3)):
            slots = data.draw(spans | batches | steps | scattered | st.just(range(SLOTS)))
            rows = drifting(turn, len(slots), (size,), data.draw(st.sampled_from([0, 0.05, 1])))
            storage.write(slots, rows)
            dense[slots] = rows
            rows[...] = 9  # it must have made a copy
        else:
            slots = data.draw(spans | st.just(range(SLOTS)))
            storage.erase(slots)
            dense[slots] = 0
        storage.check()

        run = data.draw(st.sampled_from([1, 2, RUN]))
        ids = data.draw(st.lists(st.integers(0, SLOTS // run - 1), max_size=9))
        ids = np.array(ids, np.int64).reshape(2 - len(ids) % 2, -1 if ids else 0)
        expected = dense.reshape(-1, run * size)[ids].reshape(-1, size)
        batch = storage.read(ids, run)
        assert_same(batch, expected)
        assert batch.ctypes.data % 64 == 0 or not batch.size
        batch[...] = 9  # and so must a read
        if (packed := storage.pack(ids, run)) is not None:
            out = np.empty(len(expected) * max(size, 64), np.uint8)
            packed.decode(out)
            assert_same(out.reshape(-1, max(size, 64))[:, :size], expected)
    assert_same(storage.read(np.arange(SLOTS)), dense)


@pytest.mark.parametrize("name", STORAGES)
def test_it_counts_its_bytes_and_does_not_grow_when_overwritten(name):
    storage = STORAGES[name](5000)
    assert_stays_small(storage, lambda: storage.held_bytes)


def assert_stays_small(storage, held_bytes, laps=12):
    held = []
    for lap in range(laps):
        storage.write(range(SLOTS), drifting(lap, SLOTS, (5000,), 1))
        held.append(held_bytes())
    assert SLOTS * 5000 <= min(held) <= max(held) < 1.5 * SLOTS * 5000

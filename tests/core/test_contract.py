"""What `engines/base.py` promises, asked of every engine. A new one gets a line in ENGINES.

The rows come as stores hand them over: in one block or two, and interleaved or not.
tests/device/test_storage.py asks the same of the engines on a device.
"""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puffer_ext.codec import Packed
from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.planes import from_planes
from puffer_ext.engines import registry
from puffer_ext.engines.base import Engine, Grid, ReadOnlyEngine
from puffer_ext.engines.encoding import DELTA, DENSE, FRAMES, PIXELS, SPRITES
from puffer_ext.engines.owned import Owned
from puffer_ext.engines.pieces import whole
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import FLAT, possible_stacks
from puffer_ext.memory.slots import as_array
from tests.core.reference import assert_same, drifting

SAMPLED, BY_ENV = Grid(10, 2, 3), Grid(5, 1, 12, by_env=True)
SLOTS = SAMPLED.slots
ZSTD = Stage("zstd", 1)
SCRATCH = Path(tempfile.gettempdir())  # its files have no names
ENGINES = {
    "dense": (SAMPLED, DENSE, None),
    "dense, in a file": (SAMPLED, DENSE, SCRATCH),
    "chunks": (SAMPLED, DELTA, None),
    "chunks, in a file": (SAMPLED, DELTA, SCRATCH),
    "chunks, staged": (SAMPLED, DELTA._replace(stage=ZSTD), None),
    "frames": (SAMPLED, FRAMES, None),
    "pixels": (SAMPLED, PIXELS, None),
    "pixels by env, staged": (BY_ENV, PIXELS._replace(stage=ZSTD), None),
    "sprites": (SAMPLED, SPRITES, None),
    "sprites, in a file": (SAMPLED, SPRITES, SCRATCH),
    "sprites by env": (BY_ENV, SPRITES, None),
    "segments": (BY_ENV, DELTA, None),
    "segments, staged": (BY_ENV, DELTA._replace(stage=ZSTD), None),
    "segments, dense": (BY_ENV, DENSE, None),
}
SHAPES = [(1,), (64,), (2, 65), (2, 50, 50), (40, 30, 4)]

ends = st.integers(0, SLOTS)
spans = st.builds(range, ends, ends)
scattered = st.lists(st.integers(0, SLOTS - 1), unique=True).map(lambda s: np.array(s, np.int64))


def engine_for(name, shape, stack=FLAT):
    grid, encoding, folder = ENGINES[name]
    if encoding != DENSE and not (grid.by_env and encoding.codec is DELTA.codec):
        encoding = encoding._replace(stack=stack)
    return registry.new_engine(grid, RowType(shape, np.uint8), encoding, folder=folder)


def test_every_engine_is_asked():
    named = {*registry.LAYOUTS.values(), *sum(registry._ENGINES.values(), ())}
    writable = {kind for kind in named if not issubclass(kind, ReadOnlyEngine)}
    assert {type(engine_for(name, (64,))) for name in ENGINES} == writable


@pytest.mark.parametrize("name", ENGINES)
@given(data=st.data())
def test_it_holds_what_an_array_would(name, data):
    is_framed = ENGINES[name][1].codec not in (DENSE.codec, DELTA.codec)  # of 64 bytes or more
    shape = data.draw(st.sampled_from(SHAPES[is_framed:]))
    stacks = possible_stacks(shape, int(np.prod(shape)))[-2:]
    engine = engine_for(name, shape, data.draw(st.sampled_from([FLAT, *stacks])))
    dense = assert_acts_as_an_array(engine, data)

    owned = Owned(np.zeros(engine.grid.batches, np.uint8), 0, engine.grid.envs)
    description, arrays = engine.export(owned)
    arrays = {key: whole(array) for key, array in arrays.items()}
    grid = engine.grid._replace(by_env=False)
    kind = registry.LAYOUTS[description["layout"]]
    loaded = kind.restore(description, arrays, owned, grid, engine.row, None)
    assert_acts_as_an_array(loaded, data, dense, turns=2)


def as_given(engine, rows, data):
    """As `add` and the arrays hand them over."""
    images = rows.reshape(len(rows), *engine.row.shape)
    if images.ndim == 4 and data.draw(st.booleans()):  # as VecTransposeImage leaves them
        images = np.ascontiguousarray(images.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    values = np.split(images, 2 if len(rows) % 2 == 0 and data.draw(st.booleans()) else 1)
    return engine.row.rows(values, len(rows))


def assert_acts_as_an_array(engine, data, dense=None, turns=8):
    grid, size = engine.grid, engine.size
    dense = np.zeros((SLOTS, size), np.uint8) if dense is None else dense
    steps = st.integers(0, grid.batches - 1).map(
        lambda n: range(n * grid.envs, (n + 1) * grid.envs)
    )
    for turn in range(data.draw(st.integers(0, turns))):
        slots = data.draw(spans | steps | scattered | st.just(range(SLOTS)))
        if data.draw(st.integers(0, 3)) and len(slots):
            rows = drifting(turn, len(slots), (size,), data.draw(st.sampled_from([0, 0.05, 1])))
            if data.draw(st.booleans()):
                engine.reserve(slots)
            dense[as_array(slots)] = rows
            engine.write(slots, as_given(engine, rows, data), data.draw(st.booleans()))
            rows[...] = 9  # it must have made a copy
        else:
            engine.erase(slots)
            engine.release(draining=data.draw(st.booleans()))
            if type(engine).erase is not Engine.erase:
                dense[as_array(slots)] = 0
        engine.check()
        assert 0 <= engine.disk_bytes <= engine.held_bytes
        assert_reads(engine, dense, data)
    assert_same(engine.read(np.arange(SLOTS, dtype=np.int64)), dense)
    return dense


def assert_reads(engine, dense, data):
    grid, size = engine.grid, engine.size
    run = data.draw(st.sampled_from([1, 2, grid.batches]))
    firsts = data.draw(st.lists(st.integers(0, SLOTS - 1 - (run - 1) * grid.envs), max_size=9))
    slots = np.array(firsts, np.int64)
    slots = slots if len(slots) % 2 or run > 1 else slots.reshape(2, len(slots) // 2)
    expected = dense[grid.spread(slots, run)]
    batch = engine.read(slots, run)
    assert_same(batch, expected)
    assert batch.ctypes.data % 64 == 0 or not batch.size
    batch[...] = 9  # a read makes a copy too
    found = engine.pack(slots, run) if slots.size else None
    if found and isinstance(found.packed, Packed):
        out = np.empty(len(expected) * found.depth * found.packed.width, np.uint8)
        found.packed.decode(out)
        rows = np.ascontiguousarray(out.reshape(len(expected), -1)[:, :size])
        assert_same(from_planes(rows, found.order), expected)


@pytest.mark.parametrize("name", ENGINES)
def test_it_counts_its_bytes_and_does_not_grow_when_overwritten(name):
    engine = engine_for(name, (5000,))
    assert_stays_small(engine, lambda: engine.held_bytes)


def assert_stays_small(engine, held_bytes, laps=12):
    held = []
    for lap in range(laps):
        noise = drifting(lap, SLOTS, (5000,), 1)
        for start in range(0, SLOTS, envs := engine.grid.envs):
            engine.write(range(start, start + envs), engine.row.rows([noise[start:][:envs]], envs))
        held.append(held_bytes())
    assert SLOTS * 5000 <= min(held) <= max(held) < 1.5 * SLOTS * 5000


# A new atlas may take more, as the write goes on without one if the disk is full.
@pytest.mark.parametrize("name", ["dense, in a file", "chunks, in a file"])
def test_a_write_that_was_reserved_takes_no_more_disk(name):
    engine = engine_for(name, (5000,))
    for start in range(0, SLOTS, 6):
        slots = range(start, start + 6)
        engine.reserve(slots)
        taken = engine.disk_bytes
        engine.write(slots, engine.row.rows([drifting(start, 6, (5000,), 1)], 6))
        assert engine.disk_bytes == taken

"""Sprite records and their atlases: exact, small, and freed as a ring goes round."""

import pickle
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import puffer_ext
from puffer_ext.auto import chooser
from puffer_ext.codec.pixel.canvas import Geometry, space_for
from puffer_ext.codec.runtime.jit import BYTES, INT, kernel
from puffer_ext.codec.sprites import records
from puffer_ext.engines.frames.atlases import Atlases
from puffer_ext.errors import DamagedDataError
from puffer_ext.store import HostStore
from tests.core.reference import (
    assert_same,
    drifting,
    scrolling,
    sprite_frame,
    sprite_play,
    state_of,
)
from tests.core.test_frames import ORDERS
from tests.core.test_store import extend, reloaded, replay

FROZEN = Path(__file__).parents[1] / "fixtures/files/v3/arrays-sprites.safetensors"
GEOMETRY = Geometry(3 * 32 * 48, 1, 48, 32 * 48)


def has_sprites(store):
    return "sprites" in state_of(store)[0]["parts"][-1].get("codecs", ())


def filled(frames, steps=None, **options):
    array = puffer_ext.zeros(
        (steps or len(frames), frames.shape[1]), frames.shape[2:], "u1", **options
    )
    for step, batch in enumerate(frames):
        array[step % len(array)] = batch
    return array


def held(array):
    return array.stats()["held_bytes"]


@pytest.mark.parametrize("order", ORDERS)
def test_auto_takes_them_in_any_order_of_axes(order):
    frames = sprite_play(0, 601)
    series = ORDERS[order](frames)
    store = replay(series)
    assert has_sprites(store)
    assert store.stats()["held_bytes"] < frames.size / (2 if "stack" in order else 4)
    extend(reloaded(store), series[:60], 570)


def test_envs_at_rest_do_not_hide_what_the_others_need():
    """A sample of such wide rows has room for the past of only one env."""
    frames = sprite_play(7, 200, (3, 64, 64), envs=8)
    frames[:, ::2] = drifting(0, 200, (4, 3, 64, 64), 0.001)
    array = filled(frames)
    assert has_sprites(array.store)
    assert held(array) < frames.size / 8


def test_one_lucky_trial_does_not_change_the_codec(monkeypatch):
    """As when a 3D game stands still for a moment. Each of its frames would join the atlas."""
    frames, sizes = scrolling(0, 400, (3, 32, 48)), iter([4608, 4608, 10])
    monkeypatch.setattr(chooser, "sprite_bytes", lambda *_: next(sizes, 4608))
    monkeypatch.setattr(Atlases, "__init__", lambda *_: pytest.fail("it took sprites"))
    assert_same(filled(frames)[np.arange(400)], frames)
    assert next(sizes, None) is None


def test_a_rollout_takes_them_with_and_without_clear():
    tensor = puffer_ext.zeros_segments((4, 128), (3, 32, 48), torch.uint8)
    for seed in range(4):
        steps = torch.from_numpy(sprite_play(seed, 128, envs=4))
        if seed == 2:
            tensor.clear()
        for step, batch in enumerate(steps):
            tensor[0:4, step] = batch
        assert torch.equal(tensor[torch.tensor([3, 0])], steps.transpose(0, 1)[[3, 0]])
        assert tensor.stats()["ratio"] > 5


def records_of(store):
    """Each slot's record and its atlas."""
    meta, arrays = state_of(store)
    (part,) = meta["parts"]
    codec, _, base, size = arrays["0/frames"].T
    data = np.split(arrays["0/bytes"], size.cumsum())
    ids = np.flatnonzero(codec == part["codecs"].index("atlas"))
    atlases = np.split(arrays["0/atlases"], arrays["0/atlas_sizes"].cumsum())
    return [(data[own], atlases[ids.searchsorted(base[own])]) for own in arrays["0/slots"]]


def test_the_records_are_as_the_format_says():
    frames = sprite_play(1, 400)
    found = records_of(filled(frames).store)
    for (record, atlas), frame in [*zip(found, frames.reshape(800, -1), strict=True)][::9]:
        assert_same(sprite_frame(record, atlas, GEOMETRY), frame)


@kernel(BYTES, records.SHEET, INT, BYTES, INT, BYTES)
def _draw(space, sheet, size, atlas, used, out):
    result = records.draw(space, sheet, size, atlas, used)
    records.copy_frame(space, sheet, out, 0, False)
    return result


@given(
    seed=st.integers(0, 2**32),
    geometry=st.sampled_from([Geometry(900, 1, 20, 300), Geometry(700), Geometry(1200, 1, 7, 300)]),
)
def test_any_tokens_are_drawn_or_refused_as_by_the_reference(seed, geometry):
    random, sheet = np.random.default_rng(seed), records.sheet_for(geometry)
    atlas = random.integers(0, 256, 3000 + records.PADDING, np.uint8)
    record, left = bytearray(int(random.integers(900)).to_bytes(3, "little")), sheet.pixels
    while left:
        kind = int(random.integers(8 if sheet.pixels - left >= sheet.above else 6))
        code = int(
            random.integers(
                min(records.LENGTHS.searchsorted(left, "right"), 8 if kind == 5 else 32)
            )
        )
        length, shift = records.LENGTHS[code], int(random.integers(left - sheet.pixels, 1500))
        operands = {3: random.bytes(1), 4: (shift % 2**24).to_bytes(3, "little")}
        record += bytes([kind << 5 | code])
        record += random.bytes(length * sheet.planes) if kind == 5 else operands.get(kind, b"")
        left -= length
    for _ in range(12):  # as it was made, and then with ever more damage
        space, frame = space_for(sheet)[0], np.empty(sheet.width, np.uint8)
        space[sheet.record :][: len(record)] = record
        is_sound = _draw(space, sheet, len(record), atlas, 3000, frame) == 0
        expected = sprite_frame(record, atlas[:3000], geometry)
        assert is_sound == (expected is not None)
        assert not is_sound or np.array_equal(frame, expected)
        record[random.integers(len(record))] ^= 1 << int(random.integers(8))


def test_damaged_tables_are_refused_or_stay_within_the_store():
    meta, arrays = state_of(filled(sprite_play(2, 400)).store)
    random, refused = np.random.default_rng(0), 0
    for name in ["0/frames", "0/slots", "0/atlas_sizes", "0/bytes"] * 25:
        broken = arrays[name].copy()
        broken.flat[random.integers(min(broken.size, 60))] = random.choice([0, 1, 2, 3, 7, 200])
        try:
            store = HostStore.from_state(meta, arrays | {name: broken})
        except DamagedDataError:
            refused += 1
        else:
            store.check()
            store.read(np.arange(800))
    assert refused > 30


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("level_steps", [20, 150, 10**6])
def test_atlases_are_freed_as_the_ring_goes_round(level_steps, on_disk, tmp_path):
    frames, folder = sprite_play(3, 3000, level_steps=level_steps), tmp_path if on_disk else None
    for steps in (2150, 3000):
        ring = filled(frames[:steps], 600, storage_dir=folder)
        live = np.arange(steps - 600, steps)
        ring.store.check()
        assert has_sprites(ring.store)
        assert_same(ring[live % 600], frames[live])
        assert held(ring) <= 1.5 * held(filled(frames[live], storage_dir=folder)) + 115_000


def test_atlases_are_freed_under_scattered_writes():
    frames, random = sprite_play(4, 4000), np.random.default_rng(0)
    array, latest = filled(frames[:600]), np.arange(600)
    for step in range(600, 4000):
        array[row := int(random.integers(600))] = frames[step]
        latest[row] = step
    array.store.check()
    assert_same(array[np.arange(600)], frames[latest])
    assert held(array) <= 1.5 * held(filled(frames[np.sort(latest)])) + 115_000


@pytest.mark.parametrize("order", ["channel-first", "channel-last"])
def test_frames_are_stored_as_they_are_when_no_atlas_can_be_had(order, monkeypatch):
    play = partial(sprite_play, shape=(3, 33, 47))  # whose pixels make no whole vectors
    frames = ORDERS[order](np.concatenate([play(5, 100), play(6, 500, level_steps=10)]))
    array = filled(frames[:100], 600)
    assert has_sprites(array.store)

    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(Atlases, "free_slab", refuse)
    array[100:] = frames[100:]
    array.store.check()
    assert_same(pickle.loads(pickle.dumps(array))[np.arange(600)], frames)


def test_an_array_that_has_grown_gets_larger_atlases():
    frames = sprite_play(6, 3000)
    array = filled(frames[:200])
    array.resize(frames.shape)
    for step in range(200, 3000):
        array[step] = frames[step]
    assert_same(array[np.arange(3000)], frames)
    assert held(array) < 1.3 * held(filled(frames))


def test_the_frozen_file_opens_whole():
    array = puffer_ext.load(FROZEN)["frames"]
    assert has_sprites(array.store)
    assert zlib.crc32(array[np.arange(16)].tobytes()) == 2959561002
    assert not array[16:].any()

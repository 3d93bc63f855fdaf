"""Numbers that are narrower than their dtype are held so, and always come back bit for bit."""

import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import puffer_ext
from puffer_ext.codec.narrowing.casts import casts_for
from puffer_ext.codec.narrowing.value_table import Channels, ValueTable
from puffer_ext.codec.planes import PLANAR
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.store import HostStore
from tests.core.reference import assert_same, drifting, scrolling, state_of
from tests.core.test_any_order import ORDERS, slack
from tests.core.test_store import reloaded
from tests.forking import FORK

IMAGE = 3, 24, 24
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
ODD = [-0.0, np.nan, np.inf, -np.inf, -1, 256, 0.5, 254.99998, 1e-45, 1e-39, 6e-8, 65520, 2.0**31]


def normalised(x):
    return (x.astype(np.float32) / 255 - MEAN) / STD


SCALINGS = {
    "whole numbers": lambda x: x.astype(np.float32),
    "x/255": lambda x: x.astype(np.float32) / 255,
    "x*(1/255)": lambda x: x * np.float32(1 / 255),
    "x/127.5-1": lambda x: x / np.float32(127.5) - np.float32(1),
    "1-x/255": lambda x: np.float32(1) - x / np.float32(255),
    "by channel": normalised,
    "by channel, float64": lambda x: normalised(x).astype(np.float64),
    "x/255, float64": lambda x: x / 255,
    "x/255, float16": lambda x: (x / 255).astype(np.float16),
    "x-128, int16": lambda x: x.astype(np.int16) - 128,
    "int64": lambda x: x.astype(np.int64),
}
SHAPES = {
    "channel-first": lambda x: x,
    "channel-last": lambda x: np.ascontiguousarray(np.moveaxis(x, -3, -1)),
    "a view of channel-last": lambda x: np.moveaxis(np.moveaxis(x, -3, -1).copy(), -1, -3),
    "flat": lambda x: x.reshape(*x.shape[:2], -1),
    "flat, channel-last": lambda x: np.moveaxis(x, -3, -1).reshape(*x.shape[:2], -1),
    "a stack": lambda x: np.concatenate([x[:-2], x[1:-1], x[2:]], axis=2),
}


def stored(steps, **options):
    array = puffer_ext.zeros(steps.shape[:2], steps.shape[2:], steps.dtype, **options)
    for step, batch in enumerate(steps):
        array[step] = batch
    return array


def held(steps, **options):
    array = stored(steps, **options)
    assert_same(array[np.arange(len(steps))], steps)
    return array.stats()["held_bytes"]


def names(array):
    return [narrowing.name for narrowing in array.store._parts.narrowings]


def latents(seed, steps, size):
    return np.random.default_rng(seed).standard_normal((steps, 2, size))


def as_bfloat16(values):
    return torch.from_numpy(values).bfloat16().float().numpy()


# Casts and tables by themselves.

CASTS = [
    (wide, name) for wide in ("f4", "f8", "i2", "i8", "u4") for name in casts_for(np.dtype(wide))
]


def every_value(name, wide):
    """All that the narrow type has, or a good many."""
    if name == "uint8/255":
        return np.arange(256).astype(wide) / np.dtype(wide).type(255)
    if name == "bfloat16":
        values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    elif np.dtype(name).itemsize == 4:
        values = np.random.default_rng(0).integers(1 << 32, size=9999, dtype=np.uint32).view(name)
    else:
        values = np.arange(1 << 8 * np.dtype(name).itemsize).astype(f"u{np.dtype(name).itemsize}")
        values = values.view(name)
    with np.errstate(invalid="ignore"):
        values = values.astype(np.float64)
    return values[(values == 0) | (np.abs(values) >= 2.0**-126)].astype(wide)


@pytest.mark.parametrize(("wide", "name"), CASTS)
def test_a_cast_takes_the_values_of_its_type_and_no_other(wide, name):
    cast, values = casts_for(np.dtype(wide))[name], every_value(name, wide)
    small = cast.narrowed(values.view(np.uint8), PLANAR)
    assert cast.could_fit(values)
    assert len(small) == len(values) * cast.narrow.itemsize
    assert_same(cast.widened(small[None]).view(wide)[0], values)
    assert not cast.widened(np.zeros((1, 8), np.uint8)).any()

    for other in casts_for(np.dtype(wide)).values():
        fits = cast.narrowed(every_value(other.name, wide).view(np.uint8), PLANAR) is not None
        assert fits == cast.covers(other), other.name
    with np.errstate(invalid="ignore"):
        odd = np.append(np.array(ODD).astype(wide), np.array([2**40 + 1]).astype(wide))
    known, row = {value.tobytes() for value in values}, np.zeros(10_000, wide)
    for value in odd if cast.narrow.itemsize < 4 else odd[-1:]:
        for place in (0, 4095, 4096, 9999):
            row[:], row[place] = 0, value
            fits = cast.narrowed(row.view(np.uint8), PLANAR) is not None
            assert fits == (value.tobytes() in known), value


def test_a_read_does_not_depend_on_whether_denormals_are_flushed():
    values = np.float32([1e-39, 6e-8, 3e-5, 1.5]).astype(np.float64).repeat(32).reshape(4, 1, 32)
    values[1:] = values[1:].astype(np.float16)
    arrays = [stored(values[at : at + 1] * np.tile([1, -1], 16)) for at in range(4)]
    expected = [array[0].tobytes() for array in arrays]
    torch.set_flush_denormal(True)
    try:
        assert [array[0].tobytes() for array in arrays] == expected
    finally:
        torch.set_flush_denormal(False)


@given(st.data(), st.sampled_from(["f2", "f4", "f8"]), st.sampled_from([(1, 1), (3, 1), (3, 4)]))
def test_a_table_gives_back_any_bits_that_it_took(data, dtype, channels):
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}")
    table, taken = ValueTable(np.dtype(dtype), 24, Channels(*channels)), []
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    count = data.draw(st.sampled_from([1, 2, 30, 256, 300]))
    pool = random.integers(np.iinfo(bits).max, size=count, dtype=bits)
    pool[: data.draw(st.integers(0, 1))] = 0
    for _ in range(8):
        rows = random.choice(pool, (9, 24)) * (random.random((9, 1)) < 0.9)
        codes = table.narrowed(rows.ravel().view(np.uint8), PLANAR)
        assert codes is not None or count > 256
        taken += [] if codes is None else [(codes, rows)]
    for codes, rows in taken:
        assert_same(table.widened(codes.reshape(9, 24)).view(bits), rows)


def test_an_image_of_the_one_value_whose_code_is_zero_is_not_taken_for_zeros():
    every = np.arange(256, dtype=np.float32).repeat(4).reshape(1, 32, 32) / 127.5 - 1
    steps = np.stack([every, *(np.full_like(every, value) for value in np.unique(every))])
    array = stored(steps)
    assert "table" in names(array)
    assert_same(np.asarray(array), steps)


# What is saved.


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_scaled_image_takes_what_its_bytes_would(scaling, shape):
    frames = scrolling(0, 150, IMAGE, envs=2)
    scaled, plain = SHAPES[shape](SCALINGS[scaling](frames)), SHAPES[shape](frames)
    assert held(scaled) < 1.15 * held(plain) + 20_000


def test_so_does_one_in_bfloat16():
    frames = torch.from_numpy(scrolling(0, 150, IMAGE, envs=2))
    arrays = [puffer_ext.zeros((150, 2), IMAGE, kind) for kind in (torch.uint8, torch.bfloat16)]
    for step, batch in enumerate(frames):
        arrays[0][step], arrays[1][step] = batch, batch / 255
    assert torch.equal(arrays[1], (frames / 255).bfloat16())
    assert arrays[1].stats()["held_bytes"] < 1.25 * arrays[0].stats()["held_bytes"]


@pytest.mark.parametrize("scaling", ["x/127.5-1", "by channel"])
@pytest.mark.parametrize("start", ["black", "a few values", "zeros", "NaN"])
def test_how_the_images_start_does_not_matter(scaling, start):
    frames = scrolling(0, 300, IMAGE, envs=2)
    frames[:3] = {"black": 0, "a few values": frames[:3] // 100 * 70}.get(start, frames[:3])
    scaled = SCALINGS[scaling](frames)
    scaled[:3] = {"zeros": 0, "NaN": np.nan}.get(start, scaled[:3])
    assert held(scaled) < 1.25 * held(frames) + 50_000


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ("i1", "i8"),
        ("i2", "i4"),
        ("u2", "f4"),
        ("i4", "i8"),
        ("f2", "f4"),
        ("f4", "f8"),
        ("?", "f4"),
    ],
)
def test_a_widened_number_takes_what_its_narrow_form_would(narrow, wide):
    values = latents(0, 300, 500)
    values = (
        values > 0 if narrow == "?" else values if "f" in narrow else (values * 1e8).astype(int)
    )
    small = values.astype(narrow)
    assert held(small.astype(wide)) < 1.02 * held(small)


def test_so_do_latents_in_bfloat16():
    values = as_bfloat16(latents(0, 300, 1024))
    assert held(values) < 0.53 * values.nbytes


def test_numbers_that_grow_move_on_to_a_wider_cast():
    values = (latents(0, 600, 200) * np.arange(600)[:, None, None]).astype(np.int64)
    array = stored(values)
    assert names(array)[-1] == "int16" and array.stats()["ratio"] > 3.5
    assert_same(np.asarray(array), values)


@pytest.mark.parametrize("scaling", ["x/255", "by channel"])
def test_a_rare_misfit_costs_only_its_own_rows(scaling):
    frames = scrolling(0, 1000, IMAGE, envs=2)
    scaled = SCALINGS[scaling](frames)
    scaled[[20, 400, 800]] = latents(0, 3, scaled[0, 0].size).reshape(3, 2, *IMAGE)
    assert held(scaled) < 1.25 * held(frames) + 150_000


def test_data_that_becomes_narrow_is_noticed():
    values = latents(0, 2000, 300)
    values[100:] = values[100:].astype(np.float16)
    assert held(values) < 0.5 * values.nbytes


WIDE_DATA = {
    "true floats": lambda: latents(0, 700, 400),
    "a first row of whole numbers": lambda: np.vstack(
        [latents(0, 1, 400) // 1, latents(0, 700, 400)]
    ),
    "mostly zeros": lambda: latents(0, 700, 400) * (latents(1, 700, 400) > 2),
    "less each frame's mean": lambda: (
        (x := scrolling(0, 300, IMAGE) / 255) - x.mean(axis=(2, 3, 4), keepdims=True)
    ),
}


@pytest.mark.parametrize("kind", WIDE_DATA)
def test_what_does_not_fit_is_stored_as_if_nothing_were_narrowed(kind):
    values = WIDE_DATA[kind]()
    array = stored(values)
    assert not names(array)
    assert array.stats()["held_bytes"] < 1.05 * held(values.view("V8"))


def test_none_narrows_nothing():
    values = drifting(0, 50, (2, 400), 1).astype(np.float32)
    assert held(values, compression="none") >= values.nbytes


def test_a_loop_with_true_floats_compiles_no_cast(monkeypatch):
    kernels = sys.modules[type(casts_for(np.dtype("f8"))["uint8"]).__module__]
    monkeypatch.setattr(kernels.Cast, "narrowed", lambda *_: pytest.fail("a cast was tried"))
    held(latents(0, 100, 400))


# Any mixture, in any order.

FORMS = [
    *(SCALINGS[name] for name in ("whole numbers", "x/255", "x/127.5-1", "by channel")),
    lambda x: x * np.float32(100),
    lambda x: as_bfloat16(x / np.float32(7)),
    lambda x: np.sin(x + np.arange(x.size).reshape(x.shape)).astype(np.float32),
    lambda x: np.zeros(x.shape, np.float32),
    lambda x: np.where(x > 250, np.float32(np.nan), x),
]
writes = st.tuples(
    st.integers(0, 19),
    st.integers(0, 1),
    st.sampled_from([slice(None), 0, 1]),
    st.sampled_from(FORMS),
    st.integers(1, 12),
)


@given(st.lists(writes, max_size=10), st.sampled_from(["auto", "delta", "zstd1"]), st.booleans())
def test_it_holds_what_an_array_would(tmp_path_factory, writes, method, on_disk):
    folder = tmp_path_factory.mktemp("rows") if on_disk else None
    pair = puffer_ext.zeros_pair((20, 2), IMAGE, "f4", compression=method, storage_dir=folder)
    dense, frames = np.zeros((2, 20, 2, *IMAGE), np.float32), scrolling(0, 40, IMAGE, envs=2)
    for turn, (first, column, envs, form, count) in enumerate(writes):
        for step in range(first, first + count):
            value = form(frames[step])[envs]
            pair[column][step % 20, envs] = dense[column, step % 20, envs] = value
        pair[0].store.check()
        if turn == 4:
            pair = pickle.loads(pickle.dumps(pair))
    for array, expected in zip(
        [*pair, *pickle.loads(pickle.dumps(pair))], [*dense] * 2, strict=True
    ):
        assert_same(np.asarray(array), expected)


@settings(max_examples=settings().max_examples // 4)
@example(ORDERS["uniform"], [2, 0, 0])
@given(st.sampled_from([*ORDERS.values()]), st.lists(st.integers(0, 3), min_size=1, max_size=3))
def test_rewrites_in_any_order_stay_bounded(order, kinds):
    forms = [as_bfloat16, np.round, np.positive, lambda x: np.round(x * (x > 2.5))]
    random, count, size = np.random.default_rng(0), 600, 512
    array, dense = puffer_ext.zeros(count, size, np.float32), np.zeros((count, size), np.float32)
    for lap, kind in enumerate(np.repeat(kinds, 2)):
        rows = order(random, count) if lap else np.arange(count)
        values = forms[kind](random.standard_normal((len(rows), size), np.float32)) + np.float32(0)
        for row, value in zip(rows.tolist(), values, strict=True):
            array[row] = dense[row] = value
    array.store.check()
    assert_same(np.asarray(array), dense)
    assert array.stats()["held_bytes"] <= 1.05 * dense.nbytes + slack(1, 4 * size)
    if kinds == [0] * len(kinds):
        assert array.stats()["peak_bytes"] <= 0.55 * dense.nbytes + slack(1, 4 * size)


# Saving, and the next rollout.


def test_a_loaded_table_goes_on_learning():
    frames = scrolling(0, 200, IMAGE, envs=2)
    frames[:100] //= 2
    scaled = normalised(frames)
    array = puffer_ext.zeros((200, 2), IMAGE, np.float32)
    array[:100] = scaled[:100]
    array = pickle.loads(pickle.dumps(array))
    array[100:] = scaled[100:]
    assert names(array) == ["table"] and not array.store._parts.older
    assert_same(np.asarray(array), scaled)


def test_the_next_rollout_starts_with_a_table_of_its_own():
    scaled = normalised(scrolling(0, 60, IMAGE, envs=2))
    old = stored(scaled).store
    new = old.successor()
    new.write_steps(0, scaled)
    assert new._parts.current.narrowing is not old._parts.current.narrowing
    assert new.stats()["held_bytes"] < 1.1 * old.stats()["held_bytes"]
    assert_same(reloaded(new).read(np.arange(120)), scaled.reshape(120, *IMAGE))


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_forked_child_writes_to_files_of_its_own(tmp_path, is_mixed):
    scaled = normalised(scrolling(0, 200, IMAGE, envs=2))
    scaled[150] += is_mixed * latents(0, 1, scaled[0, 0].size).reshape(2, *IMAGE)
    array = stored(scaled, storage_dir=tmp_path)

    def child():
        array[3] = scaled[3] = scaled[9]
        assert_same(np.asarray(array), scaled)

    process = FORK.Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert_same(np.asarray(array), scaled)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"name": "float8"}, "narrowing 'float8'.*Upgrade"),
        ({"name": "float32"}, "does not narrow"),
        ({"channels": [3, 7]}, "do not fit"),
        ({"channels": [3, 0]}, "do not fit"),
        ({"channels": [2, 576]}, "do not fit"),
        ({"channels": [1, 576]}, "table.0/values"),
    ],
)
def test_a_narrowing_that_makes_no_sense_is_refused(change, error):
    meta, arrays = state_of(stored(normalised(scrolling(0, 60, IMAGE, envs=2))).store)
    meta["narrowings"][0] |= change
    with pytest.raises((DamagedDataError, UsageError), match=error):
        HostStore.from_state(meta, arrays)


def test_a_long_write_that_is_narrowed_goes_in_as_few_pieces_as_any(monkeypatch):
    put, calls = HostStore._put, []
    monkeypatch.setattr(HostStore, "_put", lambda *given: calls.append(1) or put(*given))
    store, rows = HostStore(20_000, 1, (256,), np.float32), np.eye(256, dtype=np.float32)
    rows = rows[np.arange(20_000) % 256]
    store.write(range(0), rows[:0])
    store.write(range(20_000), rows)
    assert len(calls) < 200 and store.read(np.arange(20_000)).tobytes() == rows.tobytes()


@pytest.mark.parametrize("order", [np.arange, np.random.default_rng(0).permutation])
@pytest.mark.parametrize("numbers", [lambda x: x, lambda x: x / 127.5 - 1], ids=["whole", "scaled"])
def test_two_laps_after_many_of_true_floats_take_what_a_new_array_does(order, numbers):
    random = np.random.default_rng(0)
    old, new = (puffer_ext.zeros(300, (32, 32), np.float32) for _ in range(2))
    for lap in range(22):
        rows = random.random((300, 32, 32), np.float32)
        rows = numbers(np.floor(rows * 256)) if lap >= 20 else rows
        for step in order(300).tolist():
            old[step] = rows[step]
    new[:] = rows
    assert_same(old[np.arange(300)], rows)
    assert old.stats()["held_bytes"] <= 1.15 * new.stats()["held_bytes"]
    assert old.stats()["peak_bytes"] <= 1.1 * rows.nbytes

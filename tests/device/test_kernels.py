"""The kernels give the host's bytes, through the gather and launch code that CUDA uses."""

import mmap

import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from benchmarks.gpu.reads import ATARI, OCEAN
from puffer_ext.arrays.ndarray import column_of
from puffer_ext.arrays.segments import segments_tensor
from puffer_ext.codec.delta.chunks import BASE, DEST, END, START
from puffer_ext.device import TensorReader, work
from puffer_ext.device.work import Work, decode_into, most_records
from puffer_ext.store import HostStore, SegmentStore
from tests.device.support import (
    assert_reads,
    assert_same,
    drifting,
    flattened,
    read_store,
    segments_of,
    write,
)

pytestmark = pytest.mark.triton

# The interpreter is slow, and shrinking a failure under it would take many minutes.
quick = settings(max_examples=settings().max_examples // 3, phases=[Phase.explicit, Phase.generate])
# No change, a few bytes, most lines, and so many that the record is raw.
RATES = (0, 0.002, 0.05, 0.6, 1)
# Around the ends of a line, of a byte of the line mask, and of a block.
WIDTHS = st.sampled_from([1, 63, 64, 65, 448, 449, 511, 512, 513, 1024]) | st.integers(1, 2500)


@pytest.mark.parametrize("env", OCEAN)
def test_ocean_segments_are_exact(captured, launches, env):
    # Each step takes the interpreter long, so only one env is decoded at its whole horizon.
    series = captured[f"ocean-{env}"][: 64 if env == "breakout" else 12]
    assert_reads(segments_of(series), series, torch.tensor([3, 0, 3, *range(4, 16)]))
    assert len(launches) == 1


@pytest.mark.parametrize(("game", "channels_last"), list(zip(ATARI, [False, True], strict=True)))
def test_atari_stacks_are_exact(captured, launches, game, channels_last):
    columns = captured[f"atari-{game}"][:, :, None]
    if channels_last:
        columns = np.moveaxis(columns, 3, -1).copy()
    store = HostStore(columns.shape[1], 1, columns.shape[3:], np.uint8, columns=2)
    store.write_steps(0, *columns)
    _, depth, order, _ = store.pack(np.arange(4))
    assert (depth, order.pixels > 1) == (4, channels_last)
    rows = np.array([0, 1, 2, 31, 32, 33, 100, 100, 199])  # blank frames, group ends, the open one
    assert_same(
        read_store(TensorReader("device"), column_of(store, 1), (rows, 0)), columns[1, rows, 0]
    )
    assert len(launches) == 1


@quick
@given(
    width=WIDTHS,
    horizon=st.integers(1, 5),
    index=st.lists(st.integers(-4, 3), min_size=1, max_size=6),
    method=st.sampled_from(["delta", "zstd1"]),
    offload=st.booleans(),
    seed=st.integers(0, 999),
)
@example(width=40_003, horizon=4, index=[1, 2, 3], method="delta", offload=False, seed=0)
def test_any_segments_are_exact(launches, width, horizon, index, method, offload, seed):
    series = drifting(horizon, 4, width, RATES, seed)
    launches.clear()
    assert_reads(segments_of(series, method, offload=offload), series, torch.tensor(index))
    assert len(launches) == 1


@quick
@given(
    width=st.sampled_from([7, 64, 100, 600]),
    depth=st.sampled_from([1, 3]),
    channels_last=st.booleans(),
    writes=st.integers(1, 9),
    method=st.sampled_from(["delta", "lz4-block"]),
    flat=st.booleans(),
    seed=st.integers(0, 999),
)
def test_any_store_is_exact(launches, width, depth, channels_last, writes, method, flat, seed):
    frames = drifting(writes + depth, 2, width, RATES, seed)
    frames[: depth - 1] = 0
    shape = (width, depth) if channels_last else (depth, width)
    column = column_of(HostStore(6, 2, shape, np.uint8, method), 0)
    for step in range(writes):  # fewer than a lap leaves rows unwritten
        column[step % 6] = np.moveaxis(frames[step : step + depth], 0, 2 if channels_last else 1)
    picked = np.random.default_rng(seed).integers(12, size=9)
    view, index = (flattened(column), picked) if flat else (column, np.divmod(picked, 2))
    launches.clear()
    assert_same(read_store(TensorReader("device", flat), view, index), view[index])
    assert len(launches) == 1


@pytest.mark.parametrize("width", [64, 121, 250, 472, 1707, 17_000])
def test_the_tiles_that_a_gpu_uses_are_exact_too(monkeypatch, width):
    options = work.kernel_options
    monkeypatch.setattr(work, "kernel_options", lambda width, _: options(width, False))
    agents = 1 if width > 2000 else 3
    series = drifting(3 if width > 2000 else 4, agents, width, (0.05, 0.05, 1), seed=1)
    assert_reads(segments_of(series), series, torch.arange(agents))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.uint16, np.bool_])
def test_every_dtype_keeps_its_bits(dtype):
    series = drifting(2, 2, 80) % (2 if dtype is np.bool_ else 255)
    if dtype is np.float32:
        series.view(dtype)[1, :, :4] = np.nan, -0.0, np.inf, 0.0
    series = series.view(dtype).reshape(2, 2, 2, -1)
    assert_reads(segments_of(series), series, torch.tensor([[1], [0]]))


@pytest.mark.parametrize("offload", [False, True])
def test_steps_that_are_not_written_read_as_zeros(offload):
    series = drifting(4, 3, 100)
    store = segments_tensor(3, 4, (100,), np.uint8, "delta", offload=offload, decode="device")
    write(store, series)
    store.clear()
    write(store, series[:2, :2])
    series[2:], series[:, 2] = 0, 0
    assert_reads(store, series, [2, 1, 0])


def packed_segments(series):
    store = SegmentStore(series.shape[1], len(series), series.shape[2:], np.uint8, "delta")
    for step, observations in enumerate(series):
        store.write(store.batch(step)[0 : store.envs], observations)
    return store.pack_segments(np.arange(series.shape[1])).packed


def untouched_bytes(size):
    return torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)


def test_positions_beyond_32_bits(monkeypatch):
    # After a launch the interpreter copies each argument onto itself, which would touch it all.
    monkeypatch.setattr(
        "triton.runtime.interpreter.GridExecutor._restore_args_dev", lambda *_: None
    )
    series, far = drifting(4, 2, 128, (0.05, 1)), 2**32 + 128
    packed = packed_segments(series)
    data, out = untouched_bytes(far + len(packed.data)), untouched_bytes(far + series.nbytes)
    data[far:] = torch.from_numpy(packed.data)
    jobs = packed.jobs.copy()
    jobs[:, [BASE, START, END]] += far
    jobs[:, DEST] += far // 128
    decode_into(out, Work(data, torch.from_numpy(jobs), 128, most_records(jobs)))
    assert_same(out[far:], series.swapaxes(0, 1).ravel())


def test_damaged_records_read_nothing_past_their_chunk():
    packed = packed_segments(drifting(4, 1, 700))
    start, end = packed.jobs[0, [START, END]]
    results = set()
    for beyond in (0, 255):
        data = np.full(end + 10_000, beyond, np.uint8)
        data[:end] = packed.data[:end]
        data[start : start + 40] = 254  # masks that claim far more bytes than there are
        out = torch.zeros(4 * 700, dtype=torch.uint8)
        decode_into(out, Work(torch.from_numpy(data), torch.from_numpy(packed.jobs), 700, 3))
        results.add(out.numpy().tobytes())
    assert len(results) == 1

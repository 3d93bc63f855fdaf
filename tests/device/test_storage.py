"""Stores on a device: the engines' contract, tensors in and out, memory, and the self-test."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from puffer_ext.arrays.ndarray import column_of
from puffer_ext.device import launch, on_device
from puffer_ext.device.storage import log, self_test
from puffer_ext.device.storage.extent import Extent
from puffer_ext.device.storage.log import TileLog
from puffer_ext.device.storage.rows import DeviceRows
from puffer_ext.device.storage.store import DeviceStore
from puffer_ext.engines.base import Grid
from puffer_ext.engines.encoding import DELTA, DENSE
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import FLAT, Stack
from puffer_ext.errors import UsageError
from puffer_ext.store import HostStore
from tests.core import test_contract as contract
from tests.core.test_store import stacked
from tests.device.support import DEVICE, assert_same, drifting, flattened

pytestmark = [pytest.mark.triton, pytest.mark.any_device]
few = settings(max_examples=max(1, settings().max_examples // 10))


def log_for(slots, envs, size, stack=FLAT):
    grid, row = Grid(slots // envs, 1, envs), RowType((size,), np.uint8)
    return TileLog(grid, row, DELTA._replace(stack=stack), DEVICE)


def write(engine, slots, rows):
    engine.write(slots, engine.row.rows([rows], len(slots)))


ENGINES = {
    "dense": lambda size: DeviceRows(contract.SAMPLED, RowType((size,), np.uint8), DENSE, DEVICE),
    "log": lambda size: log_for(contract.SLOTS, 12, size),
    "log, stacked": lambda size: log_for(contract.SLOTS, 12, size, Stack(2) if size > 64 else FLAT),
}


@pytest.mark.parametrize("name", ENGINES)
@few
@given(size=st.sampled_from([1, 64, 130, 5000]), data=st.data())
def test_it_holds_what_an_array_would(name, size, data):
    contract.assert_acts_as_an_array(ENGINES[name](size), data)


@pytest.mark.parametrize("name", ["dense", "log"])
def test_it_counts_its_bytes_and_does_not_grow_when_overwritten(name):
    slots = contract.SLOTS
    engine = log_for(slots, slots // 2, 5000) if name == "log" else ENGINES[name](5000)
    contract.assert_stays_small(engine, lambda: engine.device_bytes, laps=3)


@few
@given(depth=st.integers(1, 3), pixels=st.sampled_from([1, 5]), data=st.data())
def test_any_order_of_a_few_frames_reads_back(depth, pixels, data):
    frames = np.concatenate([np.zeros((1, 2100), np.uint8), drifting(4, 1, 2100, (0.002,))[:, 0]])
    frames[2:, :2048] = frames[1, :2048]  # one tile stands still while the other moves
    news = data.draw(st.lists(st.lists(st.integers(0, 4), max_size=3), min_size=1, max_size=14))
    stacks = [[0] * depth]
    for new in news:
        stacks.append([*stacks[-1], *new][-depth:])
    rows = frames[stacks].reshape(len(stacks), depth, pixels, -1).swapaxes(1, 2)
    rows = rows.reshape(len(stacks), -1)
    engine = log_for(99, 1, depth * 2100, Stack(depth, pixels))
    write(engine, range(len(rows)), rows)
    engine.check()
    assert_same(engine.gather(torch.arange(len(rows), device=DEVICE)[None])[0], rows)


@pytest.mark.parametrize("width", [472, 1707])
def test_the_tiles_that_a_gpu_uses_are_exact_too(monkeypatch, width):
    options = log.kernel_options
    monkeypatch.setattr(log, "kernel_options", lambda size, stack, _: options(size, stack, False))
    rows = drifting(10, 2, width, (0.05, 0.05, 0.05, 1)).reshape(20, width)
    engine = log_for(20, 2, width, FLAT)
    write(engine, range(20), rows)
    assert_same(
        engine.gather(torch.arange(20, device=DEVICE).view(10, 2).T).swapaxes(0, 1).reshape(20, -1),
        rows,
    )


def new_store(rows, envs, shape, dtype=np.uint8, method="auto", columns=1):
    store = on_device(HostStore(rows, envs, shape, dtype, method, columns), DEVICE)
    assert isinstance(store, DeviceStore)
    return store


def tensor(array):
    return torch.as_tensor(array, device=DEVICE)


def test_atari_frames_are_held_once_and_small(captured):
    columns = np.moveaxis(captured["atari-MsPacman"][:, :16, None], 3, -1).copy()
    store = new_store(16, 1, columns.shape[3:], columns=2)
    for row in range(4):
        store.write(store.step(row), *tensor(columns[:, row]))
    store.write_steps(4, *columns[:, 4:])
    store.check()
    assert_same(store.gather(np.arange(32).reshape(16, 2).T, paired=True), columns[:, :, 0])
    assert store.stats()["device_bytes"] < 16 * 600 + 2 * 7056


def test_ocean_rollouts_shrink(captured):
    steps = captured["ocean-breakout"]
    store = new_store(*steps.shape[:2], steps.shape[2:], steps.dtype)
    column_of(store, 0)[:] = tensor(steps)
    assert_same(column_of(store, 0).swapaxes(0, 1)[tensor([3, 15])], steps.swapaxes(0, 1)[[3, 15]])
    assert store.stats()["raw_bytes"] > 7 * store.stats()["device_bytes"]


@pytest.mark.parametrize("method", ["delta", "none"])
def test_tensors_index_and_fill_an_array_as_they_would_a_tensor(method):
    values = drifting(5, 3, 24).view(np.float32).reshape(5, 3, 2, 3)
    values = np.nan_to_num(values)
    array, dense = column_of(new_store(5, 3, (2, 3), np.float32, method), 0), tensor(values.copy())
    array[:] = dense
    rows, envs = tensor([4, -1, 0]), tensor([2, 0, 0])
    for index, value in [
        (1, dense[3].clone()),
        (-1, tensor([1, 2, 3])),
        ((rows[1:], envs[1:]), dense[0, :2].double()),
        ((slice(1, 3), 0, 1), tensor(7.0)),
        (2, torch.ones(3, 2, 3, requires_grad=True, device=DEVICE)),
    ]:
        array[index], dense[index] = value, value.detach().float()
    dense = dense.cpu()
    for index in [(rows,), (rows, envs), (rows[:, None], envs), (slice(1, 4), envs), (2, envs[0])]:
        on_host = tuple(part.cpu() if torch.is_tensor(part) else part for part in index)
        assert_same(array[index], dense[on_host].numpy())
    assert_same(array[rows, envs, 1], dense[rows.cpu(), envs.cpu(), 1].numpy())
    assert_same(flattened(array)[tensor([14, 1])], flattened(dense.numpy())[[14, 1]])
    assert np.array_equal(array[1:], dense[1:].numpy())


def test_a_wrong_tensor_changes_nothing():
    array = column_of(new_store(2, 2, (300,)), 0)
    with pytest.raises(RuntimeError, match="299"):
        array[0] = torch.ones(2, 299, device=DEVICE)
    with pytest.raises(IndexError):
        array[2] = torch.ones(2, 300, device=DEVICE)
    assert array.store.filled == 0


def test_once_it_knows_the_data_the_host_looks_at_no_tensor(monkeypatch):
    series = tensor(stacked(drifting(8, 2, 300)[:, :, None], 2, 2))
    array = column_of(new_store(999, 2, (2, 300)), 0)
    for row in range(5):
        array[row] = series[row]

    launch_kernel, allowed = log.launch, []

    def launching(*arguments):  # the interpreter does look
        allowed.append(True)
        launch_kernel(*arguments)
        allowed.clear()

    def guarded(name):
        method = getattr(torch.Tensor, name)

        def call(self, *args, **kwargs):
            assert allowed, f"the host waited for the device in {name}"
            return method(self, *args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(log, "launch", launching)
        for name in ("numpy", "cpu", "item", "tolist", "__array__", "__bool__", "__index__"):
            patch.setattr(torch.Tensor, name, guarded(name))
        for row in range(5, 8):
            array[row] = series[row]
        batch = array[tensor([7, 0]), tensor([1, 0])]
    assert torch.equal(batch, series[[7, 0], [1, 0]])


def test_an_extent_never_overflows_nor_waits_for_the_last_write_when_the_device_is_late(
    monkeypatch,
):
    events = []

    class Late:
        def record(self, _):
            events.append(self)
            self.write = write

        def query(self):
            return False

        def synchronize(self):
            assert self.write < write - 1

    monkeypatch.setattr(torch.cpu, "Event", Late)
    extent, random = Extent(torch.zeros((), dtype=torch.int64)), np.random.default_rng(0)
    for write in range(400):
        extent.take(1000)
        assert extent.words[0] + 1000 <= len(extent.words)
        extent.words[0] += 1000 if 200 <= write < 220 else int(random.integers(50))
        extent.follow()
        assert len(extent.words) < 1.25 * extent.words[0] + 5000


def test_rows_rewritten_in_any_order_keep_few_extents_alive():
    engine, dense = log_for(40, 20, 600, FLAT), np.zeros((40, 600), np.uint8)
    random = np.random.default_rng(0)
    for turn in range(16):  # each lap leaves one more slot behind
        dense[turn:] = random.integers(0, 256, (40 - turn, 600))
        write(engine, range(turn, 40), dense[turn:])
        engine.check()
        assert engine.device_bytes < 7 * dense.nbytes  # three laps, the open one and its room
    assert np.array_equal(engine.read(np.arange(40)), dense)


def test_running_out_of_device_memory_is_torchs_error_and_loses_nothing(monkeypatch):
    series, store = drifting(9, 2, 3000, (1,)), new_store(99, 2, (3000,))
    store.write_steps(0, series[:2])

    def full(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(torch.Tensor, "new_empty", full)
        store.write_steps(0, series)
    store.check()
    assert np.array_equal(column_of(store, 0)[:2], series[:2])
    store.write_steps(0, series)
    assert np.array_equal(column_of(store, 0)[:9], series)


def flip_a_bit(monkeypatch):
    gather = TileLog.gather
    monkeypatch.setattr(TileLog, "gather", lambda *arguments: gather(*arguments) ^ 1)
    return "bytes of a self-test came back wrong"


def remove_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(log, "is_interpreted", launch.is_interpreted.__wrapped__)
    return "Triton cannot be imported"


def break_the_kernel(monkeypatch):
    options = log.kernel_options(300, FLAT, True) | {"TILE": 600}
    monkeypatch.setattr(log, "kernel_options", lambda *_: options)
    return "failed to compile or launch"


@pytest.mark.parametrize("fault", [flip_a_bit, remove_triton, break_the_kernel])
def test_a_failed_self_test_warns_once_and_leaves_the_store_on_the_host(monkeypatch, fault):
    monkeypatch.setattr(self_test, "_failure", self_test._failure.__wrapped__)
    store = HostStore(2, 1, (300,), np.uint8)
    with pytest.warns(UserWarning, match=fault(monkeypatch)) as warned:
        assert on_device(store, DEVICE) is on_device(store, DEVICE) is store
    assert sum("cannot store" in str(warning.message) for warning in warned) == 1


def test_a_second_stage_is_refused():
    with pytest.raises(UsageError, match="zstd1"):
        new_store(2, 1, (300,), method="zstd1")

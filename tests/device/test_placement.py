"""What crosses to the device, when, and what is held there."""

import copy
import pickle
import statistics

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from benchmarks.gpu.reads import OCEAN
from puffer_ext.arrays.ndarray import column_of
from puffer_ext.codec import Packed
from puffer_ext.device import TensorReader, decoder, reader, resident, uploads
from puffer_ext.device.uploads import MOST_BUFFERS, Uploader
from puffer_ext.store import HostStore
from puffer_ext.store.stats import for_logs, make_stats
from puffer_ext.trainer import progress
from sb3_bridge import CompressedRolloutBuffer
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


class OnDevice(torch.Tensor):
    """An index whose values the host may not look at."""

    def _refuse(self, *_, **__):
        raise AssertionError("the host waited for the device")

    numpy = cpu = to = item = tolist = __array__ = __bool__ = __int__ = __index__ = _refuse
    __torch_function__ = torch._C._disabled_torch_function_impl  # results are plain tensors

    def reshape(self, *shape):
        return super().reshape(*shape).as_subclass(OnDevice)


@pytest.fixture
def sent(monkeypatch):
    """The size of each array that goes to the device."""
    sizes, send_into = [], uploads.Uploader.send_into

    def counting(self, target, array):
        sizes.append(array.nbytes)
        send_into(self, target, array)

    monkeypatch.setattr(uploads.Uploader, "send_into", counting)
    return sizes


@pytest.mark.parametrize("method", ["delta", "none"])
def test_a_rollout_goes_over_once_and_the_index_stays_on_the_device(monkeypatch, sent, method):
    monkeypatch.setattr(decoder, "CHECKED_BATCHES", 0)
    monkeypatch.setattr(uploads, "PIECE_BYTES", 1000)
    monkeypatch.setattr(resident, "PIECE_BYTES", 2500)
    store = segments_of(drifting(4, 7, 300), method)
    for epoch in (1, 2):
        series, before = drifting(4, 7, 300, seed=epoch), sum(sent)
        write(store, series)
        for index in ([6, 0, 6], [-1], [2, 3]):
            batch = store[torch.tensor(index).as_subclass(OnDevice)]
            assert_same(batch, series.swapaxes(0, 1)[index])
        stats = store.stats()
        assert 0 <= sum(sent) - before - stats["device_bytes"] < 16  # padding
        assert stats["held_bytes"] == stats["host_bytes"] + stats["device_bytes"]
        assert stats["peak_bytes"] > stats["held_bytes"]
    assert (stats["device_bytes"] < series.nbytes / 2) == (method == "delta")


@pytest.mark.parametrize("method", ["delta", "none"])
def test_offloading_leaves_nothing_on_the_device(method):
    series = drifting(3, 4, 300)
    store, on_host = segments_of(series, method, offload=True), segments_of(series, method)
    assert_reads(store, series, torch.tensor([3, 1]))
    pinned = store.stats()["host_bytes"] - on_host.stats()["host_bytes"]
    assert (store.stats()["device_bytes"], pinned > 0) == (0, method == "delta")


def test_a_rollout_under_a_compressor_is_never_held_unpacked():
    series = drifting(6, 40, 300)
    store = segments_of(series, "zstd1")
    assert_reads(store, series, torch.tensor([3, 1]))
    assert store.stats()["device_bytes"] == 0
    assert store.stats()["peak_bytes"] < series.nbytes


def test_ocean_batches_send_fifteen_times_fewer_bytes_than_dense(captured, monkeypatch, sent):
    def decode_what_arrived(out, work):  # as the kernels would, in a fraction of their time here
        Packed(work.data.numpy(), work.jobs.numpy(), work.width).decode(out.numpy().ravel())

    monkeypatch.setattr(decoder, "decode_into", decode_what_arrived)
    savings = []
    for env in OCEAN:
        series = captured[f"ocean-{env}"]
        store = segments_of(series, "auto", offload=True)
        assert_reads(store, series, torch.arange(series.shape[1]))
        savings.append(series.nbytes / sum(sent))
        sent.clear()
    assert len(savings) == 6 and statistics.geometric_mean(savings) >= 15, savings


def test_a_batch_that_was_handed_out_never_changes():
    series = drifting(2, 2, 64)
    store = segments_of(series)
    batch = store[[0]]
    store.clear()
    assert not store[[0]].any()
    assert_same(batch[0], series[:, 0])


def rollout_store(method="delta"):
    store = HostStore(4, 3, (500,), np.uint8, method)
    store.write_steps(0, drifting(4, 3, 500))
    return store


def test_an_sb3_rollout_goes_over_once_and_again_after_any_write(launches):
    store, tensors, index = rollout_store(), TensorReader("device", True), np.array([11, 0, 5, 5])
    flat = flattened(column_of(store, 0))
    for change in (
        lambda _: None,
        lambda a: a.store.write(a.store.batch(1, 0), 7),
        lambda a: a.fill(3),
    ):
        change(flat)
        for _ in range(2):
            assert_same(read_store(tensors, flat, index), flat[index])
        assert launches[-1].data is launches[-2].data
        assert tensors.stats()["device_bytes"] == launches[-1].data.nbytes
    del store, flat
    assert tensors.stats()["device_bytes"] == 0


@pytest.mark.parametrize("why", ["replay", "large", "staged"])
def test_other_stores_send_each_batch(monkeypatch, launches, why):
    if why == "large":
        monkeypatch.setattr(reader, "MOST_RESIDENT_BYTES", 1000)
    column = column_of(rollout_store("zstd1" if why == "staged" else "delta"), 0)
    view, index = (column, ([3], [0])) if why == "replay" else (flattened(column), [3])
    tensors = TensorReader("device", resident=why != "replay")
    assert_same(read_store(tensors, view, index), view[index])
    assert launches[0].data.nbytes < 2 * 500
    assert tensors.stats()["device_bytes"] == 0 < tensors.stats()["host_bytes"]


def test_a_buffer_that_has_decoded_on_a_device_can_be_copied():
    options = {"compression_method": "delta", "decode": "device"}
    buffer = CompressedRolloutBuffer(1, Box(0, 9, (64,), np.uint8), Discrete(2), "cpu", **options)
    buffer.add(np.full((1, 64), 7, np.uint8), *np.zeros((3, 1)), *torch.zeros(2, 1))
    next(buffer.get())
    assert buffer.stats()["device_bytes"] > 0
    for twin in (pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer)):
        assert (twin.options["decode"], twin.stats()["device_bytes"]) == ("device", 0)
        assert next(twin.get()).observations.tolist() == [[7] * 64]


class LateStream:
    """Runs queued copies only when the host waits for them, as a busy device may."""

    def __init__(self, monkeypatch):
        stream, self.queue, self.done, self.waits = self, [], 0, 0

        class Event:
            def record(self, _):
                self.position = len(stream.queue)

            def query(self):
                return stream.done >= self.position

            def synchronize(self):
                stream.waits += not self.query()
                stream.run(self.position)

        def copy_(target, source, non_blocking):
            assert non_blocking
            self.queue.append((target, source))

        monkeypatch.setattr(torch.cpu, "Event", Event)
        monkeypatch.setattr(torch.Tensor, "copy_", copy_)

    def run(self, position):
        for target, source in self.queue[self.done : position]:
            target.numpy()[:] = source.numpy()
        self.done = max(self.done, position)


def test_a_pinned_buffer_is_not_reused_before_its_copy_has_run(monkeypatch):
    stream, uploader = LateStream(monkeypatch), Uploader(torch.device("cpu"))
    sent = [uploader.send(np.full(100 + n, n)) for n in range(MOST_BUFFERS)]
    assert stream.waits == 0
    sent += [uploader.send(np.full(100 + n, n)) for n in range(MOST_BUFFERS, 40)]
    stream.run(len(stream.queue))
    assert [tensor.tolist() for tensor in sent] == [[n] * (100 + n) for n in range(40)]
    assert uploader.held_bytes <= MOST_BUFFERS * 2048


def test_one_pinned_buffer_serves_a_device_that_keeps_up():
    uploader = Uploader(torch.device("cpu"))
    for n in range(20):
        assert uploader.send(np.full(128, n)).tolist() == [n] * 128
    assert uploader.held_bytes == 1024


def test_the_log_and_the_dashboard_show_the_saving_on_the_device_alone():
    stats = make_stats(8000, 1000, 0, 0.0, device=1000)
    assert (stats["ratio"], for_logs(stats)["device_ratio"]) == (4, 8)
    assert "ratio 4.0x, 1.0 kB on the device, saving 8.0x, codec" in progress._describe(stats)
    assert "device" not in progress._describe(make_stats(8000, 1000, 0, 0.0))

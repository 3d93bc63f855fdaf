"""Whatever goes wrong on the device, batches are right and there is one warning."""

import sys

import numpy as np
import pytest
import torch

from puffer_ext.arrays.ndarray import column_of
from puffer_ext.device import TensorReader, decoder, launch, work
from puffer_ext.errors import UsageError
from puffer_ext.store import HostStore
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

SERIES = drifting(3, 2, 100)


def flip_a_bit(monkeypatch, from_batch=0):
    decode_into, calls = decoder.decode_into, iter(range(100))

    def wrong(out, work):
        decode_into(out, work)
        out[-1, -1] ^= next(calls) >= from_batch

    monkeypatch.setattr(decoder, "decode_into", wrong)
    return "1 of a batch's .* bytes differ from the host"


def go_wrong_later(monkeypatch):
    return flip_a_bit(monkeypatch, decoder.CHECKED_BATCHES - 1)


def remove_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(launch, "is_interpreted", launch.is_interpreted.__wrapped__)
    return "Triton cannot be imported.*pip install triton"


def break_the_kernel(monkeypatch):
    """Triton itself refuses a block whose size is no power of two."""
    indexing, decoding = work.kernel_options(100, True)
    monkeypatch.setattr(work, "kernel_options", lambda *_: (indexing, decoding | {"WORDS": 12}))
    return "(?s)failed to compile or launch.*power of 2"


def leave_the_interpreter(monkeypatch):
    monkeypatch.setattr(launch, "is_interpreted", lambda: False)
    return "need a CUDA device, or a CPU and TRITON_INTERPRET=1"


def filled_column():
    column = column_of(HostStore(3, 2, (100,), np.uint8, "delta"), 0)
    for row, observations in enumerate(SERIES):
        column[row] = observations
    return column


def resident_segments(offload=False):
    store = segments_of(SERIES, offload=offload)
    return lambda: assert_reads(store, SERIES, torch.tensor([1, 0])), store


def offloaded_segments():
    return resident_segments(offload=True)


def replay():
    reader, column = TensorReader("device"), filled_column()
    return lambda: assert_same(read_store(reader, column, 1), SERIES[1]), reader


def rollout():
    reader, flat = TensorReader("device", resident=True), flattened(filled_column())
    return lambda: assert_same(read_store(reader, flat, [0, 1, 2]), SERIES[:, 0]), reader


READERS = [resident_segments, offloaded_segments, replay, rollout]


@pytest.mark.parametrize("first", READERS)
@pytest.mark.parametrize(
    "fault", [flip_a_bit, go_wrong_later, remove_triton, break_the_kernel, leave_the_interpreter]
)
def test_a_fault_warns_once_and_every_store_decodes_on_the_host(monkeypatch, fault, first):
    reason = fault(monkeypatch)
    read, owner = first()
    with pytest.warns(UserWarning, match=reason) as warned:
        for _ in range(decoder.CHECKED_BATCHES + 1):
            read()
    assert sum("cannot decode" in str(warning.message) for warning in warned) == 1
    assert owner.stats()["device_bytes"] == 0
    monkeypatch.setattr(decoder, "decode_into", None)
    for other in READERS:
        other()[0]()


def test_dense_and_empty_batches_do_not_use_up_the_checks(monkeypatch):
    noise, calm = drifting(16, 2, 400, (1,)), drifting(16, 2, 400, (0.01,))
    store = segments_of(noise, "auto")
    for series in (noise, calm):  # `auto` follows the data one rollout later
        store.clear()
        write(store, series)
        for _ in range(decoder.CHECKED_BATCHES):
            assert_reads(store, series, [0])
            assert store[[]].shape == (0, 16, 400)
    store.clear()
    write(store, calm)
    with pytest.warns(UserWarning, match=flip_a_bit(monkeypatch)):
        assert_reads(store, calm, [0])


def test_running_out_of_device_memory_is_not_taken_for_a_fault(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(launch, "_kernel", full)
    with pytest.raises(torch.OutOfMemoryError):
        segments_of(SERIES)[[0]]


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("index", [[2], torch.tensor([-3]), torch.tensor([True]), (0, 3)])
def test_a_bad_index_is_an_index_error(index, offload):
    with pytest.raises(IndexError):
        segments_of(SERIES, offload=offload)[index]


@pytest.mark.parametrize(("decode", "device"), [("auto", "cpu"), ("host", "cpu"), ("auto", "meta")])
def test_the_host_decodes_silently_when_asked_or_when_the_device_is_not_cuda(
    launches, decode, device
):
    store = segments_of(SERIES, decode=decode, device=device)
    batches = store[[0]], read_store(TensorReader(decode), filled_column(), 0, device)
    assert [batch.device.type for batch in batches] == [device] * 2
    assert (launches, store.stats()["device_bytes"]) == ([], 0)


def test_forcing_a_device_that_has_no_kernels_warns():
    with pytest.warns(UserWarning, match="on meta: the kernels need a CUDA device"):
        assert segments_of(SERIES, device="meta")[[0]].is_meta


def test_an_unknown_setting_is_refused():
    with pytest.raises(UsageError, match=r"'gpu'.*'device'"):
        TensorReader("gpu")

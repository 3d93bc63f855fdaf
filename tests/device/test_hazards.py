"""What a GPU adds to a CPU's rules: streams, captures, a full device, and unaligned tensors.

Each rule is checked here on any device. test_gpu.py has what only a real one can show.
"""

from itertools import count
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from gymnasium import spaces

import puffer_ext
from puffer_ext.arrays import tensor, transfer
from puffer_ext.device import streams, uploads
from puffer_ext.device.storage import extent, log, rows
from puffer_ext.errors import UsageError
from tests.core.reference import drifting
from tests.device.support import DEVICE
from tests.device.test_buffers import ONE_ARRAY, as_tensors, fill, pair
from tests.sb3.support import Drift, add

pytestmark = [pytest.mark.triton, pytest.mark.any_device]


@pytest.fixture(autouse=True)
def _stored_on_the_device(monkeypatch):
    monkeypatch.setattr(transfer, "_STORING_DEVICES", (DEVICE.type,))


@pytest.fixture
def encodings(monkeypatch):
    """The programs and the arguments of each launch of the encoder."""
    seen, launch = [], log.launch

    def watched(name, tasks, options, *arguments):
        seen.extend([(tasks, arguments)] * (name == "encode_tiles"))
        launch(name, tasks, options, *arguments)

    monkeypatch.setattr(log, "launch", watched)
    return seen


def on_device(array):
    return torch.from_numpy(array).to(DEVICE)


def test_a_new_stream_waits_for_the_last_and_keeps_the_memory_alive(monkeypatch):
    first, second, recorded = Mock(), Mock(), []
    monkeypatch.setattr(streams, "current_stream", current := Mock(return_value=first))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda own, _: recorded.append(own))
    obs = puffer_ext.zeros((4, 2), 300, torch.uint8, device=DEVICE)
    obs[0] = 1
    assert not (first.wait_stream.called or recorded)
    current.return_value = second
    assert obs[0].sum() + obs[1].sum() == 600
    second.wait_stream.assert_called_once_with(first)
    assert sum(own.nbytes for own in recorded) == obs.stats()["device_bytes"]
    current.return_value = first
    obs[1] = 2
    first.wait_stream.assert_called_once_with(second)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_write_is_refused_during_a_capture(dtype, monkeypatch):
    obs = puffer_ext.zeros((4, 2), (40, 40), dtype, device=DEVICE)
    with monkeypatch.context() as patched, pytest.raises(UsageError, match="CUDA graph"):
        patched.setattr(streams, "is_capturing", lambda _: True)
        obs[0] = 1
    assert not obs[0].any()


def test_the_current_gpu_is_looked_up_each_time(monkeypatch):
    places = [Mock(device=torch.device("cuda", index)) for index in range(2)]
    monkeypatch.setattr(torch, "empty", Mock(side_effect=places))
    assert [uploads.resolved("cuda").index for _ in places] == [0, 1]


@pytest.mark.parametrize("made_inside", [False, True])
def test_stacks_that_were_written_under_inference_mode_are_written_outside_it(made_inside):
    frames = on_device(drifting(0, 20, (300,), 0.02))
    stacks = frames.unfold(0, 3, 1).transpose(1, 2)[:, None]
    with torch.inference_mode(made_inside):
        obs = puffer_ext.zeros((18, 1), (3, 300), torch.uint8, device=DEVICE)
    for step, stack in enumerate(stacks):
        with torch.inference_mode(step < 12):
            obs[step] = stack.clone()
    assert obs._rows.store._engine.encoding.stack.frames == 3 and torch.equal(obs.clone(), stacks)


VIEW = spaces.Box(0, 255, (300,), np.uint8)


@pytest.mark.parametrize("given", [lambda batch: batch, as_tensors], ids=["arrays", "tensors"])
@pytest.mark.parametrize(
    ("space", "settings"), [(VIEW, {}), (VIEW, ONE_ARRAY), (spaces.Dict(a=VIEW, b=VIEW), {})]
)
def test_a_full_device_leaves_the_old_transition_whole(space, settings, given, monkeypatch):
    """It runs out at each allocation of an `add` in turn, and stays full."""
    ours, stock = pair(space, **settings)
    fill(ours, stock, 6)
    drift, left = Drift(space, 2), [0]

    def allocating(function, needs):
        def guarded(self, *args):
            left[0] -= bool(needs(self, *args))
            if needs(self, *args) and left[0] < 0:
                raise torch.OutOfMemoryError
            return function(self, *args)

        return guarded

    def contents(buffer):
        names = ("observations",) if settings else ("observations", "next_observations")
        found = [getattr(buffer, name) for name in names]
        parts = [
            part for own in found for part in (own.values() if isinstance(own, dict) else [own])
        ]
        return [np.asarray(part).tobytes() for part in parts]

    refusals = 0
    for _ in range(2 if settings else 7):  # one array's last row wraps around, and is not covered
        obs, next_obs = drift.now, drift.step()
        for granted in count():
            left[0] = granted
            with monkeypatch.context() as patched:
                for owner, name, needs in [
                    (rows.DeviceEngine, "new_rows", lambda own, n: n > len(own._spare)),
                    (log.TileLog, "_open_extent", lambda _: True),
                    (extent.Extent, "reserve", lambda own, n: own.bound + n > len(own.words)),
                ]:
                    patched.setattr(owner, name, allocating(getattr(owner, name), needs))
                try:
                    add([ours], given(obs), given(next_obs))
                    break
                except torch.OutOfMemoryError:
                    refusals += 1
            assert contents(ours) == contents(stock)
        add([stock], obs, next_obs)
    assert refusals and contents(ours) == contents(stock)


@pytest.mark.parametrize(("envs", "start"), [(1, 0), (3, 4)])
def test_a_long_write_to_few_envs_is_coded_in_many_strands(envs, start, encodings, monkeypatch):
    monkeypatch.setattr(log, "_LEAST_STRAND_STEPS", 16)
    dense = on_device(drifting(0, 60, (envs, 301), 0.01)).view(-1, 301)
    obs = puffer_ext.zeros((2000, envs), 301, torch.uint8, device=DEVICE).flatten(0, 1)
    obs._rows.store._chooser.next_look, stop = 1 << 60, len(dense) - envs
    for part in (slice(start), slice(start, stop), slice(stop, len(dense))):
        obs[part] = dense[part]
    assert max(tasks for tasks, _ in encodings) == 3 * envs
    assert torch.equal(obs[: len(dense)].clone(), dense)
    obs._rows.store.check()


def test_the_encoder_sees_only_aligned_memory(encodings):
    dense = on_device(drifting(0, 4, (3, 301), 0.1))
    obs = puffer_ext.zeros((4, 3), 301, torch.uint8, device=DEVICE)
    for step, batch in enumerate(dense):
        obs[step] = batch
    obs[[0, 2], 1] = dense[:2, 0]
    dense[[0, 2], 1] = dense[:2, 0].clone()
    assert torch.equal(obs.clone(), dense)
    assert not any(arguments[0].data_ptr() % 16 for _, arguments in encodings)


def test_an_index_on_the_device_stays_there(monkeypatch):
    dense = on_device(drifting(0, 4, (3, 300), 0.1)).bfloat16()
    obs = puffer_ext.zeros((4, 3), 300, torch.bfloat16, device=DEVICE)
    obs[:] = dense
    index = torch.tensor([11, -1, 0, 5], device=DEVICE)
    monkeypatch.setattr(tensor, "select", Mock(side_effect=AssertionError))
    assert torch.equal(obs.flatten(0, 1)[index], dense.flatten(0, 1)[index])
    assert torch.equal(obs[index % 4, index % 3], dense[index % 4, index % 3])


def test_a_captured_read_keeps_its_tables_and_sees_rows_that_are_not_whole_numbers(monkeypatch):
    """A replay runs the kernels of the capture again, as a read during a capture does here."""
    stacks = on_device(drifting(0, 20, (20, 20), 0.02)).float().unfold(0, 3, 1).movedim(3, 1)
    obs = puffer_ext.zeros(18, (3, 20, 20), torch.float32, device=DEVICE)
    store, index = obs._rows.store, torch.arange(18, device=DEVICE)

    def captured():
        with monkeypatch.context() as patched:
            patched.setattr(streams, "is_capturing", lambda _: True)
            patched.setattr(store, "_is_wide", None)  # as it was when the graph was made
            return obs[index]

    captured()
    engines = store.narrow._engine, store.wide._engine
    for step, stack in enumerate(stacks):
        obs[step] = stack
    expected = stacks.clone()
    obs[3] = expected[3] = -stacks[3] / 7
    assert torch.equal(captured(), expected) and engines == (
        store.narrow._engine,
        store.wide._engine,
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_changes_to_views_and_to_a_reshaped_copy_are_a_dense_tensors(dtype):
    frames, results = on_device(drifting(0, 4, (2, 20, 20), 0.1)).to(dtype), []
    for obs in (puffer_ext.zeros((4, 2), (20, 20), dtype, device=DEVICE), torch.zeros_like(frames)):
        obs[:] = frames
        part, copies = obs[1, 0, :5], [obs.transpose(0, 1).flatten(0, 1) for _ in range(2)]
        copies[0][2] = 9
        part += 1
        obs[1, 0, 0] = 3
        obs[2][1][3].fill_(4)
        results.append([own.clone() for own in (obs, part, *copies)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_an_address_on_the_device_is_refused():
    with pytest.raises(UsageError, match=r"would be lost.*clone\(\)"):
        puffer_ext.zeros(4, 300, torch.uint8, device=DEVICE).data_ptr()

"""`zeros_segments` gives what `torch.zeros` does, in the memory that our own trainer takes."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import puffer_ext
from puffer_ext.errors import UsageError
from tests.core.reference import drifting, scrolling


def roll_out(tensor, series, blocks=1):
    """(horizon, segments, *obs), as workers that take turns write it."""
    size = series.shape[1] // blocks
    for step, batch in enumerate(series):
        for first in range(0, len(batch), size):
            tensor[first : first + size, step] = batch[first : first + size]
    return tensor


def zeros_for(series, **options):
    return puffer_ext.zeros_segments(series.shape[1::-1], series.shape[2:], series.dtype, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int16, torch.complex64])
def test_any_torch_dtype(dtype):
    series = torch.from_numpy(drifting(0, 8, (4, 90))).to(dtype)
    tensor, dense = roll_out(zeros_for(series), series), series.transpose(0, 1)
    for index in (torch.tensor([3, 0]), (slice(1, 3), 5), ([1, 2], slice(2, 6))):
        assert torch.equal(tensor[index], dense[index])


@pytest.mark.parametrize("change", [0.02, 1])
def test_with_no_clear_it_holds_one_rollout_and_peaks_at_two(change):
    rollouts = torch.from_numpy(drifting(0, 4 * 32, (8, 500), change)).split(32)
    ours, cleared = zeros_for(rollouts[0]), zeros_for(rollouts[0])
    for series in rollouts:
        cleared.clear()
        held = roll_out(cleared, series, 2).stats()["held_bytes"]
        assert roll_out(ours, series, 2).stats()["held_bytes"] <= 1.1 * held
    assert ours.stats()["peak_bytes"] <= 2.05 * cleared.stats()["peak_bytes"]
    roll_out(ours, rollouts[0][:5])
    assert torch.equal(ours, torch.cat([rollouts[0][:5], rollouts[3][5:]]).transpose(0, 1))


SCALINGS = [lambda x: x, lambda x: x / 255, lambda x: x / 127.5 - 1]


@pytest.mark.parametrize("scale", SCALINGS, ids=["x", "x / 255", "shifted"])
@pytest.mark.parametrize("data", ["calm", "scrolling"])
def test_float_images_take_what_their_bytes_do(data, scale):
    make = {
        "calm": lambda: drifting(0, 128, (4, 3, 32, 32), 0.01),
        "scrolling": lambda: scrolling(0, 128, (3, 32, 32), envs=4),
    }
    images, held = torch.from_numpy(make[data]()), []
    for series in (images, scale(images.float())):
        tensor = roll_out(roll_out(zeros_for(series[:64]), series[:64]), series[64:])
        assert torch.equal(tensor[torch.arange(4)], series[64:].transpose(0, 1))
        held.append(tensor.stats()["held_bytes"])
    assert held[1] <= 1.25 * held[0]


@given(
    spells=st.lists(st.tuples(st.integers(0, 4), st.integers(1, 40), st.booleans()), max_size=5),
    method=st.sampled_from(["auto", "delta", "zstd1"]),
    data=st.data(),
)
def test_the_scaling_may_change_at_any_step_and_any_steps_are_read(spells, method, data):
    tensor = puffer_ext.zeros_segments((4, 16), (2, 24, 24), torch.float32, compression=method)
    dense, written = torch.zeros(tensor.shape), 0
    for kind, steps, clears in spells:
        scale = [*SCALINGS, torch.sqrt, torch.rand_like][kind]
        for batch in scale(torch.from_numpy(drifting(kind, steps, (4, 2, 24, 24), 0.02)).float()):
            if clears and not written % 16:
                tensor.clear(), dense.zero_()
            for own in (tensor, dense):
                own[:2, written % 16], own[2:, written % 16] = batch.split(2)
            written += 1
        picks = torch.tensor(data.draw(st.lists(st.integers(0, 63), max_size=9)), dtype=torch.int64)
        assert torch.equal(tensor.reshape(-1, 1152)[picks], dense.reshape(-1, 1152)[picks])
        assert torch.equal(tensor[picks % 4, 3:9], dense[picks % 4, 3:9])
        assert torch.equal(tensor[torch.arange(4)], dense)
    tensor._rows.store.check()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((8, 3, torch.uint8), r"Use \(segments, horizon\)"),
        (((8, 0), 3, torch.uint8), "horizon is 0"),
        (((8, 4), 3, np.uint8), "such as torch.float32"),
        (((8, 4), 3, torch.uint8, "cpu", "ztsd"), "Did you mean 'zstd'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        puffer_ext.zeros_segments(*arguments)


@pytest.mark.slow
def test_it_imports_no_pufferlib():
    script = """import sys, torch, puffer_ext
puffer_ext.zeros_segments((2, 4), 9, torch.uint8)[0, 1] = 1
assert not {"pufferlib", "gymnasium", "stable_baselines3"} & {*sys.modules}"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)

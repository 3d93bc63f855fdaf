"""`zeros` with its rows stored on the device, as they are on CUDA."""

import pickle

import numpy as np
import pytest
import torch

import puffer_ext
from puffer_ext.arrays import transfer
from puffer_ext.arrays.segments import segments_tensor
from tests.core.reference import drifting
from tests.device.support import DEVICE

pytestmark = [pytest.mark.triton, pytest.mark.any_device]

IMAGE = 1, 24, 24


@pytest.fixture(autouse=True)
def _stored_on_the_device(monkeypatch):
    monkeypatch.setattr(transfer, "_STORING_DEVICES", (DEVICE.type,))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
def test_it_lives_there_and_gives_what_was_written(dtype):
    frames = torch.from_numpy(drifting(0, 14, IMAGE, 0.02)).to(DEVICE, dtype).view(7, 2, *IMAGE)
    rows = torch.tensor([11, 0, 5, 4, 5], device=DEVICE)

    def use(obs, next_obs):
        for step in range(6):
            obs[step] = frames[step]
            next_obs[step].copy_(frames[step + 1])
        obs[2] = frames[0] / 7
        next_obs[[4, 1], 1] = frames[3]
        return obs.flatten(0, 1)[rows], next_obs.clone()

    pair = puffer_ext.zeros_pair((6, 2), IMAGE, dtype, device=DEVICE)
    expected = use(*torch.zeros(2, 6, 2, *IMAGE, dtype=dtype, device=DEVICE))
    torch.testing.assert_close(use(*pair), expected, rtol=0, atol=0)
    loaded = pickle.loads(pickle.dumps(pair))
    assert torch.equal(loaded[0].flatten(0, 1)[rows], expected[0])
    assert pair[0].stats()["device_bytes"] > 0 and loaded[0].stats()["device_bytes"] > 0


@pytest.mark.parametrize("options", [{"compression": "zstd1"}, {"storage_dir": "scratch"}])
def test_a_compressor_or_a_folder_keeps_it_on_the_host(options):
    obs = puffer_ext.zeros((6, 2), IMAGE, torch.uint8, device=DEVICE, **options)
    obs[1] = 3
    assert obs[[0, 1]].device.type == DEVICE.type and obs[[0, 1]].sum() == 3 * 2 * 24 * 24
    assert obs.stats()["device_bytes"] == 0


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("scale", [lambda x: x, lambda x: x / 255, lambda x: x / 127.5 - 1])
def test_narrowed_segments_are_decoded_and_widened_there(scale, offload, launches):
    series = scale(torch.from_numpy(drifting(0, 32, (4, 2, 24, 24), 0.02)).float())
    tensor = segments_tensor(4, 16, (2, 24, 24), np.float32, "delta", DEVICE, offload, "device")
    for step, batch in enumerate(series[:20]):  # so that the second rollout is under way
        tensor[:, step % 16] = batch
    picks, dense = torch.tensor([3, 0], device=DEVICE), torch.cat([series[16:20], series[4:16]])
    assert torch.equal(tensor[picks].cpu(), dense.transpose(0, 1)[[3, 0]])
    assert [work.width for work in launches] == [2 * 24 * 24]

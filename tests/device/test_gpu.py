"""What needs a real GPU. The other tests run under Triton's interpreter, which is set for a whole
process, so these start processes of their own.
"""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import puffer_ext
from puffer_ext.arrays.ndarray import column_of
from puffer_ext.device import on_device
from puffer_ext.errors import UsageError
from puffer_ext.store import HostStore
from tests.device.support import DEVICE, ROOT, drifting

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
inner = pytest.mark.skipif(DEVICE.type != "cuda", reason="run by the first test, on the GPU")


def on_gpu(*argv, cwd=ROOT):
    path = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    environment = {"PUFFER_EXT_TEST_DEVICE": "cuda", "TRITON_INTERPRET": "0", "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, "-m", *argv],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_storage_and_buffers_pass_on_the_gpu():
    assert "skipped" not in on_gpu("pytest", "-q", "-m", "any_device", "tests/device")


def test_every_section_of_the_benchmark_is_exact(captured):
    np.savez("data.npz", **captured | {"atari-MsPacman": captured["atari-MsPacman"][:, :64]})
    sizes = "--segments=64", "--minibatch=16", "--quick"
    assert "Every batch was exact" in on_gpu("benchmarks.gpu", os.path.abspath("data.npz"), *sizes)


def test_nccl_with_one_rank_trains(tmp_path):
    torchrun = "torch.distributed.run", "--standalone", "--nproc-per-node=1"
    train = "-m", "puffer_ext.pufferl", "train", "puffer_breakout", "--train.device=cuda"
    output = on_gpu(*torchrun, *train, "--train.total-timesteps=2000000", cwd=tmp_path)
    assert "Saved the weights" in output and "on the device" in output
    assert "puffer-ext cannot" not in output


def filled_array(rows, series):
    array = column_of(on_device(HostStore(rows, series.shape[1], (301,), np.uint8), DEVICE), 0)
    for row, batch in enumerate(series):
        array[row] = batch
    return array


@inner
@pytest.mark.any_device
def test_a_read_never_waits_and_replays_from_a_cuda_graph_after_more_writes():
    series = torch.from_numpy(drifting(200, 64, 301)).to(DEVICE)
    array, graph = filled_array(50, series[:50]), torch.cuda.CUDAGraph()
    rows, envs = (torch.randint(size, (32,), device=DEVICE) for size in (50, 64))
    torch.cuda.set_sync_debug_mode("error")
    try:
        array[rows, envs]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        batch = array[rows, envs]
    for step in range(50, 200):
        array[step % 50] = series[step]
    rows.random_(50)
    graph.replay()
    assert torch.equal(batch, series[150 + rows, envs])


@inner
@pytest.mark.any_device
def test_a_full_gpu_is_torchs_usual_error():
    noise = torch.randint(256, (2, 1 << 17, 301), dtype=torch.uint8, device=DEVICE)
    array, total = filled_array(99, noise), torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 5e8) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            for row in range(2, 99):
                array[row] = noise[row % 2]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(array[torch.arange(2, device=DEVICE)], noise)


@inner
@pytest.mark.any_device
def test_a_read_on_one_stream_sees_the_write_on_another():
    series = torch.from_numpy(drifting(200, 64, 301)).to(DEVICE)
    array, side = filled_array(50, series[:1]), torch.cuda.Stream()
    torch.cuda.synchronize()
    batches, rows = [], torch.arange(50, device=DEVICE)
    for step in range(1, 200):
        with torch.cuda.stream(side):
            torch.cuda._sleep(1_000_000)
            array[step % 50] = series[step]
        batches.append(array[rows[step % 50, None]][0])
    assert torch.equal(torch.stack(batches), series[1:])


@inner
@pytest.mark.any_device
def test_a_captured_write_is_refused():
    series = torch.from_numpy(drifting(2, 64, 301)).to(DEVICE)
    array = filled_array(9, series[:1])
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(UsageError, match="CUDA graph"):
        array[1] = series[1]
    assert not np.asarray(array[1]).any()


@inner
@pytest.mark.any_device
def test_a_tensors_batch_never_waits():
    obs = puffer_ext.zeros((9, 4), 301, torch.uint8, device=DEVICE)
    obs[:] = 3
    flat, index = obs.flatten(0, 1), torch.randint(36, (8,), device=DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = flat[index]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (batch == 3).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_cuda_means_the_current_gpu():
    script = """if True:
        import puffer_ext.device.uploads as uploads, torch
        for index in range(2):
            torch.cuda.set_device(index)
            assert uploads.resolved("cuda").index == index
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)

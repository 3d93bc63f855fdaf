import os
from pathlib import Path

import numpy as np
import torch

from puffer_ext.arrays.segments import segments_tensor
from puffer_ext.arrays.selection import select

ROOT = Path(__file__).parents[2]
DEVICE = torch.device(os.environ.get("PUFFER_EXT_TEST_DEVICE", "cpu"))


def drifting(steps, agents, width, rates=(0.05,), seed=0):
    """(steps, agents, width) bytes. Each row changes a share of them that is drawn from `rates`."""
    random = np.random.default_rng(seed)
    series = random.integers(0, 256, (steps, agents, width), np.uint8)
    for step in range(1, steps):
        kept = random.random((agents, width)) >= random.choice(rates, (agents, 1))
        series[step][kept] = series[step - 1][kept]
    return series


def write(store, series):
    for step, observations in enumerate(series):
        store[0 : len(observations), step] = observations


def read_store(reader, view, index, device="cpu"):
    """`view[index]` through a `TensorReader`."""
    return reader.read(view.store, select(view.layout, index).slots, device)


def flattened(column):
    return column.swapaxes(0, 1).reshape(-1, *column.shape[2:])


def segments_of(series, method="delta", **options):
    """A store that decodes with the kernels, holding (steps, agents, *obs)."""
    steps, agents, *shape = series.shape
    options = {"decode": "device"} | options
    store = segments_tensor(agents, steps, shape, series.dtype, method, **options)
    write(store, series)
    return store


def assert_same(tensor, array):
    assert tensor.is_contiguous()
    got = tensor.cpu().numpy()
    assert (got.dtype, got.shape) == (array.dtype, array.shape)
    assert got.tobytes() == array.tobytes()


def assert_reads(store, series, index):
    assert_same(store[index], series.swapaxes(0, 1)[np.asarray(index)])

"""Wrote tests/fixtures/arrays_v2, once. A new version of the format gets a folder of its own."""

import os
import pickle
from unittest import mock

import numpy as np
import torch

import puffer_ext
from puffer_ext.files.arrays import VERSION
from tests.files.make_fixtures import FIXTURES, every_array


def every_value():
    """One of each kind that a nest may hold."""
    calm = np.tile(np.arange(200, dtype=np.uint8), (100, 1))
    calm[np.arange(100), np.arange(100) * 2] = 0
    return {
        "demos": [
            {"obs": calm, "actions": np.arange(200.0).reshape(100, 2)},
            {"obs": (torch.from_numpy(calm).float(), np.array(["left", "é"])), "done": True},
        ],
        "blocks": np.arange(5000, dtype=np.int32),  # longer than one checked block
        "numbers": [0, -(2**80), 0.1, -0.0, float("-inf"), -float("nan"), 1 - 2j, False],
        "scalars": (
            np.float32(0.1),
            np.float64(2),
            np.int8(-3),
            np.bool_(1),
            np.datetime64(5, "s"),
        ),
        "no axes": [np.array(7), torch.tensor(1.5), np.zeros((0, 3)), np.zeros((3, 0))],
        "": {"a/b": None, "__metadata__": "text", "\0\n\ud83d": b"\xff\0", "list": ["list"]},
        "empty": [{}, [], ()],
    }


def main():
    (folder := FIXTURES.parent / f"arrays_v{VERSION}").mkdir()
    os.chdir(folder)
    puffer_ext.save("arrays.safetensors", every_array())
    puffer_ext.save("nest.safetensors", every_value(), "auto")
    with mock.patch("os.path.realpath", str):  # so that it opens in any checkout
        opened = puffer_ext.load("arrays.safetensors", mmap=True)
    (folder / "references.pkl").write_bytes(pickle.dumps(opened, protocol=5))


if __name__ == "__main__":
    main()

import warnings

import numpy as np
import pytest
import triton
from triton.runtime.interpreter import InterpretedFunction

from benchmarks import gpu
from puffer_ext.device import decoder
from tests.device.interpreter import speed_up


@pytest.fixture(autouse=True)
def _strict_interpreter(monkeypatch, tmp_path):
    """A fall-back to the host gives the right bytes, so here it has to be an error."""
    assert isinstance(triton.language.sum, InterpretedFunction), "TRITON_INTERPRET was set too late"
    speed_up(monkeypatch.setattr)
    monkeypatch.setattr(decoder, "_host_only", set())
    monkeypatch.chdir(tmp_path)
    warnings.filterwarnings("error", "puffer-ext cannot decode")


@pytest.fixture
def launches(monkeypatch):
    """The work of each launch so far."""
    seen, decode_into = [], decoder.decode_into

    def watched(out, work):
        seen.append(work)
        decode_into(out, work)

    monkeypatch.setattr(decoder, "decode_into", watched)
    return seen


@pytest.fixture(scope="session")
def captured(tmp_path_factory):
    """Real Ocean and Atari observations, from the benchmark's own file."""
    path = tmp_path_factory.mktemp("captured") / "data.npz"
    assert gpu.main([str(path), "--capture", "--agents=16", "--transitions=200"]) == 0
    with np.load(path) as data:
        return dict(data)

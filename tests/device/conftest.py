import warnings

import numpy as np
import pytest
import triton
from triton.runtime.interpreter import InterpretedFunction

from benchmarks.gpu import reads
from puffer_ext.device import decoder
from puffer_ext.device.storage import self_test
from tests.device.interpreter import speed_up
from tests.device.support import DEVICE


@pytest.fixture(autouse=True)
def _strict_interpreter(monkeypatch, tmp_path):
    """A fall-back to the host gives the right bytes, so here it has to be an error."""
    interpreted = isinstance(triton.language.sum, InterpretedFunction)
    assert interpreted == (DEVICE.type == "cpu"), "TRITON_INTERPRET was set too late"
    speed_up(monkeypatch.setattr)
    monkeypatch.setattr(decoder, "_host_only", set())
    monkeypatch.setattr(self_test, "_warned", set())
    monkeypatch.chdir(tmp_path)
    warnings.filterwarnings("error", "puffer-ext cannot")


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
    reads.capture_file(path, 16, 64, 200)
    with np.load(path) as data:
        return dict(data)

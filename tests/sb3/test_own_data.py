"""What users put in a buffer by hand, or in a subclass, survives its files and its copies."""

import collections
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN

from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import container
from puffer_ext.files.buffer import KIND
from sb3_bridge import CompressedReplayBuffer, with_compression
from tests.sb3.models import assert_same_weights, build
from tests.sb3.support import (
    IMAGE,
    MIXED,
    Drift,
    assert_same,
    assert_same_rows,
    assert_same_samples,
    play,
    read_all,
    replay_pair,
)
from tests.sb3.test_subclasses import ARGUMENTS, OursFirst, OwnSteps, Prioritised, TheirsFirst

FIXTURE = Path(__file__).parents[1] / "fixtures/attributes_v1.safetensors"
VALUES = {
    "large": np.arange(1200, dtype=np.float32).reshape(30, 40).T,
    "small": [np.zeros((0, 2), bool), np.array(2.5), np.int16(-3)],
    "plain": {"a": (None, True, 2**70, -0.5, float("inf"), "é"), 3: {}},
}
ENDLESS = []
ENDLESS.append(ENDLESS)


def through_a_file(cls, buffer, **options):
    buffer.save("buffer")
    return cls.load("buffer", "cpu", **options)


class WithDefault(TheirsFirst):
    def __init__(self, *args, alpha=0.1, **kwargs):
        super().__init__(*args, alpha=alpha, **kwargs)


@pytest.mark.parametrize("way", ["file", "recoded file", "from_buffer"])
@pytest.mark.parametrize("cls", [OursFirst, TheirsFirst, WithDefault])
def test_priorities_are_kept(cls, way):
    ours, alone = cls(*ARGUMENTS, alpha=0.9), Prioritised(*ARGUMENTS, 0.9)
    drift = Drift(IMAGE, 2)
    play([ours, alone], drift, 30)
    if way == "from_buffer":
        twin = cls.from_buffer(alone)
    else:
        twin = through_a_file(cls, ours, compression_method=None if way == "file" else "zstd1")
    assert not np.shares_memory(twin.priorities, alone.priorities)
    play([twin, alone], drift, 5)
    assert (type(twin), twin.alpha) == (cls, 0.9)
    assert_same(twin.priorities, alone.priorities)
    assert_same_samples(twin, alone)


class ForModels(Prioritised):
    def __init__(self, *args, optimize_memory_usage, alpha, **kwargs):
        super().__init__(*args, alpha=alpha, **kwargs)


def test_a_model_goes_on_with_its_priorities_as_stock_does():
    def continued(cls, name):
        own = {"replay_buffer_class": ForModels, "replay_buffer_kwargs": {"alpha": 0.9}}
        build(cls, "vector", **own).learn(32).save_replay_buffer(name)
        model = build(cls, "vector", **own)
        model.load_replay_buffer(name)
        return model.learn(32)

    assert_same_weights(continued(with_compression(DQN), "x.safetensors"), continued(DQN, "x"))


@pytest.mark.parametrize("frozen", [False, True])
def test_arrays_and_plain_values_come_back_exactly(frozen):
    ours, _ = replay_pair(IMAGE)
    vars(ours).update(VALUES)
    loaded = CompressedReplayBuffer.load(FIXTURE) if frozen else through_a_file(type(ours), ours)
    assert_same({name: getattr(loaded, name) for name in VALUES}, VALUES)
    assert loaded.large.flags.writeable


def test_a_name_that_we_use_too_keeps_the_subclasss_meaning():
    class Mixed(OwnSteps, CompressedReplayBuffer):
        pass

    ours, alone = Mixed(*ARGUMENTS, n_steps=7), OwnSteps(*ARGUMENTS, n_steps=7)
    play([ours, alone], Drift(IMAGE, 2), 9)
    assert through_a_file(Mixed, ours).n_steps == 7
    for cls in (Mixed, CompressedReplayBuffer):
        assert_same_samples(through_a_file(cls, ours), alone)


@pytest.mark.parametrize(
    "value",
    [
        [np.random.default_rng()],
        collections.defaultdict(int),
        np.ma.masked_array([1], [True]),
        np.array([None]),
        torch.zeros(1),
        ENDLESS,
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_other_attribute_is_refused_by_name(value):
    ours, stock = replay_pair(IMAGE)
    ours.tree = stock.tree = value
    with pytest.raises(UsageError, match=r"buffer\.tree.*pickle"):
        ours.save("buffer")
    with pytest.raises(UsageError, match=r"buffer\.tree.*pickle"):
        CompressedReplayBuffer.from_buffer(stock)
    assert not list(Path().iterdir())


def test_attributes_are_not_carried_to_another_size():
    with pytest.raises(UsageError, match=r"'priorities'.*buffer_size=10"):
        through_a_file(OursFirst, OursFirst(*ARGUMENTS, 0.9), buffer_size=10)


def with_attributes(text):
    with open(FIXTURE, "rb") as file:
        contents = container.read(file, KIND, "")
    contents.arrays["attributes.json"] = np.frombuffer(text.encode(), np.uint8)
    with open("edited", "wb") as file:
        container.write(file, contents, "")
    return CompressedReplayBuffer.load("edited")


def test_a_files_attributes_are_checked():
    loaded = with_attributes('{"version":1,"values":{"pos":99,"_compression":0,"mine":1}}')
    assert (loaded.pos, loaded.mine) == (0, 1)
    assert_same_rows(loaded, replay_pair(IMAGE)[1])
    with pytest.raises(UsageError, match="Upgrade puffer-ext"):
        with_attributes('{"version":2}')
    for value in ('{"stored":"missing"}', '{"stored":[]}', '{"array":1}', "{}"):
        with pytest.raises(DamagedDataError, match="attributes"):
            with_attributes(f'{{"version":1,"values":{{"a":{value}}}}}')


COPIES = {
    "pickle": lambda ours, stock: pickle.loads(pickle.dumps(ours)),
    "file": lambda ours, stock: through_a_file(type(ours), ours),
    "recoded": lambda ours, stock: through_a_file(type(ours), ours, compression_method="zstd1"),
    "from_buffer": lambda ours, stock: type(ours).from_buffer(stock),
    "to_stock": lambda ours, stock: ours.to_stock(),
}


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("space", [IMAGE, MIXED], ids=["image", "dict"])
@pytest.mark.parametrize("rewound", [False, True])
def test_rows_past_pos_are_kept(way, space, rewound):
    ours, stock = replay_pair(space, 20, 2)
    drift = Drift(space, 2)
    play([ours, stock], drift, 5)
    frame = drift.step()
    for buffer in (ours, stock):
        if rewound:
            buffer.reset()
        buffer.rewards[9], buffer.actions[11], buffer.dones[12] = 2.5, 1, -0.0
        if space is IMAGE:
            buffer.next_observations[17] = frame
        else:
            buffer.next_observations["image"][17] = frame["image"]
    twin = COPIES[way](ours, stock)
    assert twin.pos == stock.pos
    twin.full = stock.full = True
    for name in ("rewards", "actions", "dones", "timeouts", "observations", "next_observations"):
        assert_same(read_all(twin, name), read_all(stock, name), name)

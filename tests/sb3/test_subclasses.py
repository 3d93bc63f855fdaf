"""Buffer classes that were written for stock, mixed with ours. Each is its own oracle, alone."""

import copy
import pickle
import warnings
from abc import ABC
from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer, RolloutBuffer

from sb3_bridge import CompressedDictReplayBuffer, CompressedReplayBuffer, CompressedRolloutBuffer
from tests.sb3.support import (
    ACTIONS,
    IMAGE,
    MIXED,
    Drift,
    add,
    assert_same,
    assert_same_rows,
    assert_same_samples,
    play,
    replay_pair,
    seeded,
)

ARGUMENTS = 40, IMAGE, ACTIONS, "cpu", 2


class Changing(ReplayBuffer):
    def add(self, obs, next_obs, *rest):
        super().add(255 - obs, next_obs[:, ::-1], *rest)


class Skipping(ReplayBuffer):
    def add(self, obs, next_obs, action, reward, done, infos):
        if reward[0] > 0:
            super().add(obs, next_obs, action, reward, done, infos)


class Doubling(ReplayBuffer):
    def add(self, obs, next_obs, *rest):
        super().add(obs, next_obs, *rest)
        ReplayBuffer.add(self, obs[..., ::-1], next_obs[..., ::-1], *rest)


class Patching(ReplayBuffer):
    def add(self, *step):
        super().add(*step)
        self.next_observations[self.pos - 1, 0, -1] //= 2
        self.seen = self.observations[: self.size()].mean()


class Remembering(ReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        self.seen = batch_inds, self.observations[batch_inds].sum(), type(self).__mro__[-1]
        return super()._get_samples(batch_inds, env)


class Casting(ReplayBuffer):
    def to_torch(self, array, copy=True):
        self.seen = [*getattr(self, "seen", []), type(array), array.shape]
        return super().to_torch(array.astype(np.float32), copy)


class Sized(ReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = np.zeros_like(self.observations), self.obs_shape, self.observation_space


class OwnSteps(ReplayBuffer):
    """Its `n_steps` is not a request for n-step returns."""

    def __init__(self, buffer_size, observation_space, action_space, device, n_envs, n_steps=5):
        self.n_steps = n_steps
        super().__init__(buffer_size, observation_space, action_space, device, n_envs)
        self.seen = self.n_steps


class Prioritised(ReplayBuffer):
    def __init__(self, buffer_size, observation_space, action_space, device, n_envs, alpha):
        super().__init__(buffer_size, observation_space, action_space, device, n_envs)
        self.alpha, self.priorities = alpha, np.zeros(self.buffer_size)

    def add(self, obs, next_obs, action, reward, done, infos):
        self.priorities[self.pos] = abs(reward[0]) ** self.alpha
        super().add(obs, next_obs, action, reward, done, infos)

    def sample(self, batch_size, env=None):
        odds = self.priorities / self.priorities.sum()
        return self._get_samples(np.random.choice(len(odds), batch_size, p=odds), env)


class OursFirst(CompressedReplayBuffer, Prioritised):
    pass


class TheirsFirst(Prioritised, CompressedReplayBuffer):
    pass


@pytest.fixture(params=["ours first", "theirs first"])
def mix(request):
    def mixed(ours, *theirs):
        bases = (ours, *theirs) if request.param == "ours first" else (*theirs, ours)
        return type("Mixed", bases, {})

    return mixed


@pytest.mark.parametrize(
    "theirs", [Changing, Skipping, Doubling, Patching, Remembering, Casting, Sized, OwnSteps]
)
def test_a_replay_class_behaves_as_it_does_alone(theirs, mix, method):
    ours = mix(CompressedReplayBuffer, theirs)(*ARGUMENTS, compression_method=method)
    alone = theirs(*ARGUMENTS)
    play([ours, alone], Drift(IMAGE, 2), 50)
    assert_same_rows(ours, alone)
    assert_same_samples(ours, alone)
    assert_same(getattr(ours, "seen", None), getattr(alone, "seen", None))
    assert ours.options["compression_method"] == method
    assert type(ours.observations) is not np.ndarray


@pytest.mark.parametrize("root", [object, ABC])
def test_plain_mixins_and_further_subclasses_keep_their_order(root, mix):
    class Counting(root):
        calls = 0

        def add(self, obs, *rest):
            self.calls += 1
            super().add(obs + 1, *rest)

    def further(base):
        class Further(base):
            def add(self, obs, *rest):
                super().add(obs // 3, *rest)

        return Further

    mixed = further(mix(CompressedReplayBuffer, Counting, Changing))
    ours = mixed(*ARGUMENTS, compression_method="delta")
    alone = further(type("Alone", (Counting, Changing), {}))(*ARGUMENTS)
    play([ours, alone], Drift(IMAGE, 2), 30)
    assert_same_rows(ours, alone)
    assert ours.calls == alone.calls == 30


def test_a_dict_class_behaves_as_it_does_alone(mix):
    class Theirs(DictReplayBuffer):
        def add(self, obs, *rest):
            super().add(obs | {"image": obs["image"] // 2}, *rest)

        def _normalize_obs(self, obs, env=None):
            return {key: part.astype(np.float64) for key, part in obs.items()}

    arguments = 40, MIXED, ACTIONS, "cpu", 2
    ours = mix(CompressedDictReplayBuffer, Theirs)(*arguments, compression_method="delta")
    alone = Theirs(*arguments)
    play([ours, alone], Drift(MIXED, 2), 30)
    assert_same_samples(ours, alone)


def roll_out(buffer, seed):
    drift, zeros = Drift(IMAGE, 2, seed), torch.zeros(2)
    buffer.reset()
    while not buffer.full:
        buffer.add(drift.step(), np.ones(2), np.ones(2), np.zeros(2), zeros, zeros)
    buffer.compute_returns_and_advantage(zeros, np.zeros(2))
    return seeded(lambda: list(buffer.get(5)))


def test_a_rollout_class_behaves_as_it_does_alone(mix, method):
    class Theirs(RolloutBuffer):
        def reset(self):
            self.halves = np.zeros((self.buffer_size, self.n_envs, *self.obs_shape))
            self.earlier = getattr(self, "observations", None)
            super().reset()

        def add(self, obs, *rest):
            super().add(obs // 2, *rest)
            self.halves[self.pos - 1] = self.observations[self.pos - 1]

        def _get_samples(self, batch_inds, env=None):
            self.last = self.observations[batch_inds]
            return super()._get_samples(batch_inds, env)

        def to_torch(self, array, copy=True):
            return super().to_torch(array.astype(np.float32), copy)

    arguments = 8, IMAGE, ACTIONS, "cpu"
    ours = mix(CompressedRolloutBuffer, Theirs)(*arguments, n_envs=2, compression_method=method)
    alone = Theirs(*arguments, n_envs=2)
    for seed in range(2):
        assert_same(roll_out(ours, seed), roll_out(alone, seed))
    for name in ("halves", "last", "earlier"):
        assert_same(np.asarray(getattr(ours, name)), getattr(alone, name), name)


def test_a_hook_set_on_one_buffer_sees_arrays():
    ours, stock = replay_pair(IMAGE, 20, 2, "delta")
    play([ours, stock], Drift(IMAGE, 2), 10)
    for buffer in (ours, stock):
        buffer.to_torch = lambda array: torch.tensor(array.astype(np.float64))
    assert_same_samples(ours, stock)


DUPLICATES = [lambda buffer: pickle.loads(pickle.dumps(buffer)), copy.deepcopy, copy.copy]


@pytest.mark.parametrize("duplicate", DUPLICATES)
@pytest.mark.parametrize("cls", [OursFirst, TheirsFirst])
def test_a_required_argument_and_added_attributes_survive_pickling(cls, duplicate):
    ours, alone = cls(*ARGUMENTS, 0.9, compression_method="delta"), Prioritised(*ARGUMENTS, 0.9)
    drift = Drift(IMAGE, 2)
    play([ours, alone], drift, 30)
    twin = duplicate(ours)
    play([twin, alone], drift, 5)
    assert (type(twin), twin.alpha) == (cls, 0.9)
    assert_same(twin.priorities, alone.priorities)
    assert_same_samples(twin, alone)


def test_saving_a_subclass_that_adds_no_attribute_is_quiet():
    class Mixed(Changing, CompressedReplayBuffer):
        unsaved_because_it_belongs_to_the_class: ClassVar = [1]

    ours = Mixed(*ARGUMENTS)
    play([ours], Drift(IMAGE, 2), 5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ours.save("buffer")
    loaded = Mixed.load("buffer", "cpu")
    assert type(loaded) is Mixed
    assert_same_samples(loaded, ours)


def retyped(space):
    space = copy.deepcopy(space)
    if isinstance(space, spaces.Box):
        space.dtype = np.float32
    return space


@pytest.mark.parametrize("duplicate", DUPLICATES)
@pytest.mark.parametrize(
    "space", [spaces.Box(-1, 1, (40,), np.float64), spaces.Dict({3: IMAGE, 1: spaces.Discrete(4)})]
)
def test_spaces_as_people_change_them_survive_pickling(space, duplicate, method):
    ours, stock = replay_pair(retyped(space), 20, 2, method)
    play([ours, stock], Drift(space, 2), 30)
    twin = duplicate(ours)
    assert twin.observation_space == retyped(space)
    assert_same_samples(twin, stock)


@pytest.mark.parametrize("steps", [10, 16, 40])
def test_a_buffer_whose_size_was_lowered_saves_and_loads(steps, method):
    ours, stock = replay_pair(IMAGE, 32, 1, method)
    ours.buffer_size = stock.buffer_size = 16
    play([ours, stock], Drift(IMAGE, 1), steps)
    ours.save("buffer")
    for twin in (CompressedReplayBuffer.load("buffer", "cpu"), pickle.loads(pickle.dumps(ours))):
        assert_same_rows(twin, stock)
        assert_same_samples(twin, stock)


def test_demonstrations_assigned_to_the_attributes_are_held(method):
    ours, stock = replay_pair(IMAGE, 80, 1, method)
    drift = Drift(IMAGE, 1)
    demos = np.stack([drift.step() for _ in range(81)])
    for buffer in (ours, stock):
        buffer.observations, buffer.next_observations = demos[:-1].copy(), demos[1:].copy()
        buffer.full = True
    add([ours, stock], drift.step(), drift.step())
    ours.save("buffer")
    for twin in (ours, CompressedReplayBuffer.load("buffer", "cpu"), copy.deepcopy(ours)):
        assert_same_samples(twin, stock)
    assert ours.stats()["held_bytes"] < 2 * demos.nbytes


def test_an_array_that_must_stay_itself_is_kept_with_one_warning(tmp_path):
    ours, stock = replay_pair(IMAGE, 8)
    on_disk = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=stock.observations.shape)
    with pytest.warns(UserWarning, match="memmap.*stays uncompressed") as seen:
        ours.observations = ours.observations = on_disk
    play([ours, stock], Drift(IMAGE, 1), 10)
    assert len(seen) == 1
    assert_same(np.asarray(on_disk), stock.observations)
    assert_same_samples(ours, stock)

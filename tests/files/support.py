"""Small buffers of every kind, data that identifies its step, and a vecenv with no PufferLib."""

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from puffer_ext.files import container
from puffer_ext.files.vecenv import record
from sb3_bridge import (
    CompressedDictReplayBuffer,
    CompressedHerReplayBuffer,
    CompressedNStepReplayBuffer,
    CompressedReplayBuffer,
)
from sb3_bridge.versions import NStepReplayBuffer

ROWS, ENVS = 40, 2
STACK = spaces.Box(0, 255, (4, 12, 12), np.uint8)
GOAL = spaces.Box(-np.inf, np.inf, (3,), np.float32)
MIXED = spaces.Dict([("view", STACK), ("id/x", spaces.Discrete(500)), ("goal", GOAL)])
GOALS = spaces.Dict({"observation": STACK, "achieved_goal": GOAL, "desired_goal": GOAL})
ONE_ARRAY = {"optimize_memory_usage": True, "handle_timeout_termination": False}
N_STEP = {"n_steps": 3, "gamma": 0.9}


class GoalRewards:
    """As much of a VecEnv as hindsight replay uses. The reward depends on the info dicts."""

    def env_method(self, name, achieved, desired, infos, indices):
        bonus = np.array([info.get("bonus", 0) for info in infos], np.float32)
        return [achieved[:, 0] - desired[:, 0] + bonus]


HINDSIGHT = {"env": GoalRewards(), "copy_info_dict": True, "goal_selection_strategy": "episode"}
KINDS = {
    "plain": (CompressedReplayBuffer, ReplayBuffer, STACK, {}),
    "one-array": (CompressedReplayBuffer, ReplayBuffer, STACK, ONE_ARRAY),
    "n-step": (CompressedNStepReplayBuffer, NStepReplayBuffer, STACK, N_STEP),
    "dict": (CompressedDictReplayBuffer, DictReplayBuffer, MIXED, {}),
    "dict-n-step": (CompressedDictReplayBuffer, None, MIXED, N_STEP),
    "her": (CompressedHerReplayBuffer, HerReplayBuffer, GOALS, HINDSIGHT | {"n_sampled_goal": 2}),
}
STOCK_KINDS = [kind for kind, (_, stock, *_) in KINDS.items() if stock]


def make(kind, steps=0, *, stock=False, rows=ROWS, **options):
    compressed_class, stock_class, space, kwargs = KINDS[kind]
    actions = spaces.Box(-1e4, 1e4, (2,), np.float64)
    buffer = (stock_class if stock else compressed_class)(
        rows * ENVS, space, actions, device="cpu", n_envs=ENVS, **kwargs, **options
    )
    return feed(buffer, 0, steps)


def observation(space, step, envs):
    """A function of the step and the env alone: sliding frames, and floats with odd bits."""
    if isinstance(space, spaces.Dict):
        return {key: observation(part, step, envs) for key, part in space.items()}
    values = step + 100 * np.arange(envs)
    if isinstance(space, spaces.Discrete):
        return values % space.n
    if space.shape == GOAL.shape:
        return np.array([[value, -0.0, np.nan] for value in values], np.float32)
    frames = np.zeros((envs, 4, 144), np.uint8)
    for depth in range(4):
        frames[:, depth, (step + depth) % 144] = (values + depth) % 255 + 1
    return frames.reshape(envs, *space.shape)


def feed(buffer, start, stop):
    """Add steps `start` to `stop`. Episodes last 5 steps, and every other one times out."""
    space, envs = buffer.observation_space, buffer.n_envs
    for step in range(start, stop):
        done = step % 5 == 4
        info = {"TimeLimit.truncated": step % 10 == 9, "bonus": np.float32(step)}
        buffer.add(
            observation(space, step, envs),
            observation(space, step + (50 if done else 1), envs),
            np.full((envs, buffer.action_dim), step / 2),
            np.arange(envs) + step,
            np.full(envs, done),
            [dict(info) for _ in range(envs)],
        )
    return buffer


def as_bits(value):
    if isinstance(value, torch.Tensor):
        value = value.numpy()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return [(key, as_bits(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [as_bits(item) for item in value]
    return repr(value)


def samples(buffer):
    np.random.seed(0)
    return as_bits(buffer.sample(600)._asdict())


def assert_same(found, expected):
    for name in ("pos", "full", "buffer_size", "n_envs", "observation_space", "action_space"):
        assert getattr(found, name) == getattr(expected, name), name
    if expected.size():
        assert samples(found) == samples(expected)


def load(path):
    return CompressedReplayBuffer.load(path, "cpu", env=GoalRewards())


def read_contents(path):
    with container.opened(path) as file:
        return container.read(file, container.read_header(file).kind, "Reading")


def write_contents(path, contents):
    """Write with right checksums, so that only the later checks can catch what is wrong."""
    with open(path, "wb") as file:
        container.write(file, contents, "Writing")


class Counter:
    """A self-resetting vecenv. An observation is (agent, step, 0, ...), and a reward the step."""

    single_observation_space = spaces.Box(0, 2**20, (32,), np.float32)
    single_action_space = spaces.Discrete(7)
    emulated = False
    closed = False

    def __init__(self, agents=3, episode_steps=6):
        self.num_agents, self.agent_ids = agents, np.arange(agents)
        self.episode_steps = episode_steps

    def async_reset(self, seed=None):
        self.clock = 0

    def recv(self):
        observations = np.zeros((self.num_agents, 32), np.float32)
        observations[:, 0], observations[:, 1] = self.agent_ids, self.clock
        rewards = np.full(self.num_agents, self.clock, np.float32)
        episodes, offset = divmod(self.clock, self.episode_steps)
        ended = np.full(self.num_agents, episodes > 0 and offset == 0)
        truncated = episodes % 2 == 0
        terminals, truncations = ended & (not truncated), ended & truncated
        masks = np.ones(self.num_agents, bool)
        return observations, rewards, terminals, truncations, [], self.agent_ids, masks

    def send(self, actions):
        self.clock += 1

    def close(self):
        self.closed = True


def step_counter(vecenv, steps):
    for _ in range(steps):
        vecenv.step((vecenv.agent_ids + vecenv.clock) % 7)


def record_counter(directory, steps, *, rank=0, method="auto", **kwargs):
    vecenv = record(Counter(**kwargs), directory, method=method, rank=rank)
    vecenv.reset()
    step_counter(vecenv, steps)
    vecenv.close()
    return directory


def joined(batches):
    batches = list(batches)
    return type(batches[0])(*map(np.concatenate, zip(*batches, strict=True)))


def assert_counter_rows(rows):
    """Check that every field of every row is what `Counter` gave for that agent and step."""
    assert rows.observations[:, 0].tolist() == rows.agents.tolist()
    assert rows.next_observations[:, 0].tolist() == rows.agents.tolist()
    assert rows.observations[:, 1].tolist() == rows.steps.tolist()
    assert rows.next_observations[:, 1].tolist() == (rows.steps + 1).tolist()
    assert rows.rewards.tolist() == (rows.steps + 1).tolist()
    assert rows.actions.tolist() == ((rows.agents + rows.steps) % 7).tolist()

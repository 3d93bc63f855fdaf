"""PPO and DQN on Ms. Pac-Man, written as for sb3-extra-buffers but for the package's name.

Usage: python examples/sb3_atari.py ppo|dqn [STEPS]    (needs the `atari` extra)
"""

import sys

from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback

from sb3_bridge.compressed import (
    CompressedReplayBuffer,
    CompressedRolloutBuffer,
    find_buffer_dtypes,
)
from sb3_bridge.training_utils.atari import make_env

GAME = "MsPacmanNoFrameskip-v4"


def ppo(steps):
    dtypes = find_buffer_dtypes((4, 84, 84), compression_method="rle-jit")
    model = PPO(
        "CnnPolicy",
        make_env(GAME, n_envs=8, seed=0),
        n_steps=min(128, steps // 8),
        n_epochs=3,
        rollout_buffer_class=CompressedRolloutBuffer,
        rollout_buffer_kwargs={"dtypes": dtypes, "compression_method": "rle-jit"},
        seed=0,
    )
    return model, model.rollout_buffer


def dqn(steps):
    model = DQN(
        "CnnPolicy",
        make_env(GAME, n_envs=1, seed=0),
        buffer_size=1_000_000,
        learning_starts=min(50_000, steps // 2),
        replay_buffer_class=CompressedReplayBuffer,
        replay_buffer_kwargs={"compression_method": "zstd-3"},
        seed=0,
    )
    return model, model.replay_buffer


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "ppo"
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 1_000_000
    model, buffer = {"ppo": ppo, "dqn": dqn}[name](steps)
    evaluation = EvalCallback(
        make_env(GAME, n_envs=1, seed=1),
        n_eval_episodes=1,
        eval_freq=min(50_000, steps) // model.n_envs,
    )
    model.learn(steps, evaluation, progress_bar=True)
    model.save(f"{name}_mspacman")
    model.env.close()
    print(f"{name}: ratio {buffer.stats()['ratio']:.1f}")

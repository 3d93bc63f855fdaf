"""Checkpoint SAC with its replay buffer and VecNormalize statistics, load all three, and go on.

Usage: python examples/sb3_checkpoints.py [STEPS]
"""

import sys

from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import (
    CallbackList,
    CheckpointCallback,
    EvalCallback,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_bridge import with_compression

CompressedSAC = with_compression(SAC)
ENV_ID, N_ENVS = "Pendulum-v1", 2

if __name__ == "__main__":
    calls = (int(sys.argv[1]) if len(sys.argv) > 1 else 4_000) // N_ENVS
    steps = calls * N_ENVS

    model = CompressedSAC(
        "MlpPolicy",
        VecNormalize(make_vec_env(ENV_ID, N_ENVS)),
        learning_rate=lambda remaining: 1e-4 + 9e-4 * remaining,
        n_steps=3,
        gradient_steps=-1,
        policy_kwargs={"net_arch": [64, 64]},
        seed=0,
    )
    checkpoints = CheckpointCallback(
        calls, "checkpoints", "sac", save_replay_buffer=True, save_vecnormalize=True
    )
    evaluation = EvalCallback(
        VecNormalize(make_vec_env(ENV_ID), training=False),
        callback_on_new_best=StopTrainingOnRewardThreshold(-200),
        eval_freq=calls,
    )
    model.learn(steps, CallbackList([checkpoints, evaluation]))

    statistics = f"checkpoints/sac_vecnormalize_{steps}_steps.pkl"
    env = VecNormalize.load(statistics, make_vec_env(ENV_ID, N_ENVS))
    model = CompressedSAC.load(f"checkpoints/sac_{steps}_steps", env)
    model.load_replay_buffer(f"checkpoints/sac_replay_buffer_{steps}_steps")
    model.learn(steps // 4, reset_num_timesteps=False)
    print(f"{model.replay_buffer.size() * N_ENVS} transitions after {model.num_timesteps} steps")

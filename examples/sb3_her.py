"""Hindsight experience replay on Dict observations, with the buffer's figures in the log.

Usage: python examples/sb3_her.py [STEPS]
"""

import sys

from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_bridge import with_compression

if __name__ == "__main__":
    model = with_compression(DQN)(
        "MultiInputPolicy",
        BitFlippingEnv(n_bits=6, max_steps=6),
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"n_sampled_goal": 4},
        buffer_size=20_000,
        learning_rate=1e-3,
        target_update_interval=200,
        seed=0,
        verbose=1,  # tensorboard_log="runs" sends the same figures to TensorBoard.
    )
    model.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000, log_interval=20)

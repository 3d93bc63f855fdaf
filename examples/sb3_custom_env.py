"""Train DQN and PPO on your own image env, with frame stacking, and see what is saved.

Usage: python examples/sb3_custom_env.py [STEPS]
"""

import sys

import gymnasium
import numpy as np
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_bridge import with_compression

CELLS, PIXELS_A_CELL = 9, 4


class Catch(gymnasium.Env):
    """Move the paddle under the falling ball."""

    observation_space = gymnasium.spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(CELLS), CELLS // 2
        return self.draw(), {}

    def step(self, action):
        self.row += 1
        self.paddle = np.clip(self.paddle + action - 1, 0, CELLS - 1)
        landed = self.row == CELLS - 1
        return self.draw(), float(landed and self.paddle == self.column), landed, False, {}

    def draw(self):
        cells = np.zeros((CELLS, CELLS, 1), np.uint8)
        cells[-1, self.paddle], cells[self.row, self.column] = 128, 255
        return cells.repeat(PIXELS_A_CELL, axis=0).repeat(PIXELS_A_CELL, axis=1)


def stacked_games():
    return VecFrameStack(make_vec_env(Catch, n_envs=4), n_stack=4)


def report(model, buffer):
    score, _ = evaluate_policy(model, stacked_games(), n_eval_episodes=20)
    print(f"{type(model).__name__}: score {score:.2f}, ratio {buffer.stats()['ratio']:.1f}")


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
    check_env(Catch())

    dqn = with_compression(DQN)("CnnPolicy", stacked_games(), target_update_interval=500, seed=0)
    report(dqn.learn(steps), dqn.replay_buffer)

    ppo = with_compression(PPO)("CnnPolicy", stacked_games(), n_steps=128, n_epochs=2, seed=0)
    report(ppo.learn(steps), ppo.rollout_buffer)

"""RL Baselines3 Zoo with compressed buffers. It needs `pip install rl_zoo3`.

Usage: python examples/zoo.py train|enjoy ARGUMENTS, with the arguments of rl_zoo3.train or enjoy.
"""

import sys

from rl_zoo3 import ALGOS
from rl_zoo3.enjoy import enjoy
from rl_zoo3.train import train

from sb3_bridge import with_compression

for name in ("a2c", "ddpg", "dqn", "ppo", "ppo_lstm", "qrdqn", "sac", "td3", "tqc", "trpo"):
    # was: pass
    ALGOS[name] = with_compression(ALGOS[name])

if __name__ == "__main__":
    {"train": train, "enjoy": enjoy}[sys.argv.pop(1)]()

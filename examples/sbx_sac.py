"""SAC from SBX, which is Stable-Baselines3 on JAX. It needs `pip install sbx-rl`.

Usage: python examples/sbx_sac.py [STEPS]
"""

import sys

import sbx
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_bridge import with_compression

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 5_000
env = VecFrameStack(make_vec_env("Pendulum-v1"), 32)

# was: algorithm = sbx.SAC
algorithm = with_compression(sbx.SAC)
model = algorithm("MlpPolicy", env, seed=0, verbose=1).learn(steps)

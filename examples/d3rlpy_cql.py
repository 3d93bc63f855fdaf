"""d3rlpy's discrete CQL on compressed episodes. Run it with the number of episodes to collect."""

import sys

import d3rlpy
import numpy as np

import puffer_ext

STEPS, SIDE = 500, 84


def collect(random):
    """A dot is steered to the right. Put your own episodes here."""
    actions = random.integers(2, size=(STEPS, 1))
    places = np.cumsum(2 * actions - 1) % SIDE
    observations = np.full((STEPS, 3, SIDE, SIDE), 40, np.uint8)
    observations[np.arange(STEPS), :, 40:44, places] = 255
    # was: pass
    observations = puffer_ext.compress(observations)
    return d3rlpy.dataset.Episode(observations, actions, actions.astype(np.float32), True)


d3rlpy.seed(0)
random = np.random.default_rng(0)
episodes = [collect(random) for _ in range(int(sys.argv[1]) if len(sys.argv) > 1 else 40)]
dataset = d3rlpy.dataset.ReplayBuffer(d3rlpy.dataset.InfiniteBuffer(), episodes=episodes)
scaler = d3rlpy.preprocessing.PixelObservationScaler()
cql = d3rlpy.algos.DiscreteCQLConfig(observation_scaler=scaler).create()
cql.fit(dataset, 20, 20, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
network = cql.impl.modules.q_funcs

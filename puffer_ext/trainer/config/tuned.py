"""What `train` and `sweep` give a Gymnasium or PettingZoo env in place of PufferLib's defaults.

PufferLib's suit thousands of native agents whose rewards were designed for its trainer. These suit
small envs that are written in Python, for which a worker's round trip costs more than a step.
"""

from math import ceil

from puffer_ext.trainer.config.values import AtMost, Settings

_DEFAULTS: Settings = {
    "vec.backend": "Serial",
    "vec.num_envs": 32,
    "vec.batch_size": "all",
    "train.rewards": "scale",
    "train.truncations": "bootstrap",
    "train.bptt_horizon": AtMost(32),
    "train.minibatch_size": AtMost(256),
    "train.update_epochs": 4,
    "train.optimizer": "adam",
    "train.learning_rate": 0.004,
    "train.gamma": 0.97,
    "train.total_timesteps": 307_200,
}
# PufferLib's own ranges for these start at 50 million steps and minibatches of 8,192.
_RANGES = {
    "vec.num_envs": (16, 128),
    "train.minibatch_size": (64, 256),
    "train.total_timesteps": (100_000, 2_000_000),
}


def tuned_defaults(stock: Settings, given: Settings) -> Settings:
    """Return `stock` with those defaults, and with a sweep's ranges centred on them."""
    tuned = stock | _DEFAULTS
    for name, (low, high) in _RANGES.items():
        tuned |= {f"sweep.{name}.min": low, f"sweep.{name}.max": high}
    for name, value in _DEFAULTS.items():
        if f"sweep.{name}.distribution" in stock:
            tuned[f"sweep.{name}.mean"] = int(value) if isinstance(value, int) else value
    # Whole batches of whole workers must make up the envs.
    if isinstance(unit := given.get("vec.batch_size", given.get("vec.num_workers")), int):
        tuned["vec.num_envs"] = ceil(tuned["vec.num_envs"] / unit) * unit
    return tuned

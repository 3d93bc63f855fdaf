"""What a Gymnasium id means to the commands, and the settings under which one learns quickly."""

import sys
from importlib.util import find_spec

import gymnasium

from puffer_ext.trainer.config.values import Settings
from puffer_ext.trainer.processes import launch_rank
from puffer_ext.trainer.upstream.library import import_quietly

FACTORY = "gymnasium:make"

# PufferLib's own defaults suit thousands of agents. These suit small envs that are written in
# Python, for which a worker's round trip costs more than a step.
_ENVS, _HORIZON = 32, 32
_LEARNING = {
    "vec.backend": "Serial",
    "vec.num_envs": _ENVS,
    "vec.batch_size": _ENVS,
    "train.bptt_horizon": _HORIZON,
    "train.minibatch_size": 256,
    "train.update_epochs": 4,
    "train.optimizer": "adam",
    "train.learning_rate": 0.002,
    "train.gamma": 0.98,
    "train.total_timesteps": 256_000,
}
# Whoever gives a setting that starts so has PufferLib's defaults in mind.
_SIZES = "vec.", "train.batch_size", "train.bptt_", "train.minibatch_", "train.max_minibatch_"
_OWN_SETUP = (*_SIZES, "policy", "rnn", "train.use_rnn", "config", "load_", "resume")


def full_id(name: str) -> str | None:
    """Return `name` as `gymnasium.make` takes it in any process, if it is an id.

    In `module:Name-v0`, the module registers the env once Gymnasium imports it.
    """
    module, colon, _ = name.partition(":")
    if colon and module.replace(".", "").isidentifier():
        return name
    if name not in gymnasium.registry and "-v" in name and find_spec("ale_py"):
        import_quietly("ale_py")
    if name not in gymnasium.registry:
        return None
    is_atari = str(gymnasium.registry[name].entry_point).startswith("ale_py")
    return f"ale_py:{name}" if is_atari else name


def learning_defaults(given: Settings) -> Settings:
    """Return what the `train` command puts in place of PufferLib's defaults, and say so."""
    is_tiny = given.get("train.total_timesteps", sys.maxsize) < _ENVS * _HORIZON
    if is_tiny or any(name.startswith(_OWN_SETUP) for name in given):
        return {}
    if launch_rank() == 0:
        print("Using puffer-ext's defaults for a Gymnasium id. See config.ini.", file=sys.stderr)
    return dict(_LEARNING)

"""`load_env`: the vectorized env that a config describes."""

import random
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch

from puffer_ext.errors import UsageError, suggestion
from puffer_ext.trainer.config.code import checked_keywords, import_named, import_package
from puffer_ext.trainer.config.files import upstream_envs
from puffer_ext.trainer.upstream.library import ocean_resources, pufferlib
from puffer_ext.trainer.vec.factory import make

MAX_SEED = 2**31 - 1  # Ocean's C code takes an int

_IMPORT_CURES = {
    "atari": "Install ale-py, which the `atari` extra of puffer-ext holds.",
    "ocean": "This env is not in the installed build of PufferLib.",
}


def seed_everything(seed: int) -> None:
    """Seed Python, NumPy and torch, which upstream leaves unseeded."""
    if not isinstance(seed, int | np.integer) or not 0 <= seed <= MAX_SEED:
        raise UsageError(f"train.seed must be a whole number from 0 to {MAX_SEED}, not {seed!r}.")
    random.seed(int(seed))
    np.random.seed(seed)
    torch.manual_seed(seed)


def load_env(env_name: str, args: dict[str, Any]) -> Any:
    """Seed the global generators, and return the env that `args["env"]` and `args["vec"]` give."""
    seed = args["train"]["seed"]
    seed_everything(seed)
    if args.get("env_factory"):
        return _vectorize(import_named(args, "env_factory"), args, seed)
    try:
        # Seed 0 is what upstream gives the constructors; train.seed reaches these envs at reset.
        return _vectorize(_upstream_factory(env_name, args["package"]), args, seed=0)
    except (ImportError, pufferlib.EnvironmentSetupError) as error:
        cure = _IMPORT_CURES.get(args["package"], "Install what it needs, or set env_factory.")
        raise UsageError(f"Cannot load {env_name!r}: {error}\n{cure}") from error
    except pufferlib.APIUsageError as error:
        raise UsageError(f"Cannot make {env_name!r}: {error}") from error


def _vectorize(factory: Callable[..., Any], args: dict[str, Any], seed: int) -> Any:
    keywords = checked_keywords(factory, "env", args.get("env", {}))
    return make(factory, env_kwargs=keywords, **{**args["vec"], "seed": seed})


def _upstream_factory(env_name: str, package: str | None) -> Callable[..., Any]:
    if package is None:
        raise UsageError(f"The config of {env_name!r} has neither a package nor an env_factory.")
    try:
        factory = import_package(package).env_creator(env_name)
    except KeyError:
        factory = None
    if factory is None:
        others = upstream_envs().keys() - {env_name}
        raise UsageError(f"PufferLib has no code for {env_name!r}.{suggestion(env_name, others)}")
    if not callable(factory):  # upstream answers with a class's name when its module is missing
        raise UsageError(f"{env_name!r} is not in this build of PufferLib.")
    if package != "ocean":
        return factory
    return update_wrapper(partial(_with_resources, factory), factory, updated=())


def _with_resources(factory: Callable[..., Any], **keywords: Any) -> Any:
    with ocean_resources():  # moba and gpudrive read their maps as they start
        return factory(**keywords)

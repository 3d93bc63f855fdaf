"""`load_env`: the vectorized env that a config describes."""

import random
import re
from collections.abc import Callable
from functools import partial, update_wrapper
from importlib.metadata import version
from typing import Any

import gymnasium
import numpy as np
import torch

from puffer_ext.errors import UsageError, suggestion
from puffer_ext.runs.masking import masked
from puffer_ext.trainer.checkpoint.plain import plain
from puffer_ext.trainer.config import gymnasium_ids
from puffer_ext.trainer.config.code import checked_keywords, import_named, import_package
from puffer_ext.trainer.config.files import upstream_envs
from puffer_ext.trainer.config.origins import args_of, noted
from puffer_ext.trainer.config.remembered import name_of
from puffer_ext.trainer.config.unstored import BUILT_FROM, require_given
from puffer_ext.trainer.upstream.library import import_quietly, ocean_resources, pufferlib
from puffer_ext.trainer.vec.factory import make, makes_native_envs

MAX_SEED = 2**31 - 1  # Ocean's C code takes an int

# These say how many copies there are, and how they are seeded and shown.
_NOT_THE_TASK = ("num_envs", "num_agents", "seed", "render_mode", "report_interval", "log_interval")
# These look into their log even when no episode has ended, and it is empty.
_READ_EMPTY_LOGS = ("Connect4", "RocketLander")
_MISSING_PACKAGES = (ImportError, pufferlib.EnvironmentSetupError)
# What gives away that PufferLib's code for an env asks PufferLib itself for something it lacks.
_OWN_FAULT = re.compile(r"(module( named)?|from) 'pufferlib[.']|undefined symbol")


def seed_everything(seed: int) -> None:
    """Seed Python, NumPy and torch, which upstream leaves unseeded."""
    if not isinstance(seed, int | np.integer) or not 0 <= seed <= MAX_SEED:
        raise UsageError(f"train.seed must be a whole number from 0 to {MAX_SEED}, not {seed!r}.")
    random.seed(int(seed))
    np.random.seed(seed)
    torch.manual_seed(seed)


def load_env(env_name: str, args: dict[str, Any]) -> Any:
    """Seed Python, NumPy and torch with `train.seed`, and build the envs.

    Args:
        env_name: The name that `load_config` was given.
        args: The settings, of which `env`, `vec` and `env_factory` count most.

    Returns:
        The vectorized env.

    Raises:
        UsageError: The env cannot be made, or the sizes do not divide.
    """
    require_given({key: args.get(key) for key in BUILT_FROM["vecenv"]})
    return noted(_make_env(env_name, args), {**args, "built_as": env_name})


def is_emulated(args: dict[str, Any]) -> bool:
    """Whether the settings give a Gymnasium or PettingZoo env by its id or a factory."""
    if args["env_factory"] in (None, gymnasium_ids.FACTORY):
        return bool(args["env_factory"])
    try:
        require_given({"env": args["env"]})
        factory = import_named(args, "env_factory")
        return not makes_native_envs(factory, checked_keywords(factory, "env", args["env"]))
    except UsageError:  # `load_env` raises it again, once the cheaper checks have had their turn
        return False


def env_settings(vecenv: Any) -> dict[str, str] | None:
    """What tells this env from others of its class, if `load_env` built it."""
    if not (args := args_of(vecenv)):
        return None
    factory = args.get("env_factory")
    code = name_of(factory) if callable(factory) else factory or args["built_as"]
    own = masked(plain({key.lower(): value for key, value in args.get("env", {}).items()}))
    settings = {f"env.{key}": repr(own[key]) for key in own if key not in _NOT_THE_TASK}
    return {"env_factory": code.rpartition(":")[2], **settings}


def _make_env(env_name: str, args: dict[str, Any]) -> Any:
    seed = args["train"]["seed"]
    seed_everything(seed)
    if args.get("env_factory"):
        try:
            return _vectorize(import_named(args, "env_factory"), args, seed)
        except (gymnasium.error.Error, ModuleNotFoundError) as error:
            if args["env_factory"] != gymnasium_ids.FACTORY:
                raise  # the traceback leads to the user's own code
            is_module = isinstance(error, ModuleNotFoundError)
            hint = " Install it, or name its folder with --code-folders." if is_module else ""
            raise UsageError(f"Gymnasium cannot make {env_name!r}: {error}{hint}") from error
    try:
        # Seed 0 is what upstream gives the constructors; train.seed reaches these envs at reset.
        return _vectorize(_upstream_factory(env_name, args["package"]), args, seed=0)
    except (*_MISSING_PACKAGES, AttributeError) as error:
        if "'binding'" in str(error):
            raise UsageError(f"The C code of {env_name!r} is not in this PufferLib.") from error
        if fault := _OWN_FAULT.search(str(error)):
            cause = str(error)[fault.start() :] if "symbol" in fault[0] else str(error)
            raise _shipped_broken(env_name, cause.partition(" (/")[0]) from error
        if not isinstance(error, _MISSING_PACKAGES):
            raise _upstream_fails(env_name, args["package"], error) from error
        missing = error.__cause__ or error.__context__ or error  # upstream's advice is outdated
        needs = "the `atari` extra of puffer-ext" if args["package"] == "atari" else "what it needs"
        raise UsageError(f"Cannot load {env_name!r}: {missing}. Install {needs}.") from error
    except pufferlib.APIUsageError as error:
        raise UsageError(f"Cannot make {env_name!r}: {error}") from error
    except (UsageError, OSError, MemoryError):
        raise
    except Exception as error:
        raise _upstream_fails(env_name, args["package"], error) from error


def _upstream_fails(env_name: str, package: str, error: Exception) -> UsageError:
    cause = f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
    advice = "Check the settings under [env]."
    if env_name in gymnasium.registry:
        advice = f"For Gymnasium's own env of that name, write gymnasium:{env_name}."
    elif package != "ocean":
        advice = (
            "It may be written for another version of the env's package. If that registers a "
            "Gymnasium id, write module:Name-v0."
        )
    return UsageError(f"PufferLib's code for {env_name!r} fails with {cause}. {advice}")


def missing_game(env_name: str, package: str) -> str | None:
    """The Atari emulator ends the process when it is given a game that it cannot play."""
    if package != "atari" or env_name not in upstream_envs():
        return None
    ale = import_quietly("ale_py")
    rom = import_quietly("ale_py.roms").get_rom_path(env_name)
    if rom is None or ale.ALEInterface.isSupportedROM(rom) is None:
        return "ale-py cannot play this game."
    return None


def _shipped_broken(env_name: str, cause: str) -> UsageError:
    return UsageError(f"PufferLib {version('pufferlib')} ships {env_name!r} broken: {cause}.")


def _vectorize(factory: Callable[..., Any], args: dict[str, Any], seed: int) -> Any:
    keywords = checked_keywords(factory, "env", args.get("env", {}))
    return make(factory, env_kwargs=keywords, **{**args["vec"], "seed": seed})


def _upstream_factory(env_name: str, package: str | None) -> Callable[..., Any]:
    if package is None:
        raise UsageError(f"The config of {env_name!r} has neither a package nor an env_factory.")
    if reason := missing_game(env_name, package):
        raise UsageError(f"Cannot load {env_name!r}: {reason}")
    try:
        factory = import_package(package).env_creator(env_name)
    except KeyError:
        factory = None
    if not callable(factory):  # upstream answers with a class's name when its module is missing
        if env_name in upstream_envs():
            raise _shipped_broken(env_name, "it has a config, but no code")
        raise UsageError(
            f"PufferLib has no env {env_name!r}.{suggestion(env_name, upstream_envs())}"
        )
    if package != "ocean":
        return factory
    return update_wrapper(partial(_ocean_env, factory), factory, updated=())


def _ocean_env(factory: Callable[..., Any], **keywords: Any) -> Any:
    with ocean_resources():  # moba and gpudrive read their maps as they start
        env = factory(**keywords)
    if type(env).__name__ in _READ_EMPTY_LOGS:
        env.step = partial(_step_past_empty_log, env)
    return env


def _step_past_empty_log(env: Any, actions: np.ndarray) -> Any:
    try:
        return type(env).step(env, actions)
    except KeyError:  # the step has been taken
        return env.observations, env.rewards, env.terminals, env.truncations, []

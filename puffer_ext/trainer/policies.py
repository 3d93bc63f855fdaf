"""`load_policy`: the policy that a config describes, checked against how it will be called."""

import copy
import inspect
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.runs import archives
from puffer_ext.runs.names import STATE_NAME
from puffer_ext.trainer.checkpoint import folders
from puffer_ext.trainer.config.code import (
    checked_keywords,
    find_attribute,
    import_named,
    import_package,
)
from puffer_ext.trainer.config.origins import noted
from puffer_ext.trainer.config.unstored import BUILT_FROM, require_given
from puffer_ext.trainer.envs import seed_everything
from puffer_ext.trainer.loggers import download_model
from puffer_ext.trainer.upstream.library import pufferlib

_LEAST_IMAGE_SIDE = 32
_NO_LSTM = "Set `rnn_name = None` under [base], or pass `--rnn-name None`"


def load_policy(args: dict[str, Any], vecenv: Any, env_name: str | None = None) -> torch.nn.Module:
    """Seed Python, NumPy and torch with `train.seed`, and build the policy.

    Args:
        args: The settings. Any weights that they name are loaded.
        vecenv: The envs that it will act in.
        env_name: Whose run "latest" means, if not that of the env in `args`.

    Returns:
        The policy, on `train.device`.

    Raises:
        UsageError: The policy cannot be built, or the weights do not fit it.
        DamagedDataError: The weights are not what was written.
    """
    require_given({key: args.get(key) for key in BUILT_FROM["policy"]})
    train, env = args["train"], vecenv.driver_env
    check_device(train["device"])
    policy_class = _find_class(args, "policy_class" if args.get("policy_class") else "policy_name")
    keywords = checked_keywords(policy_class, "policy", args.get("policy", {}), positional=1)
    if getattr(policy_class, "__module__", "") == "pufferlib.environments.atari.torch":
        keywords = {"flat_size": _atari_features(env.single_observation_space.shape)} | keywords
    seed_everything(train["seed"])
    policy = policy_class(env, **keywords)
    if not isinstance(policy, torch.nn.Module):
        raise UsageError(f"The policy must be a torch.nn.Module, not {type(policy).__name__}.")
    if args["rnn_name"] is not None:
        policy = _add_rnn(args, env, policy)
    policy = policy.to(train["device"])

    if args.get("load_id") is not None:
        _load_weights(policy, download_model(args))
    if (path := args.get("load_model_path")) is not None:
        env_name = env_name or train.get("env") or args.get("env_name")
        path = folders.model_file(path, train.get("data_dir", ""), str(env_name))
        _load_weights(policy, path)
    _require_forward_methods(policy)
    return noted(policy, {**args, "load_model_path": path})


def warn_of_images(args: dict[str, Any], env: Any) -> None:
    """The default policy would train on them without a word, slowly and to no end."""
    if args.get("policy_class") or args["policy_name"] != "Policy" or args["package"]:
        return
    space = getattr(getattr(env, "env", None), "observation_space", None)
    space = env.single_observation_space if space is None or callable(space) else space
    shapes = [part.shape or () for part in pufferlib.emulation.flatten_space(space)]
    if images := [own for own in shapes if sum(size >= _LEAST_IMAGE_SIDE for size in own) >= 2]:
        warnings.warn(
            f"This env gives images of shape {images[0]}, and the default policy has no "
            "convolutions, so it will hardly learn. Set policy_class, as "
            "examples/puffer_images.py shows.",
            stacklevel=1,
        )


def check_device(device: Any) -> None:
    """Refuse a device that this machine does not have."""
    try:
        wanted = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(
            f"train.device {device!r} is no device. Use cpu, cuda or cuda:N."
        ) from None
    backend = getattr(torch, wanted.type, None)
    count = backend.device_count() if backend is not None and backend.is_available() else 0
    if (wanted.index or 0) >= count:
        raise UsageError(
            f"train.device is {device!r}, but torch {torch.__version__} finds {count} "
            f"{wanted.type.upper()} devices here. Pass `--train.device cpu`, or leave it unset."
        )


def prepare_policy(policy: torch.nn.Module, vecenv: Any, use_rnn: bool) -> None:
    """Add a missing `forward_eval`, and refuse a policy that `use_rnn` does not suit."""
    _require_forward_methods(policy)
    # Upstream's unpacking of Dict observations calls a torch function that is on its way out.
    warnings.filterwarnings("ignore", "_check_is_size", FutureWarning, r"pufferlib\.pytorch")
    name = type(policy).__name__
    if not use_rnn:
        if isinstance(policy, pufferlib.models.LSTMWrapper):
            raise UsageError(f"{name} is recurrent, but train.use_rnn is false. Set it to true.")
        return
    problem = None if hasattr(policy, "hidden_size") else "it has no hidden_size"
    recurrent_layers = torch.nn.RNNBase | torch.nn.RNNCellBase
    if not any(isinstance(layer, recurrent_layers) for layer in policy.modules()):
        problem = problem or _failure_on_sequences(policy, vecenv)
    if problem:
        raise UsageError(
            f"train.use_rnn is true, but {name} is not a recurrent policy: {problem}. For a "
            'feed-forward policy, set args["train"]["use_rnn"] = False (`--train.use-rnn false`).'
        )


def _require_forward_methods(policy: Any) -> None:
    if not hasattr(policy, "forward_eval"):  # upstream's own Convolutional has none
        policy.forward_eval = policy.forward
    for method in ("forward", "forward_eval"):
        try:
            inspect.signature(getattr(policy, method)).bind("observations", "state")
        except TypeError:
            raise UsageError(
                f"{type(policy).__name__}.{method} must take (observations, state=None)."
            ) from None


def _find_class(args: dict[str, Any], key: str) -> Callable[..., Any]:
    name = args[key]
    if key == "policy_class" or callable(name) or ":" in name:
        return import_named(args, key)
    # Ocean's Policy and Recurrent are PufferLib's general ones, so they serve any env.
    return find_attribute(import_package(args["package"] or "ocean").torch, name, key)


def _atari_features(shape: tuple[int, ...]) -> int:
    """Upstream's policy assumes the usual screen, and some games have a taller one."""
    height, width = (((size - 8) // 4 - 3) // 2 - 1 for size in shape[-2:])
    return 64 * height * width


def _add_rnn(args: dict[str, Any], env: Any, policy: torch.nn.Module) -> torch.nn.Module:
    rnn_class, name = _find_class(args, "rnn_name"), type(policy).__name__
    is_stock = isinstance(rnn_class, type) and issubclass(rnn_class, pufferlib.models.LSTMWrapper)
    needed = ("encode_observations", "decode_actions", "is_continuous") if is_stock else ()
    if missing := [attribute for attribute in needed if not hasattr(policy, attribute)]:
        raise UsageError(
            f"The config wraps the policy in an LSTM (rnn_name = {args['rnn_name']}), but {name} "
            f"has no {', '.join(missing)}. {_NO_LSTM}, or add what is missing."
        )
    keywords = checked_keywords(rnn_class, "rnn", args.get("rnn", {}), positional=2)
    wrapped = rnn_class(env, policy, **keywords)
    width = getattr(policy, "hidden_size", None)
    if is_stock and {wrapped.input_size, wrapped.hidden_size} != {width}:
        problem = _failure_on_sequences(wrapped, env)
        if problem:
            raise UsageError(
                f"{name} (hidden_size {width}) does not fit an LSTM with rnn.input_size "
                f"{wrapped.input_size} and rnn.hidden_size {wrapped.hidden_size}: {problem}. "
                "Set both to the policy's width."
            )
    return wrapped


def _failure_on_sequences(policy: torch.nn.Module, env: Any) -> str | None:
    """Say what goes wrong when a copy of the policy is given a (2, 3, *obs) batch, if anything."""
    space = env.single_observation_space
    observations = torch.from_numpy(np.zeros((2, 3, *space.shape), space.dtype))
    actions = torch.zeros(2, 3, *env.single_action_space.shape, dtype=torch.int64)
    try:
        trial = copy.deepcopy(policy).cpu()
    except Exception:  # a policy that cannot be copied cannot be tried without side effects
        return None
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            values = trial(observations, {"action": actions, "lstm_h": None, "lstm_c": None})[1]
    except (AssertionError, RuntimeError, ValueError) as error:
        return f"a batch of sequences raises {error!r}"
    return None if values.numel() == 6 else "it does not give a value for each step of a sequence"


def _read_weights(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(
            f"--load-model-path {path} is not a file. Name a .pt file, a run folder or 'latest'."
        )
    if path.name == STATE_NAME and (state := folders.load(path)):
        return state["model_state_dict"]
    content = io.BytesIO(path.read_bytes())
    try:
        if content.getvalue().startswith(b"PK"):  # the format before torch 1.6 has no checksums
            archives.verify(content)
        weights = torch.load(content, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises a different type for each kind of damage
        reason = str(error).partition("\n")[0]
        raise DamagedDataError(f"{path} is damaged, or is not a model file: {reason}") from error
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise UsageError(f"{path} does not hold a policy's weights. Name a model_*.pt file.")
    return weights


def _load_weights(policy: torch.nn.Module, path: Path) -> None:
    weights = _read_weights(path)
    if weights.keys() != policy.state_dict().keys():  # saved from DistributedDataParallel?
        weights = {key.removeprefix("module."): value for key, value in weights.items()}
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(
            f"{path} is for another policy or env. Use the config that trained it. {error}"
        ) from None

"""The four kinds of replay buffer, and the arguments that make another buffer of the same kind."""

from typing import Any

from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from puffer_ext.errors import UsageError

_CLASSES: dict[str, type] = {}


def variant_of(buffer_class: type) -> str:
    """Name the kind of a stock or compressed class, as files do."""
    kinds = {"her": HerReplayBuffer, "dict": DictReplayBuffer, "n-step": NStepReplayBuffer}
    return next((name for name, stock in kinds.items() if issubclass(buffer_class, stock)), "plain")


def register(*classes: type) -> None:
    """Name the classes that files and pickles of each kind are loaded as."""
    _CLASSES.update({variant_of(buffer_class): buffer_class for buffer_class in classes})


def compressed_class(variant: str) -> Any:
    return _CLASSES[variant]


def class_to_build(called_on: type, variant: str) -> Any:
    """Choose the class for `called_on.load` or `.from_buffer`. The plain class takes any kind."""
    if variant_of(called_on) == variant:
        return called_on
    fitting = compressed_class(variant)
    if called_on is compressed_class("plain") or issubclass(fitting, called_on):
        return fitting
    raise UsageError(
        f"{called_on.__name__} cannot take over a {variant} replay buffer. Use {fitting.__name__}."
    )


def stock_settings(buffer: Any) -> dict[str, Any]:
    """Return, as plain JSON values, the buffer's keyword arguments that stock classes know."""
    settings: dict[str, Any] = {
        "optimize_memory_usage": bool(buffer.optimize_memory_usage),
        "handle_timeout_termination": bool(buffer.handle_timeout_termination),
    }
    if hasattr(buffer, "n_steps"):
        settings.update(n_steps=int(buffer.n_steps), gamma=float(buffer.gamma))
    if isinstance(buffer, HerReplayBuffer):
        settings.update(
            n_sampled_goal=int(buffer.n_sampled_goal),
            goal_selection_strategy=buffer.goal_selection_strategy.name.lower(),
            copy_info_dict=bool(buffer.copy_info_dict),
        )
    return settings


def arguments(buffer_class: type, like: Any, rows: int, envs: int, env: Any) -> dict[str, Any]:
    """Return the constructor arguments that give a buffer its size and the spaces of `like`."""
    return {
        "buffer_size": rows * envs,
        "observation_space": like.observation_space,
        "action_space": like.action_space,
        "n_envs": envs,
        **({"env": env} if issubclass(buffer_class, HerReplayBuffer) else {}),
    }


def rows_in_use(buffer: Any) -> int:
    """Count the leading rows that can be sampled. HER goes on sampling old rows after `reset`."""
    if isinstance(buffer, HerReplayBuffer):
        return max(buffer.size(), int(buffer.ep_length.nonzero()[0].max(initial=-1)) + 1)
    return buffer.size()

"""The four kinds of replay buffer, and the arguments that make another buffer of the same kind."""

import inspect
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import BaseBuffer, DictReplayBuffer, ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from puffer_ext.engines.pieces import row_blocks
from puffer_ext.errors import UsageError
from sb3_bridge.base import CompressedBuffer, TakesOptions
from sb3_bridge.observations import is_column
from sb3_bridge.options import parse_options
from sb3_bridge.versions import NStepReplayBuffer

STOCK_CLASSES: dict[str, type] = {
    "her": HerReplayBuffer,
    "dict": DictReplayBuffer,
    "n-step": NStepReplayBuffer,
    "plain": ReplayBuffer,
}
_DEFAULTS: dict[str, Any] = {
    "optimize_memory_usage": False,
    "handle_timeout_termination": True,
    "n_envs": 1,
    "n_steps": 1,
    "gamma": 0.99,
}
_CLASSES: dict[str, type] = {}


def variant_of(buffer_class: type) -> str:
    """Name the kind of a stock or compressed class, as files do."""
    return next(name for name, stock in STOCK_CLASSES.items() if issubclass(buffer_class, stock))


def register(*classes: type) -> None:
    """Name the classes that files and pickles of each kind are loaded as."""
    _CLASSES.update({variant_of(buffer_class): buffer_class for buffer_class in classes})


def class_of_variant(variant: str) -> Any:
    return _CLASSES[variant]


def class_to_build(called_on: type, variant: str) -> Any:
    """Choose the class for `called_on.load` or `.from_buffer`. The plain class takes any kind."""
    if variant_of(called_on) == variant:
        return called_on
    fitting = class_of_variant(variant)
    if called_on is class_of_variant("plain") or issubclass(fitting, called_on):
        return fitting
    raise UsageError(
        f"{called_on.__name__} cannot take over a {variant} replay buffer. Use {fitting.__name__}."
    )


def n_steps_of(buffer: Any) -> int:
    """The steps in its returns. A class written for stock may mean something else by `n_steps`."""
    if isinstance(buffer, NStepReplayBuffer):
        return buffer.n_steps
    ours = isinstance(buffer, CompressedBuffer)
    if ours and (buffer._compression.multi_step or not isinstance(buffer, TakesOptions)):
        return buffer.n_steps
    return 1


def stock_settings(buffer: Any) -> dict[str, Any]:
    """Return, as plain JSON values, the buffer's keyword arguments beside the options."""
    settings: dict[str, Any] = {
        "optimize_memory_usage": bool(buffer.optimize_memory_usage),
        "handle_timeout_termination": bool(buffer.handle_timeout_termination),
    }
    steps, gamma = int(n_steps_of(buffer)), getattr(buffer, "gamma", None)
    settings.update(
        n_steps=steps, gamma=float(gamma) if isinstance(gamma, Real) else _DEFAULTS["gamma"]
    )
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


def build(buffer_class: Any, given: dict[str, Any], gets_attributes: bool = False) -> Any:
    """Call the class. A subclass's constructor need not take an argument that has its default.

    If the buffer `gets_attributes` afterwards, it can do without a constructor that needs more.
    """
    bases = (base for base in buffer_class.__mro__ if base is not TakesOptions)
    taken = inspect.signature(next(base for base in bases if "__init__" in vars(base)).__init__)
    passed = given
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.parameters.values()):
        unwanted = (_DEFAULTS | parse_options({})).items()
        passed = {n: v for n, v in given.items() if n in taken.parameters or (n, v) not in unwanted}
    try:
        return buffer_class(**passed)
    except TypeError as error:
        if gets_attributes:
            buffer = buffer_class.__new__(buffer_class)
            vars(buffer).update(vars(class_of_variant(variant_of(buffer_class))(**given)))
            return buffer
        raise UsageError(
            f"{buffer_class.__name__} cannot be built from a buffer's usual arguments ({error}). "
            "Pickle such a buffer, or call this on CompressedReplayBuffer to get only its rows."
        ) from error


def rows_in_use(buffer: Any) -> int:
    """Count the leading rows that can be sampled. HER goes on sampling old rows after `reset`."""
    size = BaseBuffer.size(buffer)
    if isinstance(buffer, HerReplayBuffer):
        return max(size, int(buffer.ep_length.nonzero()[0].max(initial=-1)) + 1)
    return size


def rows_written(buffer: Any, arrays: Iterable[Any]) -> int:
    """Count the leading rows that a copy needs, as `reset` or a user may leave data past `pos`."""
    count = rows_in_use(buffer)
    for array in arrays:
        count = max(count, array.store.filled) if is_column(array) else _rows_set(array, count)
    return min(count, buffer.buffer_size)


def _rows_set(array: Any, least: int) -> int:
    """One more than the last row that is not all zero bytes, or `least` if that is more."""
    for block in reversed([*row_blocks(array)]):
        if block.stop <= least:
            break
        data = np.frombuffer(array[block].tobytes(), np.uint8).reshape(block.stop - block.start, -1)
        if data.max(initial=0):
            return max(least, block.start + int(data.any(axis=1).nonzero()[0][-1]) + 1)
    return least

"""Classes that are made at run time: from an algorithm, or from a user's own buffer class."""

import copyreg
import sys
from abc import ABCMeta
from collections.abc import Callable
from functools import cache
from typing import Any

from stable_baselines3.common.buffers import BaseBuffer

from sb3_bridge import replay, rollout
from sb3_bridge.base import CompressedBuffer

Recipe = tuple[Callable[..., type], tuple[Any, ...]]


class Derived(ABCMeta):
    """No module has such a class under its name, so it is pickled as the call that made it."""


def _reduce(cls: type) -> Recipe | str:
    return vars(cls).get("_recipe", cls.__qualname__)  # a subclass of one has a name again


copyreg.pickle(Derived, _reduce)  # type: ignore[arg-type]


@cache
def _metaclass(theirs: type) -> type:
    if issubclass(Derived, theirs) or issubclass(theirs, Derived):
        return Derived
    both = type(theirs.__name__, (Derived, theirs), {})
    copyreg.pickle(both, _reduce)  # type: ignore[arg-type]
    return both


def derive(like: type, bases: tuple[type, ...], recipe: Recipe, **attributes: Any) -> Any:
    """A class with the name and the documentation of `like`."""
    own = {"__module__": like.__module__, "__doc__": like.__doc__, "_recipe": recipe}
    return _metaclass(type(like))(like.__name__, bases, own | attributes)


def compressed_class(requested: Any) -> Any:
    """The compressed counterpart of a buffer class. Anything that has none comes back as it is.

    Pickles call this by module and name, so neither may change.
    """
    is_buffer = isinstance(requested, type) and issubclass(requested, BaseBuffer)
    if not is_buffer or issubclass(requested, CompressedBuffer):
        return requested
    classes: list[type[CompressedBuffer]] = [
        replay.CompressedReplayBuffer,
        replay.CompressedDictReplayBuffer,
        replay.CompressedNStepReplayBuffer,
        replay.CompressedHerReplayBuffer,
        rollout.CompressedRolloutBuffer,
        rollout.CompressedDictRolloutBuffer,
    ]
    if "sb3_contrib" in sys.modules:
        from sb3_bridge import contrib

        classes += [getattr(contrib, name) for name in contrib.__all__]
    counterparts: dict[type, type] = {compressed.stock_class: compressed for compressed in classes}
    if requested in counterparts:
        return counterparts[requested]
    nearest = next((counterparts[base] for base in requested.__mro__ if base in counterparts), None)
    if nearest is None:
        return requested
    return _mixed(requested, nearest)


@cache
def _mixed(theirs: type, ours: type) -> type:
    return derive(theirs, (theirs, ours), (compressed_class, (theirs,)))


def as_requested(buffer_class: Any) -> Any:
    """The user's own class, if `compressed_class` derived this one from it."""
    recipe = vars(buffer_class).get("_recipe") if isinstance(buffer_class, type) else None
    return recipe[1][0] if recipe else buffer_class

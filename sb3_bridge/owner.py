"""Keeps a buffer in step with the model that uses it.

An unwrapped algorithm tells its buffer nothing of itself, so the model is found on the call stack.
"""

import sys
from traceback import walk_stack
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from puffer_ext.errors import UsageError

_STOCK_LOAD = vars(BaseAlgorithm)["load"].__func__.__code__
_STOCK_PACKAGES = "stable_baselines3.", "sb3_contrib."


def _model_in(method: str) -> Any:
    """The nearest model that is running a method of that name, or None."""
    frames = (frame for frame, _ in walk_stack(sys._getframe(1)) if frame.f_code.co_name == method)
    selves = (frame.f_locals.get("self") for frame in frames)
    return next((model for model in selves if isinstance(model, BaseAlgorithm)), None)


def is_loading_model() -> bool:
    return any(frame.f_code is _STOCK_LOAD for frame, _ in walk_stack(sys._getframe(1)))


def buffer_of(model: BaseAlgorithm) -> Any:
    return getattr(model, "replay_buffer", getattr(model, "rollout_buffer", None))


def model_building(buffer: Any) -> Any:
    """The model whose own buffer this will be, or None. A model may build others besides."""
    model = _model_in("_setup_model")
    named = getattr(model, "replay_buffer_class", getattr(model, "rollout_buffer_class", None))
    return model if named is type(buffer) and buffer_of(model) is None else None


def model_training_on(buffer: Any) -> Any:
    model = _model_in("train")
    return model if buffer_of(model) is buffer else None


def refuse_dividing_twice(model: Any) -> None:
    """Call this for a model whose buffer has `normalize_images`.

    A saved model still opens, and is refused once it trains.
    """
    if model is None or is_loading_model():
        return
    space = model.observation_space
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    if _policy_divides(model) and any(map(is_image_space, parts)):
        raise UsageError(
            "The buffer's normalize_images=True divides images by 255, and the policy divides them "
            "again. So the network would learn from values up to 0.004, and act on values up to 1. "
            "Leave normalize_images out of the buffer's options. Load a model or a buffer that was "
            f"saved with it by with_compression({type(model).__name__}, normalize_images=False)."
        )


def _policy_divides(model: Any) -> bool:
    if (policy := getattr(model, "policy", None)) is not None:
        return getattr(policy, "normalize_images", False)
    # The policy is built after the buffer, and a user's class may set this in its constructor.
    is_stock = model.policy_class.__module__.startswith(_STOCK_PACKAGES)
    return is_stock and model.policy_kwargs.get("normalize_images", True)

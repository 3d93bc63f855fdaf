"""The warning for a buffer that divides images which the policy divides again."""

import sys
from types import FrameType

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from puffer_ext.errors import warn_caller
from sb3_bridge.observations import parts_of


def model_in_setup() -> BaseAlgorithm | None:
    """The model that is building a buffer. Unless it is wrapped, only the stack can tell."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_setup_model":
        frame = frame.f_back
    model = frame and frame.f_locals.get("self")
    return model if isinstance(model, BaseAlgorithm) else None


def warn_of_scaling(model: BaseAlgorithm | None) -> None:
    """Call this for a model whose buffer has `normalize_images`."""
    if (
        model is not None
        and model.policy_kwargs.get("normalize_images", True)
        and any(map(is_image_space, parts_of(model.observation_space).values()))
    ):
        warn_caller(
            "The buffer's normalize_images=True divides images by 255, and the policy divides them "
            "again. So the network learns from values up to 0.004, and acts on values up to 1. "
            "Leave normalize_images out of the buffer's options."
        )

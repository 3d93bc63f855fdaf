"""The attributes that a subclass, or its user, has added to a replay buffer."""

from numbers import Real
from typing import Any

from sb3_bridge.base import CompressedBuffer
from sb3_bridge.observations import ARRAY_NAMES
from sb3_bridge.persistence.variants import arguments, class_of_variant, stock_settings, variant_of

# Our classes have these, and a user's class may mean something else by them.
_SHARED_NAMES = "n_steps", "gamma", "options"


def own_attributes(buffer: Any) -> dict[str, Any]:
    """Those of a stock or compressed buffer that our class of its kind would not have."""
    ours = stock_settings(buffer)
    if isinstance(buffer, CompressedBuffer):
        ours["options"] = buffer._compression.options
    usual = _usual_names(buffer)

    def is_own(name: str, value: Any) -> bool:
        if name not in _SHARED_NAMES:
            return name not in usual
        return name not in ours or not isinstance(value, Real | dict) or value != ours[name]

    return {name: value for name, value in vars(buffer).items() if is_own(name, value)}


def set_own_attributes(buffer: Any, attributes: dict[str, Any]) -> None:
    """A file may name any attribute, but cannot replace what loading it has checked."""
    if not attributes:
        return
    reserved = _usual_names(buffer)
    if type(buffer) is not class_of_variant(variant_of(type(buffer))):
        reserved -= {*_SHARED_NAMES}
    vars(buffer).update({name: value for name, value in attributes.items() if name not in reserved})


def _usual_names(buffer: Any) -> set[str]:
    base = class_of_variant(variant_of(type(buffer)))
    return {*ARRAY_NAMES, *vars(base(**arguments(base, buffer, 1, 1, None), device="cpu"))}

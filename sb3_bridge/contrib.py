"""sb3-contrib's Maskable and Recurrent rollout buffers. This module needs the `contrib` extra."""

# sb3-contrib types `add` with *args, which mypy cannot match with the mixin's named `obs`.
# mypy: disable-error-code="misc"

from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer

from sb3_bridge.rollout import RolloutMixin

__all__ = [
    "CompressedMaskableDictRolloutBuffer",
    "CompressedMaskableRolloutBuffer",
    "CompressedRecurrentDictRolloutBuffer",
    "CompressedRecurrentRolloutBuffer",
]


class CompressedMaskableRolloutBuffer(RolloutMixin, MaskableRolloutBuffer):
    """`MaskableRolloutBuffer` with compressed observations."""

    stock_class = MaskableRolloutBuffer


class CompressedMaskableDictRolloutBuffer(RolloutMixin, MaskableDictRolloutBuffer):
    """`MaskableDictRolloutBuffer` with compressed observations."""

    stock_class = MaskableDictRolloutBuffer


class CompressedRecurrentRolloutBuffer(RolloutMixin, RecurrentRolloutBuffer):
    """`RecurrentRolloutBuffer` with compressed observations."""

    stock_class = RecurrentRolloutBuffer
    _samples_arrays = True


class CompressedRecurrentDictRolloutBuffer(RolloutMixin, RecurrentDictRolloutBuffer):
    """`RecurrentDictRolloutBuffer` with compressed observations."""

    stock_class = RecurrentDictRolloutBuffer
    _samples_arrays = True

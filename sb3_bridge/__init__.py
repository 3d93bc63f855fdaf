"""Stable-Baselines3 buffers that hold observations compressed, and give the same samples."""

from sb3_bridge.algorithms import with_compression
from sb3_bridge.callbacks import CompressionStatsCallback
from sb3_bridge.replay import (
    CompressedDictReplayBuffer,
    CompressedHerReplayBuffer,
    CompressedNStepReplayBuffer,
    CompressedReplayBuffer,
)
from sb3_bridge.rollout import CompressedDictRolloutBuffer, CompressedRolloutBuffer
from sb3_bridge.versions import sb3_version

__all__ = [
    "CompressedDictReplayBuffer",
    "CompressedDictRolloutBuffer",
    "CompressedHerReplayBuffer",
    "CompressedNStepReplayBuffer",
    "CompressedReplayBuffer",
    "CompressedRolloutBuffer",
    "CompressionStatsCallback",
    "sb3_version",
    "with_compression",
]

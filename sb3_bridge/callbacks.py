"""Reports a buffer's memory to Stable-Baselines3's logger."""

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from puffer_ext.errors import UsageError
from puffer_ext.store.stats import device_ratio
from sb3_bridge.base import CompressedBuffer
from sb3_bridge.owner import buffer_of


def record_stats(model: BaseAlgorithm) -> None:
    """Put the figures of the model's buffer, if that is compressed, in the next log dump."""
    buffer = buffer_of(model)
    if isinstance(buffer, CompressedBuffer):
        stats = CompressedBuffer.stats(buffer)  # a user's class may have a `stats` of its own
        for name in ("ratio", "raw_bytes", "held_bytes", "peak_bytes"):
            model.logger.record(f"buffer/{name}", stats[name])
        if stats["device_bytes"]:
            model.logger.record("buffer/device_ratio", device_ratio(stats))


class CompressionStatsCallback(BaseCallback):
    """Logs ratio and bytes for a model that was given a compressed buffer class by hand."""

    def _on_training_start(self) -> None:
        buffer = buffer_of(self.model)
        if not isinstance(buffer, CompressedBuffer):
            raise UsageError(
                "CompressionStatsCallback needs a compressed buffer, but the model has "
                f"{type(buffer).__name__}. Build it with "
                f"with_compression({type(self.model).__name__}), or leave the callback out."
            )

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        record_stats(self.model)

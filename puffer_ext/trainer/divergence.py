"""Noticing weights that are no longer numbers, and saying what probably made them so."""

from typing import Any

import torch

from puffer_ext.errors import DivergedError
from puffer_ext.trainer.checkpoint.folders import STATE_NAME


def rollout_fault(trainer: Any) -> str | None:
    """Say what in the rollout just collected would ruin the weights, if anything."""
    if not _is_finite(trainer.rewards):
        return "the env gave a reward that is NaN"
    for segment, _ in (~trainer.values.isfinite()).nonzero()[:1].tolist():
        if not _is_finite(trainer.observations[segment]):
            return "the env gave an observation that is NaN or infinite"
    return None


def require_finite(trainer: Any, fault: str | None) -> None:
    """Raise DivergedError unless the weights, and the gradients towards the next step, are finite.

    The ranks share their gradients, so all of them raise in the same epoch.
    """
    for name, weight in trainer.uncompiled_policy.named_parameters():
        if weight.requires_grad and not (_is_finite(weight) and _is_finite(weight.grad)):
            rate = trainer.config["learning_rate"]
            cause = fault or f"train.learning_rate ({rate}) is too high, or a loss overflowed"
            kept = (
                f"The last sound checkpoint is still in {trainer.run_dir}."
                if (trainer.run_dir / STATE_NAME).exists()
                else "The weights were not saved."
            )
            raise DivergedError(
                f"Training stopped at epoch {trainer.epoch}: the policy's "
                f"{name.removeprefix('module.')} is not finite. The likely cause is that {cause}. "
                f"{kept}"
            )


def _is_finite(tensor: torch.Tensor | None) -> bool:
    if tensor is not None and tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return tensor is None or bool(tensor.isfinite().all())

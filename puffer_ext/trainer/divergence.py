"""Noticing weights that are no longer numbers, and saying what probably made them so."""

from typing import Any

import numpy as np
import torch

from puffer_ext.errors import DivergedError
from puffer_ext.runs.names import STATE_NAME

_BAD_OBSERVATION = "the env gave an observation that is NaN or infinite"
_TORCHS_REFUSALS = "to satisfy the constraint", "all elements of std"


def rollout_fault(trainer: Any) -> str | None:
    """Say what in the rollout just collected would ruin the weights, if anything."""
    if not _is_finite(trainer.rewards):
        return "the env gave a reward that is NaN"
    if not _is_finite(trainer.values):
        segment = int((~trainer.values.isfinite()).nonzero()[0, 0])
        return None if _is_finite(trainer.observations[segment]) else _BAD_OBSERVATION
    return None


def require_finite(trainer: Any, fault: str | None) -> None:
    """Raise DivergedError unless the weights, and the gradients towards the next step, are finite.

    The ranks share their gradients, so all of them raise in the same epoch.
    """
    for name, weight in trainer.uncompiled_policy.named_parameters():
        if weight.requires_grad and not (_is_finite(weight) and _is_finite(weight.grad)):
            raise _diverged(trainer, f"{name.removeprefix('module.')} is not finite", fault)


def require_finite_rewards(trainer: Any, largest: list[float]) -> None:
    """`largest` has each rank's largest reward, so all of them raise in the same epoch."""
    for rank, reward in enumerate(largest):
        if not np.isfinite(reward):
            where = f"on rank {rank} " if len(largest) > 1 else ""
            raise DivergedError(
                f"Training stopped at epoch {trainer.epoch}: {where}the env gave a reward that is "
                f"{'NaN' if np.isnan(reward) else 'infinite'}. Nothing was learned from it. "
                "Make every reward a finite float32."
            )


def explain(trainer: Any, error: BaseException, fault: str | None) -> None:
    """Raise DivergedError in place of whatever a broken policy's output made torch or an env raise.

    `torch.compile` and TorchRL turn off the checks of torch's distributions. The output then goes
    on until it is sampled from, or until the env sees the actions.
    """
    if isinstance(error, DivergedError) or not isinstance(error, Exception):
        return
    refused = any(words in str(error) for words in _TORCHS_REFUSALS)
    if refused or not _is_finite(trainer.actions):
        shared = getattr(trainer.vecenv, "buf", None)  # where worker processes write
        latest = shared["observations"] if shared else getattr(trainer.vecenv, "observations", 0)
        fault = fault or (None if np.isfinite(latest).all() else _BAD_OBSERVATION)
        raise _diverged(trainer, "output is no valid distribution", fault) from error


def _diverged(trainer: Any, symptom: str, fault: str | None) -> DivergedError:
    rate = trainer.config["learning_rate"]
    cause = fault or f"train.learning_rate ({rate}) is too high, or a loss overflowed"
    kept = "These weights were not saved."
    is_known = trainer._ranks.rank == 0 and trainer._has_run_dir()
    if is_known and (trainer.run_dir / STATE_NAME).exists():
        kept += f" The last sound checkpoint is still in {trainer.run_dir}."
    return DivergedError(
        f"Training stopped at epoch {trainer.epoch}: the policy's {symptom}. The likely cause is "
        f"that {cause}. {kept}"
    )


def _is_finite(tensor: Any) -> bool:
    """Anything but a tensor passes, such as a missing gradient or what a subclass has put there."""
    if not isinstance(tensor, torch.Tensor):
        return True
    return bool((tensor.coalesce().values() if tensor.is_sparse else tensor).isfinite().all())

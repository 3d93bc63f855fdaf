"""Refuse, before the first step, the settings on which upstream's loops would fail later."""

from collections.abc import Mapping
from math import isfinite
from numbers import Integral, Real
from typing import Any

from puffer_ext.errors import UsageError, suggestion
from puffer_ext.trainer.config.values import CHOICES, AtMost


def checked_sizes(config: Mapping[str, Any], agents: int, agents_per_batch: int) -> dict[str, int]:
    """Return the sizes with "auto" and defaults worked out, or raise UsageError."""
    if agents % agents_per_batch:
        raise UsageError(
            f"The envs step {agents_per_batch} of their {agents} agents at a time, which leaves "
            "some over. Make vec.num_envs a multiple of vec.batch_size."
        )
    batch, horizon = batch_and_horizon(config, agents)
    sizes = {"batch_size": batch, "bptt_horizon": horizon}
    if isinstance(most := config["minibatch_size"], AtMost):
        sizes["minibatch_size"] = max(1, min(most, batch) // horizon) * horizon
    _check_minibatch({**config, **sizes}, batch, horizon)
    if _number(config, "total_timesteps") < batch:
        raise UsageError(
            f"train.total_timesteps is {config['total_timesteps']}, less than one batch. "
            f"Give at least {batch}, or make the batch smaller."
        )
    _count(config, "checkpoint_interval")
    _count(config, "final_eval_epochs", least=0)
    for key in ("optimizer", "precision", "rewards", "truncations"):
        if config[key] not in (choices := CHOICES[f"train.{key}"]):
            raise UsageError(
                f"train.{key} is {config[key]!r}, but must be {' or '.join(choices)}."
                + suggestion(str(config[key]), choices)
            )
    return sizes


def batch_and_horizon(config: Mapping[str, Any], agents: int) -> tuple[int, int]:
    if isinstance(config["bptt_horizon"], AtMost):
        config = {**config, "bptt_horizon": _fitting_horizon(config, agents)}
    if config["batch_size"] == "auto":
        if config["bptt_horizon"] == "auto":
            raise UsageError(
                "train.batch_size and train.bptt_horizon are both auto. Give one of them a number."
            )
        horizon = _count(config, "bptt_horizon")
        return agents * horizon, horizon

    batch = _count(config, "batch_size")
    if config["bptt_horizon"] == "auto":
        horizon, unit, reason = batch // agents, agents, f"the {agents} agents"
    else:
        horizon = _count(config, "bptt_horizon")
        unit = agents * horizon
        reason = f"{unit} ({agents} agents x train.bptt_horizon {horizon})"
    if batch % unit:
        raise UsageError(
            f"train.batch_size is {batch}, but must be a multiple of {reason}. "
            f"Nearest that would work: {_nearest_multiples(batch, unit)}."
        )
    return batch, horizon


def _fitting_horizon(config: Mapping[str, Any], agents: int) -> int:
    """The longest horizon that suits the other sizes. Learning needs at least two steps."""
    most, steps = int(config["bptt_horizon"]), _number(config, "total_timesteps")
    minibatch = config["minibatch_size"]
    for horizon in range(most, 1, -1):
        if config["batch_size"] == "auto":
            fits = agents * horizon <= steps
        else:
            fits = _count(config, "batch_size") % (agents * horizon) == 0
        if fits and (isinstance(minibatch, AtMost) or minibatch % horizon == 0):
            return horizon
    return most


def _check_minibatch(config: Mapping[str, Any], batch: int, horizon: int) -> None:
    minibatch = _count(config, "minibatch_size")
    limit = _count(config, "max_minibatch_size")
    if min(minibatch, batch) > limit and limit % horizon:
        raise UsageError(
            f"train.max_minibatch_size is {limit}, but must be a multiple of train.bptt_horizon "
            f"({horizon}). Nearest that would work: {_nearest_multiples(limit, horizon)}."
        )

    def works(size: int) -> bool:
        return 0 < size <= batch and size % horizon == 0 and (size <= limit or size % limit == 0)

    if not works(minibatch):
        if minibatch > batch:
            rule = f"at most the batch size ({batch})"
        elif minibatch > limit:
            rule = f"a multiple of train.max_minibatch_size ({limit}) when above it"
        else:
            rule = f"a multiple of train.bptt_horizon ({horizon})"
        target = min(minibatch, batch)
        unit = limit if target > limit else horizon
        below = target // unit * unit
        nearest = " or ".join(str(size) for size in (below, below + unit) if works(size))
        raise UsageError(
            f"train.minibatch_size is {minibatch}, but must be {rule}. "
            f"Nearest that would work: {nearest or below or horizon}."
        )
    if _number(config, "update_epochs") * batch < minibatch:
        raise UsageError(
            f"train.update_epochs is {config['update_epochs']}, which leaves no whole minibatch "
            "to learn from. Give 1 or more."
        )


def _nearest_multiples(size: int, unit: int) -> str:
    below = size // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)


def _count(config: Mapping[str, Any], key: str, least: int = 1) -> int:
    value = config[key]
    if not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"train.{key} is {value!r}, but must be an integer of {least} or more.")
    return int(value)


def _number(config: Mapping[str, Any], key: str) -> float:
    value = config[key]
    if not isinstance(value, Real) or not isfinite(value):
        raise UsageError(f"train.{key} is {value!r}, but must be a finite number.")
    return float(value)

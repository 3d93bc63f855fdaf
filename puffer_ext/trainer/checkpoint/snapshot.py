"""Turn a trainer's state into values that load with `weights_only=True`, and back."""

import math
import random
import shlex
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from puffer_ext.errors import UsageError
from puffer_ext.runs.masking import masked
from puffer_ext.runs.names import BEFORE_THEY_WERE_SETTINGS, model_name
from puffer_ext.trainer.checkpoint import extra
from puffer_ext.trainer.checkpoint.folders import State, unsaved_in
from puffer_ext.trainer.checkpoint.plain import plain
from puffer_ext.trainer.config.unstored import BUILT_FROM
from puffer_ext.trainer.config.values import KEYWORD_SECTIONS
from puffer_ext.trainer.distributed import unwrapped
from puffer_ext.trainer.processes import launch_command

# These say where, how fast or how long a run goes, and not what it learns, so a resume may differ.
_FREE_SETTINGS = {
    "checkpoint_interval",
    "compile",
    "compile_fullgraph",
    "compile_mode",
    "compression",
    "cpu_offload",
    "data_dir",
    "decode",
    "device",
    "final_eval_epochs",
    "name",
    "project",
    "torch_deterministic",
    "total_timesteps",
}
# These change what is learned, but a resume may change them too, and says so.
_ADJUSTABLE = ("train.learning_rate", "train.minibatch_size", "train.max_minibatch_size")
_RANKS_OWN = _FREE_SETTINGS - {"total_timesteps", "checkpoint_interval", "final_eval_epochs"} | {
    "seed"
}


def fixed_settings(config: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    """Return the settings that a resumed run must share with its checkpoint, by dotted name."""
    settings = {f"train.{key}": config[key] for key in config if key not in _FREE_SETTINGS}
    return {"env": settings.pop("train.env"), "ranks": ranks, **settings}


def keyword_settings(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of the env and the policy, which only `train` knows."""
    sections = {name: args.get(name, {}) for name in KEYWORD_SECTIONS}
    return {
        "keywords": {f"{name}.{key}": own[key] for name, own in sections.items() for key in own}
    }


def own_part(trainer: Any) -> tuple[State, State | None]:
    """Return what each rank adds to a checkpoint."""
    return random_state(trainer.config["device"]), extra.packed(trainer)


def capture(trainer: Any, steps: int, parts: list[tuple[State, State | None]]) -> State:
    """Return a checkpoint's content. It has the keys of upstream's `trainer_state.pt` too."""
    policy = unwrapped(trainer.uncompiled_policy)
    return {
        "env": str(trainer.config["env"]),
        "run_id": str(trainer.logger.run_id),
        "update": trainer.epoch,
        "global_step": steps,
        "agent_step": steps,
        # A loop that counts epochs ends at the last whole batch, and `train` goes past it.
        "finished": bool(
            steps >= trainer.config["total_timesteps"]
            or (trainer.epoch >= trainer.total_epochs and not trainer._stop_signal)
        ),
        "uptime": trainer.uptime,
        "reward_scale": trainer._reward_scale,
        "settings": masked(plain(trainer._settings)),
        "config": trainer._remembered,
        "model_name": model_name(trainer.epoch),
        "model_state_dict": policy.state_dict(),
        # Left over when an epoch's minibatches do not fill its last accumulated step.
        "gradients": [parameter.grad for parameter in policy.parameters()],
        "optimizer_state_dict": plain(trainer.optimizer.state_dict()),
        "scheduler_state_dict": plain(trainer.scheduler.state_dict()),
        "random_states": plain([part[0] for part in parts]),
        "extra_states": [part[1] for part in parts],
    }


def check_match(trainer: Any, state: State, source: object) -> list[str]:
    """Describe the settings that the trainer has adjusted. Any other difference is a UsageError."""
    policy = unwrapped(trainer.uncompiled_policy)
    if any(state.get("extra_states") or ()) and not trainer._keeps_extra_state():
        raise UsageError(
            f"Cannot resume {source}: it has a trainer's extra state, which "
            f"{type(trainer).__name__} would erase. Give the run's --trainer-class, or one with "
            "get_extra_state and set_extra_state, or start a new run with --load-model-path."
        )
    saved, current = masked(
        (BEFORE_THEY_WERE_SETTINGS | state["settings"], plain(trainer._settings))
    )
    if (ranks := saved["ranks"]) != current["ranks"]:
        raise UsageError(
            f"Cannot resume {source}: ranks was {ranks} and is now {current['ranks']}. Use `"
            f"{launch_command(ranks)} train --resume {shlex.quote(str(source))}`, "
            "or start a new run from its weights with --load-model-path."
        )
    old, new = saved.pop("keywords", None), current.pop("keywords", None)
    if old is not None and new is not None:  # these have no defaults, so absence is a difference
        unset = dict.fromkeys([*old, *new], "unset")
        saved, current = saved | unset | old, current | unset | new
    for name in unsaved_in(state):  # the settings in its place were not what the run used
        unused = BUILT_FROM.get(name, (name,))
        saved = {
            key: own
            for key, own in saved.items()
            if key == "env" or not {key, key.partition(".")[0]} & {*unused}
        }
    adjusted = _differences(
        {name: saved.pop(name) for name in _ADJUSTABLE if name in saved}, current
    )
    differences = _differences(saved, current)
    differences = differences or _weight_differences(state["model_state_dict"], policy.state_dict())
    if differences:
        raise UsageError(
            f"Cannot resume {source}: {'; '.join(differences)}. Use the run's own settings, "
            "or start a new run from its weights with --load-model-path."
        )
    return adjusted


def check_ranks_agree(configs: list[Mapping[str, Any]]) -> None:
    """Ranks on machines that lack the run folder have only the flags that they were given."""
    first, *others = (
        {f"train.{key}": value for key, value in config.items() if key not in _RANKS_OWN}
        for config in configs
    )
    for rank, other in enumerate(others, start=1):
        if names := [name for name in first if first[name] != other.get(name, first[name])]:
            raise UsageError(
                f"Rank {rank} has another {', '.join(names)} than rank 0. Copy the run folder to "
                "every node, or give every node all of the run's flags."
            )


def restore(trainer: Any, state: State, rank: int) -> None:
    policy = unwrapped(trainer.uncompiled_policy)
    policy.load_state_dict(state["model_state_dict"])
    for parameter, gradient in zip(policy.parameters(), state["gradients"], strict=True):
        parameter.grad = None if gradient is None else gradient.to(parameter.device)
    _restore_optimizer(trainer.optimizer, state["optimizer_state_dict"])
    old, new = (
        settings["train.learning_rate"] for settings in (state["settings"], trainer._settings)
    )
    schedule = state["scheduler_state_dict"]
    if "T_max" in schedule and trainer.scheduler.optimizer is trainer.optimizer:
        _restore_schedule(trainer.scheduler, schedule, new != old)
    else:  # a subclass has its own schedule or optimizer
        trainer.scheduler.load_state_dict(schedule)
        _scale_rates(trainer, new / old if old else 1)
    trainer.epoch, trainer._reward_scale = state["update"], state.get("reward_scale", 1.0)
    trainer.global_step = trainer.last_log_step = state["global_step"]
    trainer.start_time = time.time() - state["uptime"]
    if (extras := state.get("extra_states")) and any(extras):
        if rank >= len(extras):
            print(
                f"Rank {rank} gets rank 0's extra state, as only that was saved.", file=sys.stderr
            )
        if own := extras[rank if rank < len(extras) else 0]:
            trainer.set_extra_state(extra.unpacked(own, trainer.config["device"]))
    if rank < len(state["random_states"]):  # after a failure only rank 0's is saved
        restore_random(state["random_states"][rank], trainer.config["device"])


def random_state(device: str | int) -> State:
    on_gpu = torch.device(device).type == "cuda"
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(torch.device(device)) if on_gpu else None,
    }


def restore_random(state: State, device: str | int) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.device(device).type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], torch.device(device))


def _restore_optimizer(optimizer: Any, saved: State) -> None:
    # The Python objects that Muon keeps among its settings were not saved, and never change.
    pairs = zip(optimizer.state_dict()["param_groups"], saved["param_groups"], strict=True)
    optimizer.load_state_dict({**saved, "param_groups": [new | old for new, old in pairs]})


def _restore_schedule(scheduler: Any, saved: State, new_rate: bool) -> None:
    epochs, rates = scheduler.T_max, scheduler.base_lrs if new_rate else saved["base_lrs"]
    lowest = scheduler.eta_min if new_rate else saved["eta_min"]  # a share of the rate, or zero
    scheduler.load_state_dict({**saved, "T_max": epochs, "base_lrs": rates, "eta_min": lowest})
    if new_rate or epochs != saved["T_max"]:
        # torch derives each rate from the last, so a finished run would go on at a rate of zero.
        share = (1 + math.cos(math.pi * min(scheduler.last_epoch / epochs, 1))) / 2
        for group, first in zip(scheduler.optimizer.param_groups, rates, strict=True):
            group.update(
                initial_lr=first, lr=scheduler.eta_min + (first - scheduler.eta_min) * share
            )


def _scale_rates(trainer: Any, factor: float) -> None:
    for group in trainer.optimizer.param_groups:
        group.update({name: group[name] * factor for name in ("lr", "initial_lr") if name in group})
    if hasattr(trainer.scheduler, "base_lrs"):
        trainer.scheduler.base_lrs = [rate * factor for rate in trainer.scheduler.base_lrs]


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} was {saved[name]!r} and is now {current[name]!r}"
        for name in saved
        if name in current and saved[name] != current[name]
    ]


def _weight_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    names = {**saved, **current}

    def shapes(weights: Mapping[str, Any]) -> dict[str, Any]:
        return {
            f"the policy's {name}": tuple(np.shape(weights[name])) if name in weights else "absent"
            for name in names
        }

    return _differences(shapes(saved), shapes(current))[:3]

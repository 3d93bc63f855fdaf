"""`train.rewards` and `train.truncations`, which rewrite a rollout's rewards and terminals.

Arrays are (segments, horizon). Column t holds an observation, its value, and the reward and flags
that the action in column t - 1 led to. A Gymnasium or PettingZoo env shows an episode's final
observation in the column of its flag, and ignores that column's action in order to reset.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from puffer_ext.errors import UsageError


class Outcomes:
    """What the envs returned in one rollout, before upstream's loop clamped or dropped it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._scales = trainer.config["rewards"] == "scale"
        self._bootstraps = trainer.config["truncations"] == "bootstrap"
        self._is_stock = not (self._scales or self._bootstraps)
        shape = (0, 0) if self._is_stock else tuple(trainer.rewards.shape)
        self._rewards = np.zeros(shape, np.float32)
        self._truncations, self._absent = np.zeros(shape, bool), np.zeros(shape, bool)
        self._unscored: torch.Tensor | None = None  # the actions that must get no advantage

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Listen to the vecenv itself, which also serves a subclass's copy of `evaluate`."""
        trainer = self._trainer
        if self._is_stock:
            yield
            return
        receive = trainer.vecenv.recv

        def recv() -> tuple[Any, ...]:
            step = _, rewards, _, truncations, _, agents, masks = receive()
            row, column = int(trainer.ep_indices[agents[0]]), int(trainer.ep_lengths[agents[0]])
            place = slice(row, row + len(agents)), column
            self._rewards[place], self._truncations[place] = rewards, truncations
            self._absent[place] = np.logical_not(masks)
            return step

        with patch.object(trainer.vecenv, "recv", recv):
            yield

    @property
    def largest_reward(self) -> float:
        """By magnitude. It is NaN or infinite if any reward is."""
        return float(np.abs(self._rewards).max(initial=0))

    def rewrite(self, scale: float) -> None:
        if self._scales:
            self._scale(scale)
        if self._bootstraps:
            self._bootstrap()

    def _scale(self, scale: float) -> None:
        written = self._trainer.rewards
        paid = torch.as_tensor(self._rewards).to(written)
        if not (torch.equal(written, paid.clamp(-1, 1)) or torch.equal(written, paid)):
            raise UsageError(
                f"{type(self._trainer).__name__}.evaluate stores rewards of its own, which "
                "train.rewards = scale would replace. Give `--train.rewards clamp` to keep them, "
                "or change self.rewards after calling super().evaluate()."
            )
        written.copy_(paid / scale)

    def _bootstrap(self) -> None:
        trainer = self._trainer
        flagged, absent = (
            torch.as_tensor(flags, device=trainer.values.device)
            for flags in (self._truncations, self._absent)
        )
        terminal = trainer.terminals != 0
        cut_short = flagged & ~terminal
        if trainer.vecenv.emulated:
            trainer.rewards += torch.where(cut_short, trainer.config["gamma"] * trainer.values, 0)
            self._unscored = (terminal | cut_short | absent)[:, :-1]
        else:
            # A native env has reset already, so nothing shows where its last action led. Earlier
            # steps then bootstrap from the observation before that action.
            self._unscored = cut_short[:, 1:]
        trainer.terminals.masked_fill_(cut_short, 1)
        trainer.terminals[:, 1:].masked_fill_(self._unscored, 1)
        self._cancel_advantages()

    def _cancel_advantages(self, *_: Any) -> None:
        """An action that is paid its own value, and then terminates, has an advantage of zero."""
        rewards, values = self._trainer.rewards[:, 1:], self._trainer.values[:, :-1]
        if self._unscored is not None:
            rewards.copy_(torch.where(self._unscored, values, rewards))

    @contextmanager
    def following_values(self) -> Iterator[None]:
        """Keep those advantages at zero while an update replaces the values."""
        if self._unscored is None:
            yield
            return
        with self._trainer.optimizer.register_step_post_hook(self._cancel_advantages):
            yield

"""Replay buffers: plain, Dict, n-step and hindsight."""

from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import HerReplayBuffer

from puffer_ext.errors import UsageError
from sb3_bridge.base import CompressedBuffer
from sb3_bridge.options import take_options
from sb3_bridge.persistence import Persistent, register

_DUMMY = np.empty(0)


def _hollow(space: spaces.Space) -> spaces.Space:
    """Return a space for which a stock constructor allocates no observation memory."""
    empty = spaces.Box(0, 0, shape=(0,), dtype=np.uint8)
    return spaces.Dict(dict.fromkeys(space, empty)) if isinstance(space, spaces.Dict) else empty


class _AllKeys:
    """Lets a dict of observation arrays be indexed as if it were one array."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self._columns = columns

    def __getitem__(self, index: Any) -> dict[str, Any]:
        return {key: column[index] for key, column in self._columns.items()}


class ReplayMixin(Persistent, CompressedBuffer, ReplayBuffer):
    """Compresses a stock replay class. `obs` and `next_obs` are two columns of the same ring."""

    next_observations: Any
    n_steps: int
    gamma: float
    _pair_shape: tuple[int, ...] | None  # of the batches that can go straight to the ring

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        **kwargs: Any,
    ) -> None:
        if not isinstance(n_steps, Integral) or n_steps < 1:
            raise UsageError(f"n_steps={n_steps!r} must be a whole number, 1 or more.")
        self._configure(observation_space, take_options(kwargs))
        # Frames are shared in any case. Stock's one-array layout, which overwrites final
        # observations, is kept only where stock allows it, so that the samples are stock's.
        one_array = (
            optimize_memory_usage
            and not handle_timeout_termination
            and n_steps == 1
            and self.stock_class is ReplayBuffer
        )
        super().__init__(
            buffer_size,
            _hollow(observation_space),
            action_space,
            device=device,
            n_envs=n_envs,
            optimize_memory_usage=one_array,
            handle_timeout_termination=handle_timeout_termination,
            **kwargs,
        )
        self.observation_space = observation_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.n_steps, self.gamma = n_steps, gamma
        if not one_array:
            self._array_names = ("observations", "next_observations")
        self._attach(self._new_rings())
        paired = type(observation_space) is spaces.Box and not one_array
        self._pair_shape = self.observations.shape[1:] if paired else None

    def add(self, obs: Any, next_obs: Any, action: np.ndarray, *args: Any, **kwargs: Any) -> None:
        plain = type(obs) is type(next_obs) is np.ndarray
        if not (plain and obs.shape == next_obs.shape == self._pair_shape):
            self._check_batch("obs", obs)
            self._check_batch("next_obs", next_obs)
            super().add(obs, next_obs, action, *args, **kwargs)
            return
        # Stock copies both observations before it stores them, which costs as much as coding them.
        # So they go straight to the ring, and stock stores the rest, and two dummies in a dict.
        action.reshape(self.n_envs, self.action_dim)  # stock's first check, before any write
        self._rings[None].write_pair(self.pos, obs, next_obs)
        columns = self.observations, self.next_observations
        try:
            self.observations = self.next_observations = {}
            super().add(_DUMMY, _DUMMY, action, *args, **kwargs)
        finally:
            self.observations, self.next_observations = columns

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        # VecNormalize works on NumPy arrays.
        source: Any = self._reading_tensors(self.n_steps == 1) if env is None else self._twin()
        if self.n_steps == 1:
            return self._converted(super(ReplayMixin, source)._get_samples(batch_inds, env))
        if None in self._rings:
            return self._converted(NStepReplayBuffer._get_samples(source, batch_inds, env))
        source.observations = _AllKeys(source.observations)
        source.next_observations = _AllKeys(source.next_observations)
        samples: Any = NStepReplayBuffer._get_samples(source, batch_inds, env)
        return self._converted(DictReplayBufferSamples(*samples))

    def _takes_dict_spaces(self) -> bool:
        return isinstance(self, DictReplayBuffer)


class CompressedReplayBuffer(ReplayMixin):
    """`ReplayBuffer` with compressed observations. `n_steps` and `gamma` give n-step returns."""

    stock_class = ReplayBuffer


class CompressedDictReplayBuffer(ReplayMixin, DictReplayBuffer):
    """`DictReplayBuffer` with compressed observations. It takes `n_steps` and `gamma` too."""

    stock_class: ClassVar[type[DictReplayBuffer]] = DictReplayBuffer


class CompressedNStepReplayBuffer(CompressedReplayBuffer, NStepReplayBuffer):
    """`NStepReplayBuffer` with compressed observations."""

    stock_class = NStepReplayBuffer

    def __init__(self, *args: Any, n_steps: int = 3, **kwargs: Any) -> None:
        super().__init__(*args, n_steps=n_steps, **kwargs)


class CompressedHerReplayBuffer(CompressedDictReplayBuffer, HerReplayBuffer):
    """`HerReplayBuffer` with compressed observations."""

    stock_class = HerReplayBuffer

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: VecEnv | None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("n_steps", 1) != 1:
            raise UsageError(
                f"n_steps={kwargs['n_steps']!r} cannot be combined with hindsight replay, "
                "which relabels single steps. Leave n_steps out."
            )
        super().__init__(buffer_size, observation_space, action_space, *args, env=env, **kwargs)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        return self._converted(super().sample(batch_size, env))

    def _get_real_samples(
        self, batch_indices: np.ndarray, env_indices: np.ndarray, env: VecNormalize | None = None
    ) -> DictReplayBufferSamples:
        source = self._reading_tensors(paired=True) if env is None else self
        return HerReplayBuffer._get_real_samples(source, batch_indices, env_indices, env)


register(
    CompressedReplayBuffer,
    CompressedDictReplayBuffer,
    CompressedNStepReplayBuffer,
    CompressedHerReplayBuffer,
)

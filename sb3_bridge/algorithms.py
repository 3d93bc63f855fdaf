"""`with_compression`: subclasses of algorithms that pick a compressed buffer by themselves."""

import sys
from typing import Any, ClassVar, TypeVar, cast

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from puffer_ext.errors import UsageError
from sb3_bridge import replay, rollout
from sb3_bridge.base import CompressedBuffer, parts_of
from sb3_bridge.callbacks import record_stats
from sb3_bridge.options import parse_options, take_options
from sb3_bridge.persistence import reading_pickle

Algorithm = TypeVar("Algorithm", bound=BaseAlgorithm)


def with_compression(algorithm: type[Algorithm], **options: Any) -> type[Algorithm]:
    """Return a subclass of `algorithm` that keeps its observations compressed.

    The subclass takes the same arguments and learns the same weights. `options`, such as
    `compression_method`, go to the buffer, and override the buffer kwargs of a new or loaded model.
    """
    parse_options(options)
    if not isinstance(algorithm, type):
        raise UsageError(
            f"with_compression takes an algorithm class, not {algorithm!r}. "
            'Write with_compression(PPO)("MlpPolicy", env).'
        )
    if issubclass(algorithm, _Compressing):
        bases: tuple[type, ...] = (algorithm,)
        options = {**algorithm._buffer_options, **options}
    else:
        bases = (_mixin_for(algorithm), algorithm)
    namespace = {"_buffer_options": options, "__module__": __name__, "__doc__": algorithm.__doc__}
    return cast("type[Algorithm]", type(algorithm.__name__, bases, namespace))


def _mixin_for(algorithm: type) -> type:
    if issubclass(algorithm, OffPolicyAlgorithm):
        return _OffPolicy
    if _is_from_contrib(algorithm, "RecurrentPPO"):
        return _Recurrent
    if issubclass(algorithm, OnPolicyAlgorithm):
        return _OnPolicy
    raise UsageError(
        f"{algorithm.__name__} has no replay or rollout buffer to compress. with_compression "
        "takes a Stable-Baselines3 on-policy or off-policy algorithm, such as PPO or DQN."
    )


def _is_from_contrib(algorithm: type, name: str) -> bool:
    # sb3-contrib is optional, and whoever holds one of its classes has imported it already.
    contrib = sys.modules.get("sb3_contrib")
    return contrib is not None and issubclass(algorithm, getattr(contrib, name))


def _compressed_class(requested: type[BaseBuffer]) -> Any:
    """Return the compressed counterpart of a buffer class, which may be that class itself."""
    if issubclass(requested, CompressedBuffer):
        return requested
    classes: list[type[CompressedBuffer]] = [
        replay.CompressedReplayBuffer,
        replay.CompressedDictReplayBuffer,
        replay.CompressedNStepReplayBuffer,
        replay.CompressedHerReplayBuffer,
        rollout.CompressedRolloutBuffer,
        rollout.CompressedDictRolloutBuffer,
    ]
    if "sb3_contrib" in sys.modules:
        from sb3_bridge import contrib

        classes += [getattr(contrib, name) for name in contrib.__all__]
    counterparts: dict[type, type] = {compressed.stock_class: compressed for compressed in classes}
    if requested in counterparts:
        return counterparts[requested]
    nearest = next((counterparts[base] for base in requested.__mro__ if base in counterparts), None)
    raise UsageError(
        f"with_compression cannot know how {requested.__name__} uses its observation arrays. "
        f"Derive it from {nearest.__name__ if nearest else 'a buffer class of sb3_bridge'}."
    )


class _Compressing(BaseAlgorithm):
    """What every wrapped algorithm has: the options, and the buffer's figures in its logs."""

    _buffer_options: ClassVar[dict[str, Any]]

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        record_stats(self)
        super().dump_logs(*args, **kwargs)

    def _with_options(self, buffer_kwargs: dict[str, Any] | None) -> dict[str, Any]:
        merged = dict(buffer_kwargs or {})
        if "compression_method" in self._buffer_options:
            merged.pop("compression_kwargs", None)  # The level of the method being replaced.
        return merged | self._buffer_options

    def _has_dict_space(self) -> bool:
        return isinstance(self.observation_space, spaces.Dict)


class _OffPolicy(_Compressing, OffPolicyAlgorithm):
    def _setup_model(self) -> None:
        kwargs = self._with_options(self.replay_buffer_kwargs)
        if self.replay_buffer_class is not None:
            self.replay_buffer_class = _compressed_class(self.replay_buffer_class)
        else:
            self.replay_buffer_class = self._default_buffer_class()
            if self.n_steps > 1:
                kwargs.update(n_steps=self.n_steps, gamma=self.gamma)
        self.replay_buffer_kwargs = kwargs

        n_steps = self.n_steps
        if kwargs.get("n_steps") == n_steps:
            self.n_steps = 1  # Or stock warns that a custom class ignores it, which is untrue here.
        try:
            super()._setup_model()
        finally:
            self.n_steps = n_steps
        self._follow_buffer_layout()

    def _default_buffer_class(self) -> type[replay.ReplayMixin]:
        if self._has_dict_space():
            return replay.CompressedDictReplayBuffer
        if self.n_steps > 1:
            return replay.CompressedNStepReplayBuffer
        return replay.CompressedReplayBuffer

    def _follow_buffer_layout(self) -> None:
        # Under this flag `learn` cuts the last episode short, which only one layout needs.
        assert self.replay_buffer is not None
        self.optimize_memory_usage &= self.replay_buffer.optimize_memory_usage

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Load a pickled replay buffer, compressing a stock one. On failure nothing changes."""
        previous = self.replay_buffer
        try:
            with reading_pickle(path):
                super().load_replay_buffer(path, truncate_last_traj)
            self.replay_buffer = self._adopted(self.replay_buffer, path)
        except BaseException:
            self.replay_buffer = previous
            raise
        self._follow_buffer_layout()

    def _adopted(self, loaded: Any, path: Any) -> Any:
        if loaded.n_envs != self.n_envs:
            raise UsageError(
                f"{path} was saved with {loaded.n_envs} env(s), and this model has {self.n_envs}. "
                f"Load the model with {loaded.n_envs} env(s) to go on from that buffer."
            )
        for name in ("observation_space", "action_space"):
            saved, own = getattr(loaded, name), getattr(self, name)
            if _shapes(saved) != _shapes(own):
                raise UsageError(
                    f"{path} was saved with {name} {saved}, and this model has {own}. "
                    "Use the env, and the wrappers, that filled that buffer."
                )
        if isinstance(loaded, CompressedBuffer):
            return loaded
        options = take_options(dict(self.replay_buffer_kwargs))
        return _compressed_class(type(loaded)).from_buffer(loaded, **options)


def _shapes(space: spaces.Space) -> dict[Any, Any]:
    return {key: part.shape for key, part in parts_of(space).items()}


class _OnPolicy(_Compressing, OnPolicyAlgorithm):
    def _setup_model(self) -> None:
        self.rollout_buffer_class = _compressed_class(
            self.rollout_buffer_class or self._default_buffer_class()
        )
        self.rollout_buffer_kwargs = self._with_options(self.rollout_buffer_kwargs)
        super()._setup_model()

    def _default_buffer_class(self) -> type[BaseBuffer]:
        if _is_from_contrib(type(self), "MaskablePPO"):
            from sb3_bridge import contrib

            if self._has_dict_space():
                return contrib.CompressedMaskableDictRolloutBuffer
            return contrib.CompressedMaskableRolloutBuffer
        if self._has_dict_space():
            return rollout.CompressedDictRolloutBuffer
        return rollout.CompressedRolloutBuffer


class _Recurrent(_Compressing, OnPolicyAlgorithm):
    """RecurrentPPO names its buffer class in `_setup_model`, and takes no buffer kwargs."""

    def __init__(
        self, *args: Any, rollout_buffer_kwargs: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        # Under a name of its own, because the stock constructor empties `rollout_buffer_kwargs`.
        self._recurrent_buffer_kwargs = rollout_buffer_kwargs
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        # Stock builds a buffer of no steps, which costs nothing and shows what it wanted.
        n_steps, self.n_steps = self.n_steps, 0
        try:
            super()._setup_model()
        finally:
            self.n_steps = n_steps
        empty: Any = self.rollout_buffer
        self._recurrent_buffer_kwargs = self._with_options(self._recurrent_buffer_kwargs)
        self.rollout_buffer = _compressed_class(type(empty))(
            n_steps,
            self.observation_space,
            self.action_space,
            (n_steps, *empty.hidden_state_shape[1:]),
            self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            **self._recurrent_buffer_kwargs,
        )

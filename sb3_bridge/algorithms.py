"""`with_compression`: subclasses of algorithms whose buffer, whichever it is, is compressed."""

import os
import sys
from pathlib import Path
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet, WeakValueDictionary

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from puffer_ext.errors import UsageError, warn_caller
from puffer_ext.files.payloads import unpickling_into
from sb3_bridge.base import CompressedBuffer
from sb3_bridge.callbacks import record_stats
from sb3_bridge.derived import as_requested, compressed_class, derive
from sb3_bridge.model_files import ModelFiles, ReplayFiles, refuse_disguised_pickle
from sb3_bridge.observations import parts_of
from sb3_bridge.options import OVERRIDES, Options, overridden, parse_options, take_options
from sb3_bridge.owner import buffer_of, refuse_dividing_twice
from sb3_bridge.persistence.mixin import refuse_folder
from sb3_bridge.persistence.stock import change_options, compressed_as
from sb3_bridge.persistence.variants import n_steps_of, stock_settings
from sb3_bridge.replay import (
    CompressedDictReplayBuffer,
    ReplayMixin,
    follow_layout,
    set_returns,
)
from sb3_bridge.versions import DUMP_LOGS, HAS_N_STEPS

Algorithm = TypeVar("Algorithm", bound=BaseAlgorithm)

# So that a class which was pickled comes back as itself.
_classes: WeakValueDictionary[tuple[type, str], type] = WeakValueDictionary()
_warned_of_dense: WeakSet[BaseAlgorithm] = WeakSet()


def with_compression(algorithm: type[Algorithm], **options: Any) -> type[Algorithm]:
    """Make a subclass of an algorithm that keeps its observations compressed.

    Its `load` compresses any model. Its `load_replay_buffer` also takes a file from `buffer.save`,
    or a stock pickle, which has to fit in memory while it is compressed. The buffer then gives
    the model's n-step returns. One for other spaces or another number of envs is refused. Under a
    name that ends in ".safetensors", `save_replay_buffer` writes what `buffer.save` does, and
    `load_replay_buffer` opens a pickle only with `allow_pickle=True`.

    Args:
        algorithm: An on-policy or off-policy class of Stable-Baselines3, or one derived from those.
        **options: The options below. They override the buffer's kwargs, and those of a loaded model
            or buffer. Every buffer class takes them too, and `buffer.options` shows all but
            `storage_dir`.

    Other Args:
        compression_method (str): The name of a method. The default is "auto".
        storage_dir (str): A folder that holds the bytes, for more than fits in RAM.
        storage (str): Where the bytes are kept: "host", which is the default, or "device".
        decode (str): Where batches are decoded: "auto", which is the default, "host" or "device".
        output_dtype (str): "float" gives sampled observations as float32. The default is "raw".
        normalize_images (bool): Whether sampled observations, or a Dict's images, are divided by
            255. SB3's own policies do that already, so with them it is refused.

    Returns:
        A class that takes the same arguments, learns the same weights, and logs its memory under
        `buffer/`.

    Raises:
        UsageError: An option is unknown or cannot work, or the algorithm has no buffer.
    """
    parse_options(options)
    if not isinstance(algorithm, type):
        raise UsageError(
            f"with_compression takes an algorithm class, not {algorithm!r}. "
            'Write with_compression(PPO)("MlpPolicy", env).'
        )
    return wrapped_class(algorithm, options)


def wrapped_class(algorithm: type, options: dict[str, Any]) -> Any:
    """Pickles call this by module and name, so neither may change."""
    key = algorithm, repr(sorted(options.items()))
    if (known := _classes.get(key)) is None:
        merged = getattr(algorithm, "_buffer_options", {}) | options
        recipe = wrapped_class, (algorithm, options)
        known = derive(
            algorithm, _bases_for(algorithm), recipe, __module__=__name__, _buffer_options=merged
        )
        _classes[key] = known
    return known


def _bases_for(algorithm: type) -> tuple[type, ...]:
    """One class above all of the algorithm's, and others just above stock's, which users' overrides
    reach through `super()`.
    """
    if issubclass(algorithm, _Compressing):
        return (algorithm,)
    if issubclass(algorithm, OffPolicyAlgorithm):
        ours = (_AnyNSteps, ReplayFiles) if HAS_N_STEPS else (ReplayFiles,)
        return _OffPolicy, *_inserted(algorithm, {OffPolicyAlgorithm: ours})
    if not issubclass(algorithm, OnPolicyAlgorithm):
        raise UsageError(
            f"{algorithm.__name__} has no replay or rollout buffer to compress. with_compression "
            "takes a Stable-Baselines3 on-policy or off-policy algorithm, such as PPO or DQN."
        )
    above: dict[type, tuple[type, ...]] = {OnPolicyAlgorithm: (ModelFiles,)}
    # sb3-contrib is optional, and whoever holds one of its classes has imported it already.
    contrib = sys.modules.get("sb3_contrib")
    if contrib and issubclass(algorithm, contrib.RecurrentPPO):
        above[contrib.RecurrentPPO] = (_RecurrentBuffer,)
        return _Recurrent, *_inserted(algorithm, above)
    return _OnPolicy, *_inserted(algorithm, above)


def _inserted(algorithm: type, above: dict[type, tuple[type, ...]]) -> list[type]:
    """The algorithm's classes in order, with ours before each stock class in `above`."""
    classes = algorithm.__mro__[: max(map(algorithm.__mro__.index, above)) + 1]
    return [each for cls in classes for each in (*above.get(cls, ()), cls)]


class _BufferClass:
    """The descriptor that compresses whichever buffer class is picked while a model is set up.

    With no `__get__`, reading finds the model's own attribute.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, model: Any, value: Any) -> None:
        vars(model)[self._name] = value if OVERRIDES.get() is None else compressed_class(value)


class _Compressing(BaseAlgorithm):
    """What every wrapped algorithm has: the options, and the buffer's figures in its logs."""

    _buffer_options: ClassVar[dict[str, Any]]
    _buffer_name: ClassVar[str]

    def _setup_model(self) -> None:
        class_name, kwargs_name = f"{self._buffer_name}_class", f"{self._buffer_name}_kwargs"
        setattr(self, kwargs_name, dict(getattr(self, kwargs_name, None) or {}))
        # The options go round the kwargs, which the algorithm may pass to a buffer of its own.
        token = OVERRIDES.set(self._buffer_options)
        try:
            setattr(self, class_name, vars(self).get(class_name))
            super()._setup_model()  # type: ignore[safe-super]
        finally:
            OVERRIDES.reset(token)
            # A saved model names the user's own class, and so loads wherever that does.
            picked = vars(self)[class_name] = as_requested(vars(self)[class_name])
        if isinstance(picked, type) and issubclass(picked, CompressedBuffer):
            setattr(self, kwargs_name, overridden(getattr(self, kwargs_name), self._buffer_options))
        _check_buffer(self)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._setup_learn(*args, **kwargs)
        _check_buffer(self)
        return result

    def save(self, *args: Any, **kwargs: Any) -> None:
        """As stock's, but `storage_dir` is left out, since the model may be loaded anywhere."""
        own = vars(self)
        names = own.keys() & {f"{self._buffer_name}_kwargs", "_recurrent_buffer_kwargs"}
        local = {name: own[name] for name in names if "storage_dir" in (own[name] or ())}
        for name, given in local.items():
            own[name] = {key: value for key, value in given.items() if key != "storage_dir"}
        try:
            super().save(*args, **kwargs)
        finally:
            own.update(local)


def _dump_logs(model: _Compressing, *args: Any, **kwargs: Any) -> None:
    record_stats(model)
    getattr(super(_Compressing, model), DUMP_LOGS)(*args, **kwargs)


setattr(_Compressing, DUMP_LOGS, _dump_logs)


def _check_buffer(model: BaseAlgorithm) -> None:
    buffer = buffer_of(model)
    if isinstance(buffer, CompressedBuffer):
        if buffer._compression.options["normalize_images"]:
            refuse_dividing_twice(model)
    elif buffer is not None and model not in _warned_of_dense:
        _warned_of_dense.add(model)
        warn_caller(
            f"{type(model).__name__} has a buffer of its own, a {type(buffer).__name__}, which "
            "with_compression leaves uncompressed. To compress it, add the fitting class of "
            "sb3_bridge, such as CompressedReplayBuffer, to that class's bases."
        )


class _OnPolicy(_Compressing, OnPolicyAlgorithm):
    _buffer_name = "rollout_buffer"
    rollout_buffer_class: Any = _BufferClass()


class _OffPolicy(_Compressing):
    _buffer_name = "replay_buffer"
    replay_buffer_class: Any = _BufferClass()
    replay_buffer_kwargs: dict[str, Any]
    replay_buffer: Any
    _returns: tuple[int, float] | None = None  # n_steps and gamma of the buffer that it built

    def _setup_model(self) -> None:
        super()._setup_model()
        buffer, self._returns = buffer_of(self), None
        if isinstance(buffer, ReplayMixin):
            self._returns = n_steps_of(buffer), stock_settings(buffer)["gamma"]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        # The user may have assigned another buffer, as from a file or a recording.
        if isinstance(buffer := buffer_of(self), ReplayMixin):
            if self._returns and n_steps_of(buffer) == 1 and not buffer._compression.multi_step:
                set_returns(buffer, *self._returns)
            follow_layout(self, buffer)
        return super()._setup_learn(*args, **kwargs)

    def load_replay_buffer(
        self, path: Any, truncate_last_traj: bool = True, *, allow_pickle: bool = False
    ) -> None:
        """Load a pickled replay buffer, compressing a stock one, or a file from `buffer.save`.

        A pickle whose name ends in ".safetensors" needs `allow_pickle`. On failure nothing changes.
        """
        if isinstance(path, str | Path):
            refuse_folder(path := os.path.expanduser(path))
        if not allow_pickle:
            refuse_disguised_pickle(path)
        previous = {name: value for name, value in vars(self).items() if name == "replay_buffer"}
        try:
            options, folder = take_options(
                overridden(self.replay_buffer_kwargs, self._buffer_options)
            )
            with unpickling_into(folder):
                super().load_replay_buffer(path, truncate_last_traj)  # type: ignore[misc]
            self.replay_buffer = _adopted(self, self.replay_buffer, path, options, folder)
            if self._returns:
                set_returns(self.replay_buffer, *self._returns)
            _check_buffer(self)
        except BaseException:
            vars(self).pop("replay_buffer", None)
            vars(self).update(previous)
            raise
        follow_layout(self, self.replay_buffer)


def _adopted(
    model: _OffPolicy, loaded: Any, path: Any, options: Options, folder: Path | None
) -> Any:
    if loaded.n_envs != model.n_envs:
        raise UsageError(
            f"{path} was saved with {loaded.n_envs} env(s), and this model has {model.n_envs}. "
            f"Load the model with {loaded.n_envs} env(s) to go on from that buffer."
        )
    for name in ("observation_space", "action_space"):
        saved, own = getattr(loaded, name), getattr(model, name)
        if not _can_hold(saved, own):
            raise UsageError(
                f"{path} was saved with {name} {saved}, and this model has {own}. "
                "Use the env, and the wrappers, that filled that buffer."
            )
    if isinstance(loaded, CompressedBuffer):
        saved = loaded._compression.options | ({"storage": "host"} if folder else {})
        change_options(loaded, parse_options(overridden(saved, model._buffer_options)))
        return loaded
    return compressed_as(compressed_class(type(loaded)), loaded, options, folder)


def _can_hold(saved: spaces.Space, own: spaces.Space) -> bool:
    """An array of integers, as for uint8 images, would cut off the fractions of floats."""
    held, given = parts_of(saved), parts_of(own)
    return held.keys() == given.keys() and all(
        held[key].shape == part.shape and (_is_float(held[key]) or not _is_float(part))
        for key, part in given.items()
    )


def _is_float(space: spaces.Space) -> bool:
    return np.dtype(space.dtype).kind == "f"


class _AnyNSteps(OffPolicyAlgorithm):
    """Stock refuses n-step returns on a Dict, and warns that a named class ignores them."""

    def _setup_model(self) -> None:
        n_steps, is_dict = self.n_steps, isinstance(self.observation_space, spaces.Dict)
        if self.replay_buffer_class is None and is_dict and n_steps > 1:
            self.replay_buffer_class = CompressedDictReplayBuffer
        named, kwargs = self.replay_buffer_class, self.replay_buffer_kwargs
        has_our_arguments = named and named.__init__ is ReplayMixin.__init__
        if has_our_arguments and n_steps > 1:
            kwargs.setdefault("n_steps", n_steps)
        if named and kwargs.get("n_steps") == n_steps:
            self.n_steps = 1
        try:
            super()._setup_model()
        finally:
            self.n_steps = n_steps


class _Recurrent(_Compressing, OnPolicyAlgorithm):
    """RecurrentPPO names its buffer class in `_setup_model`, and takes no buffer kwargs."""

    _buffer_name = "rollout_buffer"

    def __init__(
        self, *args: Any, rollout_buffer_kwargs: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        # Under a name of its own, because the stock constructor empties `rollout_buffer_kwargs`.
        self._recurrent_buffer_kwargs = rollout_buffer_kwargs
        super().__init__(*args, **kwargs)


class _RecurrentBuffer(OnPolicyAlgorithm):
    _recurrent_buffer_kwargs: dict[str, Any] | None
    _buffer_options: ClassVar[dict[str, Any]]

    def _setup_model(self) -> None:
        # Stock builds a buffer of no steps, which costs nothing and shows what it wanted.
        n_steps, self.n_steps = self.n_steps, 0
        try:
            super()._setup_model()
        finally:
            self.n_steps = n_steps
        empty: Any = self.rollout_buffer
        kwargs = overridden(self._recurrent_buffer_kwargs or {}, self._buffer_options)
        self._recurrent_buffer_kwargs = kwargs
        self.rollout_buffer = compressed_class(type(empty))(
            n_steps,
            self.observation_space,
            self.action_space,
            (n_steps, *empty.hidden_state_shape[1:]),
            self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            **kwargs,
        )

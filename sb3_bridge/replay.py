"""Replay buffers: plain, Dict, n-step and hindsight."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import HerReplayBuffer

from puffer_ext.arrays.ndarray import StoredArray
from puffer_ext.errors import UsageError
from puffer_ext.store import Store
from sb3_bridge.base import (
    CompressedBuffer,
    StandIn,
    TakesOptions,
    as_numpy,
    check_batch,
    configure,
    converted,
    new_stores,
)
from sb3_bridge.observations import ObservationArrays, attach, stores_of
from sb3_bridge.options import require_count
from sb3_bridge.owner import model_building
from sb3_bridge.persistence import Persistent, register
from sb3_bridge.persistence.variants import n_steps_of
from sb3_bridge.picking import Picker, decoded, has_stock_hooks
from sb3_bridge.versions import HAS_N_STEPS, NStepReplayBuffer, require_n_steps

_STOCK_ADD, _STOCK_DICT_ADD = ReplayBuffer.add, DictReplayBuffer.add


def _without_size(space: spaces.Space) -> spaces.Space:
    """Return a space for which a stock constructor allocates no observation memory."""
    empty = spaces.Box(0, 0, shape=(0,), dtype=np.uint8)
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, empty) for key in space])
    return empty


class ReplayMixin(Persistent, CompressedBuffer, ReplayBuffer):
    """Compresses a stock replay class. `obs` and `next_obs` are two columns of the same store."""

    next_observations: Any = ObservationArrays()
    n_steps: int
    gamma: float

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        **kwargs: Any,
    ) -> None:
        configure(self, observation_space, isinstance(self, DictReplayBuffer), kwargs)
        model = model_building(self)
        returns = _returns_asked_by(model, self) | {
            name: kwargs.pop(name) for name in ("n_steps", "gamma") if name in kwargs
        }
        n_steps = returns.get("n_steps", 3 if isinstance(self, NStepReplayBuffer) else 1)
        require_count("n_steps", n_steps)
        if n_steps != 1 and isinstance(self, HerReplayBuffer):
            raise UsageError(
                f"n_steps={n_steps!r} cannot be combined with hindsight replay, "
                "which relabels single steps. Leave n_steps out."
            )
        if n_steps != 1 or isinstance(self, NStepReplayBuffer):
            require_n_steps(int(n_steps))
        # Frames are shared in any case. Stock's one-array layout, which overwrites final
        # observations, is kept only where stock allows it, so that the samples are stock's.
        one_array = (
            optimize_memory_usage
            and not handle_timeout_termination
            and n_steps == 1
            and not isinstance(self, DictReplayBuffer | NStepReplayBuffer)
        )
        super().__init__(
            buffer_size,
            _without_size(observation_space),
            action_space,
            device=device,
            n_envs=n_envs,
            optimize_memory_usage=one_array,
            handle_timeout_termination=handle_timeout_termination,
            **kwargs,
        )
        self.observation_space = observation_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        for name, default in (("n_steps", 1), ("gamma", 0.99)):
            if name in returns or not hasattr(self, name):  # a subclass may have its own
                setattr(self, name, returns.get(name, default))
        self._compression.multi_step = n_steps != 1
        attach(self, new_stores(self, 1 if one_array else 2))
        if model is not None:
            follow_layout(model, self)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        step = obs, next_obs, action, reward, done, infos
        self._compression.lock.write(_add, self, super().add, step)

    def reset(self) -> None:
        self._compression.lock.write(super().reset)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        return self._compression.lock.read(super().sample, batch_size, env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        stock: Any = super()._get_samples
        samples = self._compression.lock.read(_samples, self, stock.__func__, batch_inds, env)
        return converted(self, samples)


def _returns_asked_by(model: Any, buffer: Any) -> dict[str, Any]:
    """Stock passes `n_steps` and `gamma` only to a buffer class that it has picked itself."""
    if model is None or not HAS_N_STEPS:
        return {}
    asked = {"gamma": model.gamma}
    # These two kinds ignore the model's `n_steps`, as they do uncompressed, and stock says so.
    if model.n_steps != 1 and not isinstance(buffer, HerReplayBuffer | TakesOptions):
        asked["n_steps"] = model.n_steps
    return {name: value for name, value in asked.items() if not hasattr(buffer, name)}


def follow_layout(model: Any, buffer: Any) -> None:
    """With this flag `learn` marks the last step done, which only the one-array layout needs."""
    if not buffer.optimize_memory_usage:
        model.optimize_memory_usage = False


def set_returns(buffer: Any, n_steps: int, gamma: float) -> None:
    """Make a buffer that has its rows already give returns of that many steps."""
    if n_steps == n_steps_of(buffer) == 1:
        return
    if buffer.optimize_memory_usage or isinstance(buffer, HerReplayBuffer):
        raise UsageError(
            f"The model has n_steps={n_steps}, but a buffer for hindsight replay or with "
            "optimize_memory_usage gives only single steps. Use a model with n_steps=1."
        )
    buffer.n_steps, buffer.gamma, buffer._compression.multi_step = n_steps, gamma, n_steps != 1


def _add(buffer: Any, stock_add: Any, step: tuple[Any, ...]) -> None:
    own, (obs, next_obs, action, reward, done, infos) = buffer.__dict__, step
    first, second = own["observations"], own.get("next_observations")
    stock = getattr(stock_add, "__func__", None)
    store = _shared_store(first, second, obs, next_obs)
    if store is None or stock is not _STOCK_ADD or buffer.optimize_memory_usage:
        if stock is _STOCK_DICT_ADD and {*map(type, (first, second, obs, next_obs))} == {dict}:
            _add_by_key(buffer, *step)
            return
        check_batch(buffer, "obs", obs, first)
        check_batch(buffer, "next_obs", next_obs, first if second is None else second)
        if buffer.full:
            _prepare(stores_of(buffer), buffer.pos)
        stock_add(as_numpy(obs), as_numpy(next_obs), *step[2:])
        return
    # Stock's `add`, less its copy of each observation, which costs as much as coding it.
    action, row = action.reshape((buffer.n_envs, buffer.action_dim)), buffer.pos
    store.write(store.step(row), obs, next_obs)
    buffer.actions[row] = action
    buffer.rewards[row] = np.asarray(reward)
    buffer.dones[row] = np.asarray(done)
    if buffer.handle_timeout_termination:
        if len(infos) == store.envs == 1:  # NumPy is slow to read a list
            buffer.timeouts[row, 0] = infos[0].get("TimeLimit.truncated", False)
        else:
            buffer.timeouts[row] = [info.get("TimeLimit.truncated", False) for info in infos]
    if row + 1 == buffer.buffer_size:
        buffer.full, row = True, -1
    buffer.pos = row + 1


def _prepare(stores: Iterable[Store], row: int) -> None:
    """A row that can be sampled must not be left half overwritten when room runs out."""
    for store in stores:
        slots = store.step(row % store.steps)
        beyond = store.envs if store.columns == 1 else 0  # in one array, next_obs is a row later
        store.prepare(range(slots.start, min(slots.stop + beyond, store.grid.slots)))


def _shared_store(first: Any, second: Any, obs: Any, next_obs: Any) -> Store | None:
    """The store behind both arrays, if both batches can go into it as they are."""
    if type(first) is type(second) is StoredArray and (first.column, second.column) == (0, 1):
        store = first.store
        # The usual types are checked first, without two more calls.
        if type(obs) is type(next_obs) is np.ndarray or (
            store.takes(obs) and store.takes(next_obs)
        ):
            fits = obs.shape == next_obs.shape == store.batch_shape
            return store if fits and store is second.store else None
    return None


def _add_by_key(buffer: Any, obs: dict[str, Any], next_obs: dict[str, Any], *step: Any) -> None:
    """Write the keys that can go straight into their stores, and leave the others to stock."""
    firsts, seconds, row = buffer.observations, buffer.next_observations, buffer.pos
    stores = {
        key: store
        for key, first in firsts.items()
        if (store := _shared_store(first, seconds.get(key), obs.get(key), next_obs.get(key)))
    }
    rest: Any = StandIn(buffer)
    rest.observations = {key: firsts[key] for key in firsts if key not in stores}
    rest.next_observations = {key: seconds[key] for key in seconds if key not in stores}
    if rest.observations or rest.next_observations:
        check_batch(buffer, "obs", obs, firsts)
        check_batch(buffer, "next_obs", next_obs, seconds)
        if buffer.full:
            _prepare(stores_of(buffer), row)
    if stores:
        slots = next(iter(stores.values())).step(row)  # the same in each
        for store in stores.values() if buffer.full else ():
            store.prepare(slots)
        for key, store in stores.items():
            store.write(slots, obs[key], next_obs[key])
    _STOCK_DICT_ADD(rest, as_numpy(obs, stores), as_numpy(next_obs, stores), *step)


def _samples(buffer: Any, stock: Any, batch_inds: np.ndarray, env: VecNormalize | None) -> Any:
    """`stock` is the stock class's `_get_samples`, as a function."""
    unseen = has_stock_hooks(buffer)
    if n_steps_of(buffer) == 1 and not isinstance(buffer, NStepReplayBuffer):
        if not unseen:
            return stock(buffer, batch_inds, env)
        return decoded(buffer, stock(Picker(buffer), batch_inds, env), env, env is None)
    require_n_steps(buffer.n_steps)  # it may have been set by hand
    n_step, lock = NStepReplayBuffer._get_samples, buffer._compression.timeouts_lock
    if isinstance(buffer, DictReplayBuffer):
        picks: Any = DictReplayBufferSamples(*lock.write(n_step, Picker(buffer), batch_inds, env))
    elif unseen:
        picks = lock.write(n_step, Picker(buffer), batch_inds, env)
    else:
        return lock.write(n_step, buffer, batch_inds, env)
    return decoded(buffer, picks, env, unseen and env is None)


class CompressedReplayBuffer(ReplayMixin):
    """SB3's `ReplayBuffer` with compressed observations.

    The other replay classes take the same arguments, and have the same methods.

    Args:
        buffer_size: The most transitions that it holds.
        observation_space: That of one env.
        action_space: That of one env.
        device: Where samples go.
        n_envs: The envs that each `add` brings a step of.
        optimize_memory_usage: It gains nothing, so leave it off. It is ignored wherever stock would
            refuse it.
        handle_timeout_termination: As in SB3.
        **kwargs: The options of `with_compression`, and `n_steps` and `gamma` for n-step returns.
            A model's buffer takes those two from the model, unless they are given.

    Raises:
        UsageError: An option or the space cannot work. `add` raises it unless it gets one
            observation for each env, where stock may broadcast.
        MemoryError: From `add`, when memory is nearly used up. That step is not stored.
    """

    stock_class = ReplayBuffer


class CompressedDictReplayBuffer(ReplayMixin, DictReplayBuffer):
    """`DictReplayBuffer` with compressed observations. It takes `n_steps` and `gamma` too."""

    stock_class: ClassVar[type[DictReplayBuffer]] = DictReplayBuffer


class CompressedNStepReplayBuffer(CompressedReplayBuffer, NStepReplayBuffer):
    """`NStepReplayBuffer` with compressed observations."""

    stock_class = NStepReplayBuffer


class CompressedHerReplayBuffer(CompressedDictReplayBuffer, HerReplayBuffer):
    """`HerReplayBuffer` with compressed observations.

    It takes that class's arguments, and the options of `with_compression`. For `save`, its infos
    may hold only numbers, strings, arrays, lists, tuples and dicts.
    """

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
        names = "n_sampled_goal", "goal_selection_strategy", "copy_info_dict"
        kwargs.update(zip(names, args[4:], strict=False))
        super().__init__(buffer_size, observation_space, action_space, *args[:4], env=env, **kwargs)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        return converted(self, super().sample(batch_size, env))

    def _get_real_samples(
        self, batch_indices: np.ndarray, env_indices: np.ndarray, env: VecNormalize | None = None
    ) -> DictReplayBufferSamples:
        stock: Any = HerReplayBuffer._get_real_samples
        if not has_stock_hooks(self):
            return stock(self, batch_indices, env_indices, env)
        return decoded(self, stock(Picker(self), batch_indices, env_indices, env), env, env is None)


register(
    CompressedReplayBuffer,
    CompressedDictReplayBuffer,
    CompressedNStepReplayBuffer,
    CompressedHerReplayBuffer,
)

"""Rollout buffers, plain and Dict."""

from collections.abc import Callable
from typing import Any, ClassVar, SupportsIndex

from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from puffer_ext.engines.rows import NO_BYTES
from sb3_bridge.base import (
    CompressedBuffer,
    StandIn,
    as_numpy,
    check_batch,
    configure,
    converted,
    new_stores,
)
from sb3_bridge.observations import DICTS, attach, from_parts, is_column
from sb3_bridge.persistence import pickles
from sb3_bridge.picking import Picker, decoded, has_stock_hooks

_STOCK_ADD, _STOCK_DICT_ADD = RolloutBuffer.add, DictRolloutBuffer.add


class RolloutMixin(CompressedBuffer, RolloutBuffer):
    """Compresses a stock rollout class. As in stock, each rollout gets new arrays."""

    _samples_arrays: ClassVar[bool] = False
    """Whether the stock class works on a batch in NumPy before it makes a tensor of it."""

    def __init__(
        self, buffer_size: int, observation_space: spaces.Space, *args: Any, **kwargs: Any
    ) -> None:
        configure(self, observation_space, isinstance(self, DictRolloutBuffer), kwargs)
        super().__init__(buffer_size, observation_space, *args, **kwargs)

    def reset(self) -> None:
        self._compression.lock.write(_reset, self, super().reset)

    def add(self, obs: Any, *args: Any, **kwargs: Any) -> None:
        self._compression.lock.write(_add, self, super().add, obs, args, kwargs)

    def _get_samples(self, *args: Any, **kwargs: Any) -> Any:
        stock: Any = super()._get_samples

        def samples() -> Any:
            if self._samples_arrays or not has_stock_hooks(self):
                return stock(*args, **kwargs)
            return decoded(self, stock.__func__(Picker(self), *args, **kwargs), None, True)

        return converted(self, self._compression.lock.read(samples))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return pickles.reduce(self)

    def __copy__(self) -> Any:
        return pickles.copied(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickles.upgraded_rollout(state))


def _add(buffer: Any, stock_add: Any, obs: Any, args: Any, kwargs: dict[str, Any]) -> None:
    arrays, space = buffer.observations, buffer.observation_space
    rest: Any = StandIn(buffer)
    stock = getattr(stock_add, "__func__", None)
    if stock is _STOCK_ADD and _takes(arrays, obs, space):
        # Stock would copy the observations first, which costs as much as coding them.
        arrays[buffer.pos], rest.observations = obs, {}
        _STOCK_ADD(rest, NO_BYTES, *args, **kwargs)
        return
    if not buffer.generator_ready:  # else it is full, and stock says so
        check_batch(buffer, "obs", obs, arrays)
    if stock is _STOCK_DICT_ADD and {type(arrays), type(obs)} <= DICTS:
        stored = {key for key in arrays if _takes(arrays[key], obs.get(key), space.spaces.get(key))}
        for key in stored:
            arrays[key][buffer.pos] = obs[key]
        rest.observations = {key: arrays[key] for key in arrays if key not in stored}
        _STOCK_DICT_ADD(rest, as_numpy(obs, stored), *args, **kwargs)
        return
    stock_add(as_numpy(obs), *args, **kwargs)


def _takes(array: Any, batch: Any, space: spaces.Space | None) -> bool:
    is_taken = is_column(array) and array.store.takes(batch)
    return is_taken and batch.shape == array.store.batch_shape and type(space) is spaces.Box


def _reset(buffer: Any, stock_reset: Callable[[], None]) -> None:
    stores, shape = new_stores(buffer, 1), buffer.obs_shape
    # Stock allocates here. With an empty shape it allocates everything but observations.
    buffer.obs_shape = from_parts(dict.fromkeys(stores, (0,)))
    try:
        stock_reset()
    finally:
        buffer.obs_shape = shape
    attach(buffer, stores)


class CompressedRolloutBuffer(RolloutMixin):
    """SB3's `RolloutBuffer` with compressed observations.

    The other rollout classes take the same arguments.

    Args:
        buffer_size: The steps in a rollout.
        observation_space: That of one env.
        *args: The stock class's other arguments.
        **kwargs: The same, and the options of `with_compression`.

    Raises:
        UsageError: An option or the space cannot work.
    """

    stock_class = RolloutBuffer


class CompressedDictRolloutBuffer(RolloutMixin, DictRolloutBuffer):
    """`DictRolloutBuffer` with compressed observations."""

    stock_class = DictRolloutBuffer

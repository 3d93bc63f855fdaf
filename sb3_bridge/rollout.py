"""Rollout buffers, plain and Dict."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from puffer_ext.files.rings import dump_rings, load_rings
from sb3_bridge.base import CompressedBuffer, parts_of
from sb3_bridge.options import take_options

_REBUILT = ("_accepted_shapes", "_reader", "_ring_size", "_rings")


class RolloutMixin(CompressedBuffer, RolloutBuffer):
    """Compresses a stock rollout class. Each rollout reuses the rings of the one before."""

    _samples_arrays: ClassVar[bool] = False
    """Whether the stock class works on a batch in NumPy before it makes a tensor of it."""

    def __init__(
        self, buffer_size: int, observation_space: spaces.Space, *args: Any, **kwargs: Any
    ) -> None:
        self._configure(observation_space, take_options(kwargs))
        self._ring_size: tuple[int, int] | None = None
        super().__init__(buffer_size, observation_space, *args, **kwargs)

    def reset(self) -> None:
        # Stock allocates here. With an empty shape it allocates everything but observations.
        shape: Any = self.obs_shape
        empty: Any = dict.fromkeys(shape, (0,)) if isinstance(shape, dict) else (0,)
        self.obs_shape = empty
        try:
            super().reset()
        finally:
            self.obs_shape = shape
        # As with stock, a change of buffer_size or n_envs takes effect at the next reset.
        if self._ring_size == (self.buffer_size, self.n_envs):
            for ring in self._rings.values():
                ring.clear()
            self._attach(self._rings)
        else:
            self._attach(self._new_rings())
            self._ring_size = (self.buffer_size, self.n_envs)

    def add(self, obs: Any, *args: Any, **kwargs: Any) -> None:
        self._check_batch("obs", obs)
        super().add(obs, *args, **kwargs)

    @staticmethod
    def swap_and_flatten(arr: Any) -> Any:
        if isinstance(arr, np.ndarray):
            return RolloutBuffer.swap_and_flatten(arr)
        return arr.flattened()

    def _get_samples(self, *args: Any, **kwargs: Any) -> Any:
        source = self if self._samples_arrays else self._reading_tensors()
        return self._converted(super(RolloutMixin, source)._get_samples(*args, **kwargs))

    def __getstate__(self) -> dict[str, Any]:
        """Stock's attributes and `options`, with the observations as a file's bytes."""
        state = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        return state | {"observations": dump_rings(self._rings.values())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._configure(self.observation_space, self.options)
        rings = load_rings(state["observations"])
        self._attach(dict(zip(parts_of(self.observation_space), rings, strict=True)))
        self._ring_size = rings[0].rows, rings[0].envs
        if self.generator_ready:  # `get` had flattened them
            flat = {key: ring.column(0).flattened() for key, ring in self._rings.items()}
            self.observations = flat.get(None, flat)

    def _takes_dict_spaces(self) -> bool:
        return isinstance(self, DictRolloutBuffer)


class CompressedRolloutBuffer(RolloutMixin):
    """`RolloutBuffer` with compressed observations."""

    stock_class = RolloutBuffer


class CompressedDictRolloutBuffer(RolloutMixin, DictRolloutBuffer):
    """`DictRolloutBuffer` with compressed observations."""

    stock_class = DictRolloutBuffer

"""What replay and rollout buffers share: stores in place of the observation arrays.

Users' classes may have attributes and methods of any name, so a buffer keeps its private state in
one attribute, `_compression`, and its helpers are functions.
"""

import inspect
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import is_image_space
from typing_extensions import Self

from puffer_ext.arrays.ndarray import StoredArray
from puffer_ext.device import TensorReader
from puffer_ext.errors import UsageError
from puffer_ext.store import HostStore, Stats, Store, sum_stats
from puffer_ext.store.locks import ReadWriteLock
from puffer_ext.store.stats import make_stats
from puffer_ext.subclassing import put_users_first
from sb3_bridge.observations import (
    ARRAY_NAMES,
    Key,
    ObservationArrays,
    arrays_of,
    parts_of,
    stores_of,
)
from sb3_bridge.options import OPTION_NAMES, Options, parse_options, take_options
from sb3_bridge.owner import model_building, model_training_on, refuse_dividing_twice
from sb3_bridge.versions import ROLLOUTS_ARE_FLOAT32


class Compression:
    """A buffer's state beyond stock's. Its observations are not here, but in stock's attributes."""

    def __init__(
        self, options: Options, resident: bool, multi_step: bool = False, folder: Path | None = None
    ) -> None:
        options.setdefault("storage", "host")  # which the first release's pickles lack
        self.options, self.folder, self._resident = options, folder, resident
        self.multi_step = multi_step  # whether our constructor was asked for n-step returns
        self.reader = TensorReader(options["decode"], resident)
        self.lock = ReadWriteLock()  # keeps each transition whole; a store's own keeps it sound
        self.timeouts_lock = ReadWriteLock()  # stock's n-step sampling changes a row for a moment
        self.held_back: dict[str, Any] = {}  # arguments that `TakesOptions` kept for us
        self.said_dense = False  # that warning comes once

    def __reduce__(self) -> tuple[Any, ...]:
        """Saved pickles name this class by module and name, so neither may change."""
        return Compression, (self.options, self._resident, self.multi_step)


class TakesOptions:
    """Comes before a class that was written for stock, whose constructor would refuse our
    arguments, and keeps those for our own constructor further down.
    """

    _compression: Compression

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        theirs = inspect.signature(super().__init__).parameters
        ours = set(OPTION_NAMES)
        passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in theirs.values())
        if isinstance(self, ReplayBuffer) and not passes_on:
            ours |= {"n_steps", "gamma"}
        held = {name: kwargs.pop(name) for name in (ours & kwargs.keys()) - theirs.keys()}
        # Set now, for a constructor that calls stock's by name and so never reaches ours.
        options, folder = take_options(dict(held))
        self._compression = Compression(options, isinstance(self, RolloutBuffer), folder=folder)
        self._compression.held_back = held
        super().__init__(*args, **kwargs)


class CompressedBuffer(BaseBuffer):
    """The base of every compressed buffer. It precedes a stock class, whose logic stays in use.

    Attributes:
        options: the compression settings.
    """

    stock_class: ClassVar[type[BaseBuffer]]
    options: Options
    observations: Any = ObservationArrays()
    _compression: Compression

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for stock in (ReplayBuffer, RolloutBuffer):
            put_users_first(cls, stock, CompressedBuffer, TakesOptions)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        buffer = super().__new__(cls)
        buffer._compression = Compression(parse_options({}), issubclass(cls, RolloutBuffer))
        return buffer

    def stats(self) -> Stats:
        """Return the sizes of the observations. Actions, rewards and flags are not counted."""
        arrays = (array for array in arrays_of(self) if not isinstance(array, StoredArray))
        dense = sum(getattr(array, "nbytes", 0) for array in arrays)
        others = self._compression.reader.stats(), make_stats(dense, dense, 0, 0.0)
        return sum_stats([*(store.stats() for store in stores_of(self)), *others])


class StandIn:
    """A buffer as stock's `add` alone sees it, without the observations that are stored already."""

    __slots__ = "__dict__", *ARRAY_NAMES

    def __init__(self, buffer: Any) -> None:
        self.__dict__ = buffer.__dict__


def configure(buffer: Any, space: spaces.Space, takes_dict: bool, kwargs: dict[str, Any]) -> None:
    """Check the space, and take the options out of a constructor's `kwargs`."""
    kwargs.update(buffer._compression.held_back | kwargs)
    options, folder = take_options(kwargs)
    is_dict = isinstance(space, spaces.Dict)
    if is_dict != takes_dict:
        raise UsageError(
            f"{type(buffer).__name__} cannot hold observations of {space}. Use a buffer class "
            f"{'with' if is_dict else 'without'} 'Dict' in its name, "
            "or let with_compression(Algorithm) pick the class."
        )
    for key, part in parts_of(space).items():
        if isinstance(part, spaces.Dict):
            raise UsageError(
                f"Observation key {key!r} is itself a Dict, which Stable-Baselines3 does not "
                "support. Move its keys to the top level."
            )
    buffer._compression = Compression(options, isinstance(buffer, RolloutBuffer), folder=folder)
    vars(buffer).setdefault("options", options)
    if options["normalize_images"]:
        refuse_dividing_twice(model_building(buffer))


def new_stores(buffer: Any, columns: int) -> dict[Key, Store]:
    """Empty stores for the arrays that stock would allocate now. Each goes on from the store before
    it, where that had the same sizes.
    """
    method, folder = buffer._compression.options["compression_method"], buffer._compression.folder
    before, parts = parts_of(vars(buffer).get("observations")), parts_of(buffer.observation_space)
    widens = ROLLOUTS_ARE_FLOAT32 and isinstance(buffer, RolloutBuffer)
    stores: dict[Key, Store] = {}
    for key, shape in parts_of(buffer.obs_shape).items():
        dtype = np.dtype(np.float32 if widens else parts[key].dtype)
        sizes = buffer.buffer_size, buffer.n_envs, tuple(shape), dtype
        old: Any = before[key].store if isinstance(before.get(key), StoredArray) else None
        alike = old and (old.steps, old.envs, old.shape, old.dtype, old.columns) == (
            *sizes,
            columns,
        )
        stores[key] = old.successor() if alike else HostStore(*sizes, method, columns, folder)
    return stores


def check_batch(buffer: Any, name: str, batch: Any, arrays: Any) -> None:
    """Refuse anything but one observation an env. NumPy would broadcast it without a word."""
    for key, array in arrays.items() if isinstance(arrays, dict) else [(None, arrays)]:
        if key is None:
            part = batch
        elif (type(batch) is dict or isinstance(batch, Mapping)) and key in batch:
            part = batch[key]
        else:
            found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
            raise UsageError(f"{name} must be a dict with keys {list(arrays)}: got {found}")
        if not isinstance(array, StoredArray):
            continue
        shape = part.shape if type(part) is np.ndarray else tuple(np.shape(part))
        expected = array.layout.lead[1:] + array.layout.item
        if shape != expected:
            space = parts_of(buffer.observation_space).get(key)
            accepted = (
                [expected[:1], expected] if isinstance(space, spaces.Discrete) else [expected]
            )
            if shape not in accepted and (1, *shape) not in accepted:
                label = name if key is None else f"{name}[{key!r}]"
                raise UsageError(_shape_message(label, shape, accepted[0]))


def as_numpy(batch: Any, stored: Container[Key] = ()) -> Any:
    """For stock's `add`, which cannot read a tensor on a GPU, and skips the `stored` keys."""
    if type(batch) is dict and torch.Tensor in map(type, batch.values()):
        return {key: part if key in stored else as_numpy(part) for key, part in batch.items()}
    return batch.numpy(force=True) if type(batch) is torch.Tensor else batch


def _shape_message(label: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> str:
    message = (
        f"{label} has shape {shape}, but the buffer takes {expected}: "
        f"one observation for each of its {expected[0]} env(s)."
    )
    if len(shape) == len(expected) and shape[1:] == expected[1:]:
        message += (
            f" These come from {shape[0]} env(s). A buffer, a loaded one too, "
            "works only with the number of envs that it was made for."
        )
    return message


def converted(buffer: Any, samples: Any) -> Any:
    """Apply `output_dtype` and `normalize_images` to the observations in `samples`."""
    options = buffer._compression.options
    if options["output_dtype"] == "raw" and not options["normalize_images"]:
        return samples
    if options["normalize_images"]:  # the buffer may have been loaded, or assigned to a model
        refuse_dividing_twice(model_training_on(buffer))

    def convert(batch: Any, is_image: bool = True) -> Any:
        if isinstance(batch, dict):
            parts = parts_of(buffer.observation_space)
            return {key: convert(batch[key], is_image_space(parts[key])) for key in batch}
        if options["output_dtype"] == "float":
            batch = batch.float()
        return batch / 255.0 if options["normalize_images"] and is_image else batch

    names = (name for name in ARRAY_NAMES if name in samples._fields)
    return samples._replace(**{name: convert(getattr(samples, name)) for name in names})

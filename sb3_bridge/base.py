"""What replay and rollout buffers share: rings in place of the observation arrays."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.preprocessing import get_obs_shape, is_image_space

from puffer_ext.device import TensorReader
from puffer_ext.errors import UsageError
from puffer_ext.store import FrameRing, Stats, sum_stats
from sb3_bridge.options import Options

Key = str | None
"""The name of a part of a Dict observation, or None for an observation of one part."""


def parts_of(space: spaces.Space) -> dict[Key, spaces.Space]:
    """Return the spaces that get a ring each."""
    return dict(space.spaces.items()) if isinstance(space, spaces.Dict) else {None: space}


class _TensorColumn:
    """Stands in for an observation array, and answers each index with a tensor on a device."""

    __slots__ = ("_column", "_device", "_reader")

    def __init__(self, column: Any, reader: TensorReader, device: torch.device) -> None:
        self._column, self._reader, self._device = column, reader, device

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._reader.read(self._column, index, self._device)


class _PairedColumn(_TensorColumn):
    """One of obs and next_obs, which are about to be read at the same index, in either order."""

    __slots__ = ("_waiting",)

    def __init__(
        self, column: Any, reader: TensorReader, device: torch.device, waiting: dict[Any, Any]
    ) -> None:
        super().__init__(column, reader, device)
        self._waiting = waiting

    def __getitem__(self, index: Any) -> torch.Tensor:
        column, ring = self._column, self._column.ring
        rows, envs, pair = self._waiting.pop(ring, (None, None, None))
        if rows is not index[0] or envs is not index[1]:
            pair = self._reader.read_pair(ring, column.slots(index) - column.column * ring.envs)
            self._waiting[ring] = index[0], index[1], pair
        return pair[column.column] if pair else super().__getitem__(index)


class CompressedBuffer(BaseBuffer):
    """The base of every compressed buffer. It precedes a stock class, whose logic stays in use.

    Attributes:
        options: the compression settings.
    """

    stock_class: ClassVar[type[BaseBuffer]]
    options: Options
    _rings: dict[Key, FrameRing]  # one for each part of the observation
    observations: Any
    _array_names: tuple[str, ...] = ("observations",)
    """The stock attributes that the rings' columns replace, in column order."""

    def stats(self) -> Stats:
        """Return the sizes of the observations. Actions, rewards and flags are not counted."""
        return sum_stats([*(ring.stats() for ring in self._rings.values()), self._reader.stats()])

    def to_torch(self, array: Any, copy: bool = True) -> Any:
        if isinstance(array, torch.Tensor):  # Just decoded on the device, and not shared.
            return array
        if isinstance(array, dict):
            return {key: self.to_torch(part, copy) for key, part in array.items()}
        return super().to_torch(array, copy)

    def _configure(self, space: spaces.Space, options: Options) -> None:
        """Check the space and the options. This comes before the stock constructor."""
        is_dict = isinstance(space, spaces.Dict)
        if is_dict != self._takes_dict_spaces():
            raise UsageError(
                f"{type(self).__name__} cannot hold observations of {space}. Use a buffer class "
                f"{'with' if is_dict else 'without'} 'Dict' in its name, "
                "or let with_compression(Algorithm) pick the class."
            )
        for key, part in parts_of(space).items():
            if isinstance(part, spaces.Dict):
                raise UsageError(
                    f"Observation key {key!r} is itself a Dict, which Stable-Baselines3 does not "
                    "support. Move its keys to the top level."
                )
        self.options = options
        self._reader = TensorReader(decode=options["decode"])

    def _takes_dict_spaces(self) -> bool:
        raise NotImplementedError

    def _new_rings(self) -> dict[Key, FrameRing]:
        return {
            key: FrameRing(
                self.buffer_size,
                self.n_envs,
                get_obs_shape(part),  # type: ignore[arg-type]
                part.dtype,
                method=self.options["compression_method"],
                columns=len(self._array_names),
            )
            for key, part in parts_of(self.observation_space).items()
        }

    def _attach(self, rings: dict[Key, FrameRing]) -> None:
        """Make `rings` the storage, with their columns where stock keeps its arrays."""
        self._rings = rings
        for number, name in enumerate(self._array_names):
            columns = {key: ring.column(number) for key, ring in rings.items()}
            setattr(self, name, columns.get(None, columns))
        self._accepted_shapes = {
            key: _accepted_shapes(part, self.n_envs)
            for key, part in parts_of(self.observation_space).items()
        }

    def _check_batch(self, name: str, batch: Any) -> None:
        """Refuse anything but one observation an env. NumPy would broadcast it without a word."""
        for key, accepted in self._accepted_shapes.items():
            if key is None:
                part = batch
            elif isinstance(batch, Mapping) and key in batch:
                part = batch[key]
            else:
                found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
                raise UsageError(
                    f"{name} must be a dict with keys {list(self._rings)}: got {found}"
                )
            shape = part.shape if type(part) is np.ndarray else np.shape(part)
            if shape not in accepted:
                label = name if key is None else f"{name}[{key!r}]"
                raise UsageError(_shape_message(label, tuple(shape), accepted[0]))

    def _reading_tensors(self, paired: bool = False) -> Self:
        """Return a shallow twin whose observation arrays give tensors on the buffer's device.

        Stock sampling code, run on the twin, gets batches that were decoded where they are needed
        and that `to_torch` does not copy again. The buffer itself goes on giving NumPy arrays.
        `paired` says that obs and next_obs will be read at the same index.
        """
        twin = self._twin()
        reader, device, waiting = self._reader, self.device, dict[Any, Any]()
        paired = paired and len(self._array_names) == 2 and str(device) == "cpu"

        def wrap(column: Any) -> _TensorColumn:
            if paired and column.ring.coded:
                return _PairedColumn(column, reader, device, waiting)
            return _TensorColumn(column, reader, device)

        for name in self._array_names:
            source = twin.__dict__[name]
            twin.__dict__[name] = (
                {key: wrap(column) for key, column in source.items()}
                if isinstance(source, dict)
                else wrap(source)
            )
        return twin

    def _twin(self) -> Self:
        # copy.copy would go through pickling's hooks, which serialise the rings.
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        return twin

    def _converted(self, samples: Any) -> Any:
        """Apply `output_dtype` and `normalize_images` to the observations in `samples`."""
        if self.options["output_dtype"] == "raw" and not self.options["normalize_images"]:
            return samples
        fields = {"observations", "next_observations"}.intersection(samples._fields)
        return samples._replace(**{name: self._convert(getattr(samples, name)) for name in fields})

    def _convert(self, batch: Any, is_image: bool = True) -> Any:
        if isinstance(batch, dict):
            parts = parts_of(self.observation_space)
            return {key: self._convert(batch[key], is_image_space(parts[key])) for key in batch}
        if self.options["output_dtype"] == "float":
            batch = batch.float()
        return batch / 255.0 if self.options["normalize_images"] and is_image else batch


def _accepted_shapes(space: spaces.Space, n_envs: int) -> tuple[tuple[int, ...], ...]:
    """Return the shapes that hold one observation of `space` an env, the usual one first."""
    singles: list[Any] = [(), (1,)] if isinstance(space, spaces.Discrete) else [space.shape]
    batches = [(n_envs, *single) for single in singles]
    return (*batches, *singles) if n_envs == 1 else tuple(batches)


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

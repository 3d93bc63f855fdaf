"""Where the keys of a Dict observation lie in the flat row that PufferLib makes of it."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import checks
from puffer_ext.files.checks import Json
from puffer_ext.files.container import DTYPES_BY_NAME
from puffer_ext.files.spaces import build_space, describe_space


def describe_keys(vecenv: Any) -> Json | None:
    """Describe the rows of an emulated env whose own space is a flat Dict. Others give None."""
    env = getattr(getattr(vecenv, "driver_env", None), "env", None)
    space = getattr(env, "observation_space", None)
    if callable(space):  # PettingZoo's
        space = space(env.possible_agents[0])  # type: ignore[union-attr]
    if vecenv.emulated and isinstance(space, spaces.Dict):
        fields = vecenv.emulated["emulated_observation_dtype"].fields
        places = {key: {"dtype": at[0].base.name, "offset": at[1]} for key, at in fields.items()}
        with suppress(UsageError):  # it is nested
            return {"space": describe_space(space), "places": places}
    return None


class DictRows:
    """Takes such rows apart again."""

    def __init__(self, description: Json, row_space: spaces.Space) -> None:
        space = build_space(description, "space", allow_dict=True)
        if not isinstance(space, spaces.Dict):
            raise DamagedDataError("the space of its keys is no Dict")
        self.space = space
        self._places = {}
        row_bytes = math.prod(row_space.shape or ()) * np.dtype(row_space.dtype).itemsize
        for key, part in space.items():
            place = checks.field(checks.field(description, "places", dict), key, dict)
            dtype = np.dtype(checks.choice(place, "dtype", DTYPES_BY_NAME))
            size = math.prod(part.shape or ()) * dtype.itemsize
            start = checks.integer(place, "offset", 0, row_bytes - size)
            self._places[key] = dtype, slice(start, start + size)

    def split(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """From (count, *row), give each key as (count, *its shape) in its own dtype."""
        data = (
            np.ascontiguousarray(rows).reshape(len(rows), math.prod(rows.shape[1:])).view(np.uint8)
        )
        parts = {}
        for key, (dtype, columns) in self._places.items():
            part = self.space[key]
            values = data[:, columns].copy().view(dtype)
            parts[key] = values.reshape(len(rows), *(part.shape or ())).astype(
                part.dtype, copy=False
            )
        return parts

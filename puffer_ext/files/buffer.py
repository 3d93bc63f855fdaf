"""What a saved replay buffer holds. It needs neither torch nor Stable-Baselines3 to be read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gymnasium import spaces

from puffer_ext.engines.pieces import pieces_of, whole
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import checks, container
from puffer_ext.files.checks import Arrays, Json
from puffer_ext.files.infos import decode_attributes, encode_attributes
from puffer_ext.files.spaces import build_space, describe_space
from puffer_ext.files.stores import pack_stores, unpack_store
from puffer_ext.store import HostStore, Store

KIND = "replay-buffer"
VARIANTS = ("plain", "n-step", "dict", "her")
MAX_N_STEPS = 2**20
_SETTINGS: dict[str, type] = {
    "optimize_memory_usage": bool,
    "handle_timeout_termination": bool,
    "n_steps": int,
    "gamma": float,
    "compression_method": str,
    "decode": str,
    "normalize_images": bool,
    "output_dtype": str,
}
_HER_SETTINGS: dict[str, type] = {
    "n_sampled_goal": int,
    "goal_selection_strategy": str,
    "copy_info_dict": bool,
}


def row_array_names(variant: str) -> tuple[str, ...]:
    """Name the arrays, beside observations, that are (rows, envs, ...)."""
    names = ("actions", "rewards", "dones", "timeouts")
    return (*names, "ep_start", "ep_length") if variant == "her" else names


@dataclass(frozen=True)
class SavedBuffer:
    variant: str
    rows: int
    envs: int
    pos: int
    full: bool
    observation_space: spaces.Space
    action_space: spaces.Space
    settings: Json  # Keyword arguments of the buffer's class.
    stores: Sequence[Store]  # One for each part of the observation space, in its order.
    arrays: Arrays  # Those of shape (rows, envs, ...) stop at the last row that was ever filled.
    attributes: dict[str, Any] = field(default_factory=dict)  # A subclass's own.

    @property
    def transitions(self) -> int:
        return (self.rows if self.full else self.pos) * self.envs

    def newest_rows(self, size: int) -> np.ndarray:
        """The rows that a buffer of `size` rows would keep, from the oldest on."""
        in_use = self.rows if self.full else self.pos
        if self.variant == "her":  # which goes on sampling old rows after `reset`
            sampled = whole(self.arrays["ep_length"]).nonzero()[0]
            in_use = max(in_use, int(sampled.max(initial=-1)) + 1)
        count = min(in_use, size)
        if self.settings["optimize_memory_usage"]:  # The row at `pos` has the newest next_obs.
            count = min(in_use, self.rows - 1, size - 1)
        return np.arange(self.pos - count, self.pos, dtype=np.int64) % max(in_use, 1)

    def contents(self) -> container.Contents:
        """Call this, and write the result, while the stores are held."""
        limit = _capacity_limit(self.variant)
        if self.rows * self.envs > limit or self.settings["n_steps"] > MAX_N_STEPS:
            raise UsageError(
                f"A file holds a buffer of up to {limit} transitions and n_steps up to "
                f"{MAX_N_STEPS}, not {self.rows * self.envs} and {self.settings['n_steps']}."
            )
        store_metas, chunks = pack_stores(self.stores)
        meta = {
            "variant": self.variant,
            "rows": self.rows,
            "envs": self.envs,
            "pos": self.pos,
            "full": self.full,
            "stored_rows": len(self.arrays["rewards"]),
            "observation_space": describe_space(self.observation_space),
            "action_space": describe_space(self.action_space),
            "settings": self.settings,
            "observations": store_metas,
        }
        try:
            _read_all_but_stores(meta, self.arrays)
        except DamagedDataError as error:
            raise UsageError(
                f"A file of this buffer would not load, since {error}. Undo what was changed by "
                "hand, or pickle the buffer."
            ) from error
        return container.Contents(
            KIND, meta, self.arrays | chunks | encode_attributes(self.attributes)
        )

    @classmethod
    def read(cls, file: BinaryIO, folder: Path | None = None) -> "SavedBuffer":
        """The stores go in `folder`, if any. The other arrays are read when they are sliced."""
        _, meta, stored = container.verify(file, KIND, "Loading a replay buffer")
        saved = _read_all_but_stores(meta, stored)
        columns, grid = (
            1 if saved.settings["optimize_memory_usage"] else 2,
            (saved.rows, saved.envs),
        )
        stores = _read_stores(meta, stored, saved.observation_space, grid, columns, folder)
        return replace(saved, stores=stores, attributes=decode_attributes(stored))


def _read_all_but_stores(meta: Json, stored: Arrays) -> SavedBuffer:
    variant = checks.choice(meta, "variant", VARIANTS)
    envs = checks.integer(meta, "envs", 1, _capacity_limit(variant))
    rows = checks.integer(meta, "rows", 1, _capacity_limit(variant) // envs)
    pos, full = checks.integer(meta, "pos", 0, rows - 1), checks.field(meta, "full", bool)
    stored_rows = checks.integer(meta, "stored_rows", rows if full else pos, rows)
    settings = _read_settings(checks.field(meta, "settings", dict), variant)
    observation_space = build_space(meta, "observation_space", allow_dict=True)
    if isinstance(observation_space, spaces.Dict) != (variant in ("dict", "her")):
        raise DamagedDataError(f"its observation space does not suit a {variant} buffer")
    action_space = build_space(meta, "action_space")
    arrays = _read_arrays(stored, action_space, (stored_rows, envs))
    if variant == "her":
        arrays |= _read_episodes(stored, rows, (stored_rows, envs))
    return SavedBuffer(
        variant, rows, envs, pos, full, observation_space, action_space, settings, [], arrays
    )


def _capacity_limit(variant: str) -> int:
    return checks.MAX_HER_TRANSITIONS if variant == "her" else checks.MAX_TRANSITIONS


def _read_settings(stored: Json, variant: str) -> Json:
    kinds = _SETTINGS | _HER_SETTINGS if variant == "her" else _SETTINGS
    settings: Json = {name: checks.field(stored, name, kind) for name, kind in kinds.items()}
    settings["storage"] = checks.field({"storage": "host"} | stored, "storage", str)
    n_steps = checks.integer(stored, "n_steps", 1, MAX_N_STEPS)
    allows_one_array = variant == "plain" and n_steps == 1
    if settings["optimize_memory_usage"] and (
        settings["handle_timeout_termination"] or not allows_one_array
    ):
        raise DamagedDataError("optimize_memory_usage contradicts its other settings")
    if variant == "her":
        checks.integer(stored, "n_sampled_goal")
        checks.choice(stored, "goal_selection_strategy", ("future", "final", "episode"))
    return settings


def _read_stores(
    meta: Json,
    stored: Arrays,
    space: spaces.Space,
    grid: tuple[int, int],
    columns: int,
    folder: Path | None,
) -> list[HostStore]:
    parts = list(space.values()) if isinstance(space, spaces.Dict) else [space]
    store_metas = checks.field(meta, "observations", list)
    if not parts or [type(store_meta) for store_meta in store_metas] != [dict] * len(parts):
        raise DamagedDataError(f"it does not describe {len(parts)} part(s) of an observation")
    stores = []
    for number, (part, store_meta) in enumerate(zip(parts, store_metas, strict=True)):
        shape, dtype = (*grid, *_stored_shape(part)), np.dtype(part.dtype)
        prefix = f"observations.{number}"
        stores.append(unpack_store(store_meta, stored, prefix, shape, dtype, columns, folder))
    return stores


def _stored_shape(space: spaces.Space) -> tuple[int, ...]:
    """Return the shape in which Stable-Baselines3 keeps one value of `space`."""
    shape = space.shape or ()
    if isinstance(space, spaces.Discrete):
        return (1,)
    return shape[:1] if isinstance(space, spaces.MultiDiscrete) else shape


def _read_arrays(stored: Arrays, action_space: spaces.Space, grid: tuple[int, int]) -> Arrays:
    if isinstance(action_space, spaces.MultiBinary) and not isinstance(action_space.n, int):
        raise DamagedDataError(f"no replay buffer takes actions of {action_space}")
    dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype
    actions = checks.array(
        stored, "actions", dtype, (*grid, math.prod(_stored_shape(action_space)))
    )
    others = ("rewards", "dones", "timeouts")
    return {"actions": actions} | {n: checks.array(stored, n, np.float32, grid) for n in others}


def _read_episodes(stored: Arrays, rows: int, grid: tuple[int, int]) -> Arrays:
    """Read hindsight replay's index of episodes, and its encoded info dicts if it keeps them."""
    shapes = {"ep_start": grid, "ep_length": grid, "current_ep_start": grid[1:]}
    arrays = {name: checks.array(stored, name, np.int64, shape) for name, shape in shapes.items()}
    for name, array in arrays.items():
        if any(((piece < 0) | (piece >= rows)).any() for piece in pieces_of(array)):
            raise DamagedDataError(f"the array {name!r} points outside the buffer")
    arrays["her_ratio"] = checks.array(stored, "her_ratio", np.float64, ())
    if not 0 <= arrays["her_ratio"] <= 1:
        raise DamagedDataError(f"its her_ratio is {arrays['her_ratio']}, outside 0 to 1")
    return arrays | {name: stored[name] for name in stored if name.startswith("infos.")}

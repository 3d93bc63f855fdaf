"""The values that `torch.load` reads with `weights_only=True`, and so without running code."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def plain(value: Any) -> Any:
    """Return `value` with NumPy's types as Python's, and without entries that only pickle holds."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        entries = {key: plain(item) for key, item in value.items()}
        return {key: item for key, item in entries.items() if _loadable(item)}
    if isinstance(value, list | tuple):
        items = [plain(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value


def _loadable(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_loadable, value))
    plain_types = (type(None), bool, int, float, str, dict)
    return type(value) in plain_types or isinstance(value, torch.Tensor)

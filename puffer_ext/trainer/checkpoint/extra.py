"""A subclass's own state, as values that a checkpoint gives back without running code."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from puffer_ext.errors import UsageError


def packed(trainer: Any) -> dict[str, Any] | None:
    """torch would not load NumPy's values safely, so each is kept in NumPy's own format."""
    if (state := trainer.get_extra_state()) is None:
        return None
    leaves, tree = pytree.tree_flatten(state)
    is_scalar = {
        place: isinstance(leaf, np.generic)
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, np.ndarray | np.generic)
    }
    file = io.BytesIO()
    try:
        for place in is_scalar:
            np.save(array := io.BytesIO(), leaves[place], allow_pickle=False)
            leaves[place] = _as_tensor(array)
        torch.save(pytree.tree_unflatten(leaves, tree), file)
        content = {"bytes": _as_tensor(file), "numpy": is_scalar}
        unpacked(content, "cpu")
    except (pickle.PickleError, AttributeError, TypeError, ValueError) as error:
        leaves = pytree.tree_leaves(state, lambda part: type(part) not in (dict, list, tuple))
        kinds = sorted({type(leaf).__name__ for leaf in leaves})
        raise UsageError(
            f"{type(trainer).__name__}.get_extra_state returned a {type(state).__name__} of "
            f"{', '.join(kinds)}, which a checkpoint cannot hold. Return tensors, NumPy arrays, "
            "numbers and strings, in dicts, lists and tuples, such as each object's state_dict()."
        ) from error
    return content


def unpacked(content: dict[str, Any], device: str | int) -> Any:
    """Tensors that were on a GPU come back on `device`."""

    def placed(storage: Any, location: str) -> Any:
        place = "cpu" if location == "cpu" else str(torch.device(device))
        return torch.serialization.default_restore_location(storage, place)

    state = torch.load(_as_file(content["bytes"]), map_location=placed, weights_only=True)
    leaves, tree = pytree.tree_flatten(state)
    for place, is_scalar in content["numpy"].items():
        array = np.load(_as_file(leaves[place]), allow_pickle=False)
        leaves[place] = array[()] if is_scalar else array
    return pytree.tree_unflatten(leaves, tree) if content["numpy"] else state


def _as_tensor(file: io.BytesIO) -> torch.Tensor:
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)


def _as_file(tensor: torch.Tensor) -> io.BytesIO:
    return io.BytesIO(tensor.numpy().tobytes())

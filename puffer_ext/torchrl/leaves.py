"""The tensors in what a storage holds, which is a TensorDict, a tensorclass or any pytree."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple
from typing import Any

from tensordict import is_tensor_collection
from torch import Tensor
from torch.utils import _pytree as pytree

Key = tuple[Any, ...]


def by_key(contents: Any) -> dict[Key, Tensor]:
    if is_tensor_collection(contents):
        found = [(_as_tuple(key), leaf) for key, leaf in contents.items(True, True)]
    else:
        found = [(_key(path), leaf) for path, leaf in pytree.tree_flatten_with_path(contents)[0]]
    return {key: leaf for key, leaf in found if isinstance(leaf, Tensor) and not leaf.is_nested}


def replaced(contents: Any, leaves: Mapping[Key, Tensor]) -> Any:
    """A copy of the structure, which shares all the other leaves."""
    if not is_tensor_collection(contents):
        return pytree.tree_map_with_path(lambda path, leaf: leaves.get(_key(path), leaf), contents)
    contents = contents.clone(recurse=False)
    for key, leaf in leaves.items():
        contents.set(key, leaf)
    return contents


def stubbed(contents: Any, keys: Iterable[Key], axes: int) -> Any:
    """A copy in which those leaves keep their dtype and `axes` leading axes, but no data."""
    leaves, stubs = by_key(contents), {}
    for key in keys:
        is_nested = is_tensor_collection(contents) and len(key) > 1  # it may have more batch axes
        batch = contents.get(key[:-1]).shape if is_nested else leaves[key].shape[:axes]
        stubs[key] = leaves[key].new_zeros((*batch, 1))
    return replaced(contents, stubs)


def with_twins(leaves: Mapping[Key, Tensor]) -> list[list[Key]]:
    """Each key alone, or with its ("next", ...) twin if the two are alike."""
    groups, taken = [], set()
    for key in sorted(leaves, key=len):
        if key not in taken:
            leaf, twin = leaves[key], leaves.get(("next", *key))
            is_pair = twin is not None and (twin.shape, twin.dtype) == (leaf.shape, leaf.dtype)
            groups.append([key, ("next", *key)] if is_pair else [key])
            taken.update(groups[-1])
    return groups


def _as_tuple(key: Any) -> Key:
    return key if isinstance(key, tuple) else (key,)


def _key(path: Any) -> Key:
    return tuple(astuple(step)[0] for step in path)

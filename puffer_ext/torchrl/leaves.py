"""The tensors in what a storage holds, which is a TensorDict, a tensorclass or any pytree.

The members of a lazy stack may differ in their keys and shapes. Each has leaves of its own, whose
keys have its number.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple
from typing import Any

from tensordict import LazyStackedTensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch.utils import _pytree as pytree

Key = tuple[Any, ...]


def by_key(contents: Any) -> dict[Key, Tensor]:
    if is_tensor_collection(contents):
        found: Iterable[tuple[Key, Any]] = _walk(contents)
    else:
        found = [(_key(path), leaf) for path, leaf in pytree.tree_flatten_with_path(contents)[0]]
    return {key: leaf for key, leaf in found if isinstance(leaf, Tensor) and not leaf.is_nested}


def replaced(contents: Any, leaves: Mapping[Key, Tensor]) -> Any:
    """A copy of the structure, which shares all the other leaves."""
    if not is_tensor_collection(contents):
        return pytree.tree_map_with_path(lambda path, leaf: leaves.get(_key(path), leaf), contents)
    contents = contents.clone(recurse=False)
    for key, leaf in leaves.items():
        _parent(contents, key).set(key[-1], leaf)
    return contents


def stubbed(contents: Any, keys: Iterable[Key], axes: int) -> Any:
    """A copy in which those leaves keep their dtype and their batch axes, but no data.

    A pytree does not know its batch axes, and has `axes` of them.
    """
    leaves, stubs = by_key(contents), {}
    for key in keys:
        shape = (*leaves[key].shape[:axes], 1)
        if is_tensor_collection(contents):  # TorchRL would join members whose stubs were alike
            members = sum(step for step in key if isinstance(step, int))
            shape = (*_parent(contents, key).shape, 1 + members)
        stubs[key] = leaves[key].new_zeros(shape)
    return replaced(contents, stubs)


def leading_axes(contents: Any, key: Key, axes: int) -> int:
    """How many of the first `axes` the leaf has. A member lacks the axis that its stack adds."""
    for step in key if is_tensor_collection(contents) else ():
        axes -= _is_lazy(contents) and contents.stack_dim < axes
        contents = _child(contents, step)
    return axes


def with_stacks_merged(contents: Any) -> Any:
    """A copy in which each lazy stack of like members is one TensorDict, as TorchRL stores it."""
    if not is_tensor_collection(contents) or is_non_tensor(contents):
        return contents
    if not any(_is_uneven(node) for _, node in _walk(contents)):
        return contents.contiguous()
    if _is_lazy(contents):
        members = map(with_stacks_merged, contents.tensordicts)
        return LazyStackedTensorDict(*members, stack_dim=contents.stack_dim)
    contents = contents.clone(recurse=False)
    for name, child in list(contents.items()):
        contents.set(name, with_stacks_merged(child))
    return contents


def _is_uneven(node: Any) -> bool:
    """Whether it is a lazy stack whose members differ, so that no TensorDict could hold them."""
    members = node.tensordicts if _is_lazy(node) else []
    forms = [{key: getattr(value, "shape", None) for key, value in _walk(one)} for one in members]
    return any(form != forms[0] for form in forms)


def with_twins(leaves: Mapping[Key, Tensor]) -> list[list[Key]]:
    """Each key alone, or with its twin under "next" if the two are alike."""
    groups, taken = [], set()
    for key in sorted(leaves, key=len):
        if key not in taken:
            member = key[:1] if isinstance(key[0] if key else "", int) else ()
            following = (*member, "next", *key[len(member) :])
            leaf, twin = leaves[key], leaves.get(following)
            is_pair = twin is not None and (twin.shape, twin.dtype) == (leaf.shape, leaf.dtype)
            groups.append([key, following] if is_pair else [key])
            taken.update(groups[-1])
    return groups


def _walk(node: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    yield key, node
    if is_tensor_collection(node) and not is_non_tensor(node):
        for step, child in enumerate(node.tensordicts) if _is_lazy(node) else node.items():
            yield from _walk(child, (*key, step))


def _is_lazy(node: Any) -> bool:
    return isinstance(node, LazyStackedTensorDict) and not is_non_tensor(node)


def _child(node: Any, step: Any) -> Any:
    return node.tensordicts[step] if _is_lazy(node) else node.get(step)


def _parent(contents: Any, key: Key) -> Any:
    for step in key[:-1]:
        contents = _child(contents, step)
    return contents


def _key(path: Any) -> Key:
    return tuple(astuple(step)[0] for step in path)

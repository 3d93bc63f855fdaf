"""Views of rows that cannot be lent, as on a GPU or in an episode: decoded copies under a guard.

A guarded tensor is decoded again when its store has been written, and a change to it is written to
the store, which may refuse it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.compiler import is_dynamo_compiling

from puffer_ext.arrays import torch_functions as known
from puffer_ext.arrays.nesting import map_nested
from puffer_ext.errors import UsageError
from puffer_ext.store import Store


class Decoded:
    """A copy of some rows, and the ways to read and to write them again."""

    def __init__(
        self, store: Store, read: Callable[[], Tensor], write: Callable[[Tensor], object]
    ) -> None:
        self._store, self._read, self._write = store, read, write
        self._changes: int | None = store.changes  # when the copy was last right
        self.block = read()

    def watch(self, function: Any, kwargs: dict[str, Any]) -> None:
        """Call this before a function that is given the block or a view of it."""
        if known.returns_early(function, kwargs):
            raise UsageError(
                f"{function.__name__} would return before it has written, and so these compressed "
                "observations could not store what it writes. Give it a clone(), and assign that."
            )
        if self._changes != (changes := self._store.changes):
            self.block.copy_(self._read())
            self._changes = changes
        self._version = self.block._version
        self._bytes = _bytes_of(self.block).clone() if known.is_uncounted(function) else None

    def has_changed(self) -> bool:
        """Since `watch`. Autograd counts most writes, and others show in the bytes."""
        if self._bytes is None:
            return self.block._version != self._version
        before, self._bytes = self._bytes, None
        return not torch.equal(before, _bytes_of(self.block))

    def store_change(self, is_part: bool) -> None:
        """`is_part` says that the change was to a view, while all of the block is written."""

        def write() -> None:
            changes, self._changes = self._changes, None
            if is_part and changes != self._store.changes:
                raise RuntimeError(
                    "Another thread wrote to these compressed observations during a change in "
                    "place, which was not stored. Assign instead, as in obs[i, :4] = x."
                )
            self._write(self.block)
            self._changes = self._store.changes

        self._store.alone(write)

    def guarding(self, result: Any) -> Any:
        """`result`, with each view of the block in it under the guard, or else read-only."""

        def guard(value: Any) -> Any:
            if isinstance(value, np.ndarray) and self.block.is_cpu and not value.flags.owndata:
                value.flags.writeable = False
            if type(value) is not Tensor or value.layout != torch.strided:
                return value
            if is_functorch_wrapped_tensor(value):  # under `vmap` or `grad` it has no storage
                return value
            if value.untyped_storage().data_ptr() != self.block.untyped_storage().data_ptr():
                return value
            guarded = value.as_subclass(GuardedTensor)
            guarded._decoded = self
            return guarded

        return map_nested(guard, result)


def eagerly(function: Any, *arguments: Any) -> Any:
    """Out of `torch.compile`'s sight. As a decorator, this would slow down every other call."""
    return torch.compiler.disable(function)(*arguments)


def _bytes_of(block: Tensor) -> Tensor:
    return block.reshape(-1).contiguous().view(torch.uint8)


class GuardedTensor(Tensor):
    """Its views are guarded too. Whatever else is made from it is a plain tensor."""

    _decoded: Decoded

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return eagerly(cls.__torch_function__, function, types, args, kwargs)
        if not all(issubclass(kind, cls) or kind is Tensor for kind in types):
            return NotImplemented
        if function in known.AS_NO_VIEW:
            return known.AS_NO_VIEW[function]
        if function in known.DATA:
            function = Tensor.detach
        kwargs, copies = kwargs or {}, dict[Decoded, None]()
        map_nested(
            lambda arg: isinstance(arg, cls) and copies.setdefault(arg._decoded), (args, kwargs)
        )
        with torch._C.DisableTorchFunctionSubclass():
            for copy in copies:
                copy.watch(function, kwargs)
            result = function(*args, **kwargs)
            for copy in copies:
                if function not in known.MOVING_AXES and copy.has_changed():
                    copy.store_change(is_part=True)
                result = copy.guarding(result)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)

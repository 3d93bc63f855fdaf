"""What a read gives where a dense tensor gives a view: a copy that warns when it is changed."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor

from puffer_ext.arrays.copies import IN_PLACE_OPERATORS, Copy, map_nested
from puffer_ext.store.notices import Notices


class TensorCopy(Copy, torch.Tensor):
    """Its views are copies in this sense too. Whatever else is made from it is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(kind, cls) or kind is torch.Tensor for kind in types):
            return NotImplemented
        copies: list[TensorCopy] = []
        map_nested(lambda arg: copies.append(arg) if isinstance(arg, cls) else None, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            marks = [Mark(copy) for copy in copies]
            result = function(*args, **(kwargs or {}))
            for copy, mark in zip(copies, marks, strict=True):
                if mark.values_changed():
                    copy._notices.copy_changed()
                result = as_copies(result, copy, copy._notices)
        return result

    def _plain(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._plain().clone()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)


class Mark:
    """Tells whether an operation wrote to a tensor, by the count that autograd keeps."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version, self._strides = tensor, tensor._version, tensor.stride()

    def values_changed(self) -> bool:
        # The count also grows when only the axes change, as under `unsqueeze_`.
        return self._tensor._version != self._version and not self.axes_changed()

    def axes_changed(self) -> bool:
        return self._tensor.stride() != self._strides


def as_copies(result: Any, source: torch.Tensor, notices: Notices) -> Any:
    """`result`, with each view of `source` in it made a `TensorCopy`."""

    def wrap(value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return value
        if is_functorch_wrapped_tensor(value):  # under `vmap` or `grad`, where it has no storage
            return value
        if value.untyped_storage().data_ptr() != source.untyped_storage().data_ptr():
            return value
        copy = value.as_subclass(TensorCopy)
        copy._notices = notices
        return copy

    return map_nested(wrap, result)


def _in_place(name: str) -> Callable[..., Any]:
    def operate(self: TensorCopy, other: Any) -> Any:
        if getattr(self._plain(), name)(other) is NotImplemented:
            return NotImplemented
        self._expect_assignment()
        return self

    return operate


for _name in IN_PLACE_OPERATORS:
    if hasattr(torch.Tensor, _name):
        setattr(TensorCopy, _name, _in_place(_name))

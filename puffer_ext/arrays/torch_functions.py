"""The functions of torch that a stored tensor can answer without decoding all its rows."""

from typing import Any

import torch
from torch import Tensor


def _named(names: str) -> set[Any]:
    """Those methods and properties of a tensor, and torch's functions of the same names."""
    found = {getattr(owner, name, None) for name in names.split() for owner in (Tensor, torch)}
    return {
        getattr(member, "__get__", None) if _is_property(member) else member for member in found
    }


def _is_property(member: Any) -> bool:
    return hasattr(member, "__set__")


# These look at no value. The tensor answers them itself.
DESCRIBING = _named(
    "shape size dim ndim ndimension numel nelement __len__ dtype element_size itemsize nbytes "
    "device get_device is_cpu is_cuda is_meta is_sparse is_nested is_quantized layout stride "
    "is_mps is_xpu is_mkldnn is_conj is_neg is_signed "
    "is_contiguous is_floating_point is_complex requires_grad grad grad_fn is_leaf names"
)
LIKE = _named(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like "
    "new_empty new_zeros new_ones new_full new_tensor"
)
RESHAPING = _named("reshape reshape_as view view_as flatten unflatten squeeze unsqueeze detach")
TRANSPOSING = _named("transpose swapaxes swapdims t permute movedim moveaxis")
OF_THE_STRIDES = _named("storage_offset _is_view")  # one on the meta device answers these
OF_THE_TYPE = _named("type is_pinned")  # an empty tensor answers these
INDEX_SELECT, GATHER, TAKE_ALONG = map(_named, ("index_select", "gather", "take_along_dim"))
CONVERTING = _named("to type_as cpu cuda float double half bfloat16 byte int long bool")
CUTTING = _named("narrow select unbind split chunk tensor_split")
COPYING = CONVERTING | _named("clone cat stack tolist")  # these neither write nor give a view
MOVING_AXES = _named("squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_")
_UNCOUNTED = _named("apply_ map_ map2_")
ADDRESSING = _named("data_ptr const_data_ptr")
SCRIPTED_CUTTING = {torch.ops.aten.select.int, torch.ops.aten.slice.Tensor}
DATA = _named("data")  # taken as `detach`, whose changes are counted with the tensor's own
EXPORTING = _named("__cuda_array_interface__")
# A guarded tensor says that it is no view. Else its base would come back guarded, with a base of
# its own, and `torch.compile` would follow those for ever.
AS_NO_VIEW = {Tensor._is_view: False, Tensor._base.__get__: None}  # type: ignore[union-attr]
UNSUPPORTED = {
    Tensor.share_memory_: "be shared between processes",
    Tensor.requires_grad.__set__: "have requires_grad set",  # type: ignore[attr-defined]
    Tensor.data.__set__: "have its data replaced",  # type: ignore[attr-defined]
}


def is_uncounted(function: Any) -> bool:
    """Whether autograd would not count what it writes."""
    is_operator = isinstance(function, torch._ops.OpOverload)  # which runs below autograd
    may_write = is_operator and (function._schema.is_mutable or function.namespace == "c10d")
    return may_write or function in _UNCOUNTED or _is_distributed(function)


def returns_early(function: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it goes on writing after it has returned."""
    return _is_distributed(function) and (
        function.__name__ == "irecv" or bool(kwargs.get("async_op"))
    )


def _is_distributed(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.distributed")

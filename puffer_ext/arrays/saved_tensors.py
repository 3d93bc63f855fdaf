"""The part of `save` and `load` that needs torch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from puffer_ext.arrays.layout import Layout
from puffer_ext.arrays.tensor import StoredTensor, restore
from puffer_ext.arrays.transfer import as_held, held_as, rows_for
from puffer_ext.engines.checks import as_damage
from puffer_ext.engines.pieces import Pieces, blocks, rows_a_piece
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import checks
from puffer_ext.files.arrays import Plain
from puffer_ext.files.checks import Json
from puffer_ext.store import Store


def taken_apart(name: str, tensor: Tensor) -> tuple[Json, Store | Plain]:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise UsageError(f"{name!r} is no dense tensor with values. Convert it first.")
    described = {"torch": str(tensor.dtype).removeprefix("torch."), "device": str(tensor.device)}
    if isinstance(tensor, StoredTensor) and not tensor._rows.is_copied_dense(tensor._layout):
        view = {"layout": tensor._layout, "strides": tensor._blank.stride()}
        return described | view, tensor._rows.store
    if not (tensor._layout.lead if isinstance(tensor, StoredTensor) else tensor.ndim):
        return described, Plain(as_held(tensor))
    step = rows_a_piece(tensor.shape[1:].numel() * tensor.element_size())
    pieces = Pieces(
        tuple(tensor.shape),
        held_as(tensor.dtype),
        lambda: (as_held(tensor[rows]) for rows in blocks(len(tensor), step)),
    )
    return described, Plain(pieces)


def put_together(
    entry: Json,
    plain: np.ndarray | None,
    store: Store | None,
    layout: Layout | None,
    shared: dict[Any, Any],
    device: Any,
) -> Tensor:
    dtype = vars(torch).get(checks.field(entry, "torch", str))
    held = store or plain
    if not isinstance(dtype, torch.dtype) or held is None or held_as(dtype) != held.dtype:
        raise DamagedDataError(f"a tensor has the dtype {entry['torch']!r:.60}")
    place = checks.field(entry, "device", str) if device is None else device
    try:
        like = torch.empty(0, dtype=dtype, device=place)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(
            f"its tensors cannot go to the device {place!r:.60} ({error}). Pass device='cpu'."
        ) from None
    if not (store and layout):
        return torch.from_numpy(plain).view(dtype).to(like.device)
    if (store, dtype) not in shared:
        shared[store, dtype] = rows_for(store, like)
        shared[store, dtype].has_order = "order" in entry
    try:
        with as_damage():
            return restore(shared[store, dtype], layout, (*checks.field(entry, "strides", list),))
    except RuntimeError as error:
        raise DamagedDataError(f"a tensor's strides do not fit it ({error})") from error

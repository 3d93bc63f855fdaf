"""The part of `save` and `load` that needs torch.

Pickles name `RowsInFile` by module and name, so neither may change.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from puffer_ext.arrays.layout import Layout
from puffer_ext.arrays.tensor import StoredTensor
from puffer_ext.arrays.transfer import TensorRows, as_held, held_as, rows_for
from puffer_ext.engines.checks import as_damage
from puffer_ext.engines.pieces import Pieces, blocks, rows_a_piece
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import checks
from puffer_ext.files.arrays import Plain
from puffer_ext.files.checks import Json
from puffer_ext.files.in_place import SavedStore
from puffer_ext.store import Store


def taken_apart(tensor: Any, stays_compressed: bool) -> tuple[Json, Store | Plain]:
    described = {"torch": str(tensor.dtype).removeprefix("torch."), "device": str(tensor.device)}
    if stays_compressed:
        view = {"layout": tensor._layout, "strides": tensor._blank.stride()}
        view["views"] = tensor._rows.has_views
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


class RowsInFile(TensorRows):
    """Every view of them pickles as a reference to the file."""

    def is_copied_dense(self, layout: Layout) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return RowsInFile, (self.store, self.like, self.has_views)


class TensorLoader:
    """Makes the tensors of one file. What takes long is done once for all that are alike."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._likes: dict[Any, Tensor] = {}
        self._blanks: dict[Any, Tensor] = {}
        self._rows: dict[Any, TensorRows] = {}

    def plain(self, entry: Json, values: np.ndarray) -> Tensor:
        like = self._like(entry, values.dtype)
        return torch.from_numpy(values).view(like.dtype).to(like.device)

    def stored(self, entry: Json, store: Store, layout: Layout) -> Tensor:
        like = self._like(entry, store.dtype)
        if (rows := self._rows.get((store, like.dtype))) is None:
            rows = (
                RowsInFile(store, like) if isinstance(store, SavedStore) else rows_for(store, like)
            )
            rows.has_order = "order" in entry
            rows.has_views = checks.field({"views": "spans" in entry} | entry, "views", bool)
            self._rows[store, like.dtype] = rows
        if (blank := self._blanks.get(kind := (id(entry), layout))) is None:
            blank = self._blanks[kind] = _blank(entry, layout, like.dtype)
        return StoredTensor.of(rows.showing(layout), layout, blank)

    def _like(self, entry: Json, held: np.dtype) -> Tensor:
        """An empty tensor of the dtype and the device."""
        if (like := self._likes.get((id(entry), held))) is not None:
            return like
        dtype = vars(torch).get(checks.field(entry, "torch", str))
        if not isinstance(dtype, torch.dtype) or held_as(dtype) != held:
            raise DamagedDataError(f"a tensor has the dtype {entry['torch']!r:.60}")
        place = checks.field(entry, "device", str) if self._device is None else self._device
        try:
            like = torch.empty(0, dtype=dtype, device=place)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise UsageError(
                f"its tensors cannot go to the device {place!r:.60} ({error}). Pass device='cpu'."
            ) from None
        return self._likes.setdefault((id(entry), held), like)


def _blank(entry: Json, layout: Layout, dtype: torch.dtype) -> Tensor:
    if "store" not in entry:
        return torch.empty(layout.shape, dtype=dtype, device="meta")
    try:
        with as_damage():
            strides = checks.field(entry, "strides", list)
            return torch.empty_strided(layout.shape, strides, dtype=dtype, device="meta")
    except RuntimeError as error:
        raise DamagedDataError(f"a tensor's strides do not fit it ({error})") from error

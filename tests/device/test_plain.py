import numpy as np
import pytest
import torch

from puffer_ext.device import TensorSegments, segments_for
from puffer_ext.errors import UsageError


@pytest.mark.parametrize("method", ["auto", "none"])
def test_narrow_rows_read_like_the_tensor_and_a_batch_never_changes(method):
    store, dense = segments_for(5, 3, (4,), np.float32, method), torch.arange(60.0).view(5, 3, 4)
    for t in range(3):
        store[0:5, t] = dense[:, t]
    forms = [torch.tensor([4, 0, 4]), torch.tensor([-1, 2]), torch.tensor(1), 2, slice(1, 3)]
    batches = [store[index] for index in forms]
    store.clear()
    store[0:5, 0] = torch.ones(5, 4)
    assert all(torch.equal(got, dense[index]) for got, index in zip(batches, forms, strict=True))
    assert (store.shape, store.dtype) == (dense.shape, dense.dtype)
    assert store.stats()["held_bytes"] == dense.nbytes
    with pytest.raises(IndexError):
        store[torch.tensor([5])]


def test_wide_rows_a_named_method_or_a_decoder_get_the_store():
    for shape, options in [(16, {}), (4, {"method": "delta"}), (4, {"decode": "device"})]:
        assert isinstance(segments_for(5, 3, (shape,), np.float32, **options), TensorSegments)
    with pytest.raises(UsageError, match="decode is 'gpu'"):
        segments_for(5, 3, (4,), np.float32, decode="gpu")


def test_more_narrow_rows_than_the_machine_holds_are_refused():
    with pytest.raises(MemoryError, match=r"dense storage would take 16\.0 TB"):
        segments_for(10**9, 1000, (4,), np.float32)

"""The stores behind torch tensors."""

from puffer_ext.device.reader import TensorReader
from puffer_ext.device.segments import TensorSegments

__all__ = ["TensorReader", "TensorSegments"]

"""The stores behind torch tensors, and rings on a device."""

from puffer_ext.device.reader import TensorReader
from puffer_ext.device.segments import TensorSegments
from puffer_ext.device.storage.ring import on_device

__all__ = ["TensorReader", "TensorSegments", "on_device"]

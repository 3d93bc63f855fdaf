"""Decoding on a device, and stores that live there."""

from puffer_ext.device.reader import TensorReader
from puffer_ext.device.storage.placement import on_device

__all__ = ["TensorReader", "on_device"]

"""Bytes in, bytes out: records, chunks, second stages and the names of the methods."""

from puffer_ext.codec.compressors.libraries import has_isal
from puffer_ext.codec.delta.chunks import Packed
from puffer_ext.codec.methods import Method, parse_method
from puffer_ext.codec.runtime.jit import clock

__all__ = ["Method", "Packed", "clock", "has_isal", "parse_method"]

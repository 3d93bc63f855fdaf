"""Bytes in, bytes out: records, chunks, second stages and the names of the methods."""

from puffer_ext.codec.chunks import Packed
from puffer_ext.codec.compressors import has_isal
from puffer_ext.codec.jit import clock
from puffer_ext.codec.methods import Method, parse_method

__all__ = ["Method", "Packed", "clock", "has_isal", "parse_method"]

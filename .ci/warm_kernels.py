"""Compile every kernel into numba's cache, under the settings in the environment."""

import gc

import puffer_ext.store  # noqa: F401 (it imports all the kernels)
from puffer_ext.codec.runtime.jit import Kernel

for kernel in [value for value in gc.get_objects() if isinstance(value, Kernel)]:
    kernel._compile()

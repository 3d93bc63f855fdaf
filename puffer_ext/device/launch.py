"""Running the kernels: the same code serves CUDA and Triton's interpreter."""

import contextlib
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

_MODULES = {
    "index_records": "deltas",
    "decode_blocks": "deltas",
    "encode_tiles": "tiles",
    "decode_tiles": "tiles",
}
# Bits are counted by products that overflow on purpose, which TRITON_DEBUG would trap. The kernels
# have no floats to fuse, but Triton 3.9 warns unless it is told whether to.
_COMPILER_OPTIONS = {"sanitize_overflow": False, "enable_fp_fusion": False}


class KernelError(Exception):
    """The kernels cannot be used. The message says why."""


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def triton_is_foreign() -> bool:
    """Whether it is absent from a platform for which its makers have no build."""
    return sys.platform != "linux" and find_spec("triton") is None


@cache
def is_interpreted() -> bool:
    if triton_is_foreign():
        raise KernelError("the kernels need Triton, which is released for Linux only")
    try:
        triton = import_module("triton")
    except ImportError as error:
        raise KernelError(
            f"Triton cannot be imported ({error}); install it with `pip install triton`"
        ) from error
    if not hasattr(triton, "knobs"):
        raise KernelError(
            f"the kernels need Triton 3.4, which comes with torch 2.8, and not {triton.__version__}"
        )
    return triton.knobs.runtime.interpret


def require_kernels(device: torch.device) -> None:
    if not (device.type == "cuda" or (device.type == "cpu" and is_interpreted())):
        raise KernelError("the kernels need a CUDA device, or a CPU and TRITON_INTERPRET=1")


@cache
def _kernel(name: str) -> Any:
    return getattr(import_module(f"puffer_ext.device.kernels.{_MODULES[name]}"), name)


def launch(name: str, tasks: int, options: dict[str, int], *arguments: Any) -> None:
    """Queue a kernel on the current stream of its first argument's device."""
    device, programs = arguments[0].device, -(-tasks // options["TASKS"])
    require_kernels(device)
    try:
        # Triton launches on the current device, whichever one its arguments are on.
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            _kernel(name)[(programs,)](*arguments, **options, **_COMPILER_OPTIONS)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # from Triton, ptxas, the C compiler or the driver
        raise KernelError(
            f"Triton failed to compile or launch the kernels ({type(error).__name__}: {error})"
        ) from error

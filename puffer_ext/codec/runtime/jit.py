"""How kernels are compiled: on first use, without the GIL, and cached on disk."""

import os
import sys
import threading
import zlib
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import numba
from llvmlite import binding
from numba import types
from numba.core import event

from puffer_ext.codec.runtime.caching import compiled
from puffer_ext.errors import UsageError

config: Any = numba.config  # its settings are made at run time

INT = types.int64
BYTES = types.Array(types.uint8, 1, "C")
INPUT = types.Array(types.uint8, 1, "C", readonly=True)
INTS = types.Array(types.int64, 1, "C")

# Kernels allocate nothing, so they run without numba's reference counts, which are atomic and
# would cost more than coding a small row.
_OPTIONS: dict[str, Any] = {"nogil": True, "_nrt": False, "error_model": "numpy"}
_INNER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True}
_compiling = threading.RLock()
# Kernels are here, and import nothing else, so these hold every constant that they compile in.
_KERNEL_FOLDERS = "codec", "memory", "engines"


class _Pause(threading.local):
    seconds = 0.0


_paused = _Pause()


def clock() -> float:
    """Seconds, on a clock that stands still while this thread compiles or loads a kernel."""
    return perf_counter() - _paused.seconds


def table(dtype: types.Type) -> types.Array:
    return types.Array(dtype, 2, "C")


def _wants_wide_path() -> bool:
    choice = os.environ.get("PUFFER_EXT_SIMD") or "auto"
    if choice not in ("auto", "wide", "portable"):
        raise UsageError(f"PUFFER_EXT_SIMD is {choice!r}. Set it to auto, wide or portable.")
    if binding.llvm_version_info < (20,):  # it would abort the process at the first kernel
        if choice == "wide":
            raise UsageError(
                f"PUFFER_EXT_SIMD=wide needs numba 0.62 or later, and this is {numba.__version__}. "
                "Upgrade numba, or unset the variable."
            )
        return False
    if choice != "auto":
        return choice == "wide"
    return not config.CPU_NAME and bool(binding.get_host_cpu_features().get("avx512vbmi2"))


# Whether bytes are packed 64 at a time (compress and expand instructions) or 8 at a time (table
# shuffles). LLVM emulates the former where the CPU lacks them, so both can be tested anywhere.
WIDE = _wants_wide_path()


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return numba.njit(**_INNER_OPTIONS, forceinline=True)(function)


def out_of_line(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same for a large one that is called from several places."""
    return numba.njit(**_INNER_OPTIONS)(function)


class Kernel:
    """A function that Python calls, compiled for one signature when it is first needed."""

    def __init__(self, function: Callable[..., Any], signature: tuple[types.Type, ...]) -> None:
        self._function = function
        self._signature = signature
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self._compile())(*arguments)

    @cached_property
    def unchecked(self) -> Callable[..., Any]:
        """The same without numba's look at each argument's type, which takes longer than a small
        write. Every array must be contiguous and of its dtype. NUMBA_BOUNDSCHECK=1 checks that.
        """
        dispatcher: Any = self._compile()
        return dispatcher if config.BOUNDSCHECK else dispatcher.get_overload(self._signature)

    def _compile(self) -> Callable[..., Any]:
        began = perf_counter()
        with _compiling:
            if self._compiled is None:
                # numba names its cache files after the function and watches only that function's
                # own file. The suffix covers the code that is inlined into it, and the settings.
                self._function.__qualname__ = f"{self._function.__name__}_{_build_id()}"
                with event.install_listener("numba:compile", _NOTICE):
                    self._compiled = compiled(self._function, self._signature, _OPTIONS)
        _paused.seconds += perf_counter() - began
        return self._compiled


def kernel(*signature: types.Type) -> Callable[[Callable[..., Any]], Kernel]:
    return lambda function: Kernel(function, signature)


@cache
def _build_id() -> str:
    package = Path(__file__).parents[2]
    digest = zlib.crc32(f"{WIDE} {config.BOUNDSCHECK}".encode())
    for folder in _KERNEL_FOLDERS:
        for source in sorted(package.glob(f"{folder}/**/*.py")):
            digest = zlib.crc32(source.read_bytes(), digest)
    return f"{digest:08x}"


class _CompileNotice(event.Listener):
    said = False

    def on_start(self, _: event.Event) -> None:
        if not self.said and os.environ.get("RANK", "0") == "0":
            print(
                "puffer-ext: compiling kernels for this CPU; later runs load them from a cache.",
                file=sys.stderr,
                flush=True,
            )
        self.said = True

    def on_end(self, _: event.Event) -> None:
        pass


_NOTICE = _CompileNotice()

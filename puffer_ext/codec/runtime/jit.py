"""How kernels are compiled: on first use, without the GIL, and cached on disk."""

import os
import signal
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar

import numba
import numpy as np
from llvmlite import binding
from numba import types
from numba.core.registry import cpu_target

from puffer_ext.codec.runtime.caching import KernelFile
from puffer_ext.errors import UsageError
from puffer_ext.forking import cached_property, unforked

config: Any = numba.config  # its settings are made at run time

INT = types.int64
BYTES = types.Array(types.uint8, 1, "C")
INPUT = types.Array(types.uint8, 1, "C", readonly=True)
INTS = types.Array(types.int64, 1, "C")

# Kernels allocate nothing, so they run without numba's reference counts, which are atomic and
# would cost more than coding a small row.
_OPTIONS: dict[str, Any] = {"nogil": True, "_nrt": False, "error_model": "numpy"}
_INNER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True}
# Kernels are here, and import nothing else, so these hold every constant that they compile in.
_KERNEL_FOLDERS = "codec", "memory", "engines"
_PURPOSES = {
    "narrowing": "narrows numbers",
    "series": "codes episodes",
    "segments": "stores rollouts",
    "pixel": "codes images",
    "reader": "samples observations",
    "packing": "hands observations to a decoder",
}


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

    by_name: ClassVar[dict[str, "Kernel"]] = {}

    def __init__(self, function: Callable[..., Any], signature: tuple[types.Type, ...]) -> None:
        self._function, self._signature = function, signature
        self._compiled: Any = None
        self.before_compiling: Callable[[], None] | None = None  # which may fill the cache
        digest = zlib.crc32(str(signature).encode() + function.__code__.co_code)
        self.name = f"{function.__module__}.{function.__name__}-{digest:08x}"
        Kernel.by_name[self.name] = self

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self.compile())(*arguments)

    @cached_property
    def unchecked(self) -> Callable[..., Any]:
        """The same without numba's look at each argument's type, which takes longer than a small
        write. Every array must be contiguous and of its dtype. NUMBA_BOUNDSCHECK=1 checks that.
        """
        compiled = self.compile().get_overload(self._signature)

        def checked(*arguments: Any) -> Any:
            for argument, wanted in zip(arguments, self._signature, strict=True):
                given = numba.typeof(argument)
                if not cpu_target.typing_context.can_convert(given, types.unliteral(wanted)):
                    raise TypeError(f"{self.name} takes {wanted}, and was given {given}.")
            return compiled(*arguments)

        return checked if config.BOUNDSCHECK else compiled

    @property
    def is_cached(self) -> bool:
        return self._file().read() is not None

    def _file(self) -> KernelFile:
        return KernelFile(f"{self.name}-{_build_id()}")

    def compile(self, quietly: bool = False) -> Any:
        """Or load it from the cache."""
        if config.DISABLE_JIT:
            raise RuntimeError(
                "NUMBA_DISABLE_JIT is set, and puffer-ext's kernels cannot run as plain Python. "
                "Unset it."
            )
        began = perf_counter()
        with unforked, ExitStack() as turn:
            if self._compiled is None:
                if not self.is_cached and self.before_compiling:
                    self.before_compiling()
                if not self.is_cached:
                    if not quietly:
                        announce(f"one that {_purpose(self._function.__module__)}")
                    turn.enter_context(self._file().turn())
                with _ctrl_c_held_back():
                    self._compiled = self._dispatcher()
        _paused.seconds += perf_counter() - began
        return self._compiled

    def _dispatcher(self) -> Any:
        dispatcher: Any = numba.njit(**_OPTIONS)(self._function)
        dispatcher._cache = self._file()
        try:
            dispatcher.compile(self._signature)
        except (AttributeError, TypeError):  # a later numba may ask more of a cache
            dispatcher = numba.njit(**_OPTIONS)(self._function)
            dispatcher.compile(self._signature)
        dispatcher.disable_compile()
        return dispatcher


@contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """An exception in the middle of llvmlite's bookkeeping makes it free memory twice."""
    handler, pressed = signal.getsignal(signal.SIGINT), list[Any]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    try:
        signal.signal(signal.SIGINT, lambda *arguments: pressed.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            handler(*pressed[0])


def kernel(*signature: types.Type) -> Callable[[Callable[..., Any]], Kernel]:
    return lambda function: Kernel(function, signature)


def cpu_name() -> str:
    return _cpu()[1]


def _cpu() -> tuple[str, str, str]:
    """What numba compiles for: the system, the model and its features."""
    with unforked:
        return cpu_target.target_context.codegen().magic_tuple()


@cache
def _build_id() -> str:
    """Of all that a kernel's machine code depends on."""
    versions = (
        numba.__version__,
        np.__version__[0],
        sys.implementation.cache_tag,
        getattr(sys, "abiflags", ""),
    )
    digest = zlib.crc32(str((*_cpu(), *versions, WIDE, config.BOUNDSCHECK)).encode())
    for folder in _KERNEL_FOLDERS:
        for source in sorted(Path(__file__).parents[2].glob(f"{folder}/**/*.py")):
            digest = zlib.crc32(source.read_bytes(), digest)
    return f"{digest:08x}"


def _purpose(module: str) -> str:
    return next((text for part, text in _PURPOSES.items() if part in module), "stores observations")


def announce(kernels: str) -> None:
    """Say why the process is about to stand still."""
    if os.environ.get("RANK", "0") == "0" and sys.stderr is not None:
        message = f"compiling kernels for this CPU, once: {kernels}. See `puffer-ext compile`."
        with suppress(OSError):  # as when it is a file on a full disk
            print(f"puffer-ext: {message}", file=sys.stderr, flush=True)

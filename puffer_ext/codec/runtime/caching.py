"""Keeping compiled kernels on disk. numba's public cache serves wherever the quicker one cannot."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any], signature: Any, options: dict[str, Any]) -> Any:
    """A dispatcher for that one signature. A cache that fails only costs a compilation."""
    try:
        dispatcher = numba.njit(cache=True, **options)(function)
        with contextlib.suppress(ImportError, AttributeError, TypeError):
            _load_quickly(dispatcher, function)
        dispatcher.compile(signature)
    except Exception:  # no folder can be written, or a file is damaged, which can raise anything
        dispatcher = numba.njit(**options)(function)
        dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def _load_quickly(dispatcher: Any, function: Callable[..., Any]) -> None:
    """Load machine code without first importing all that numba can compile, which takes longer
    than everything else at start-up. Kernels call nothing that those imports provide.
    """
    from numba.core.caching import FunctionCache

    class QuickCache(FunctionCache):
        def load_overload(self, sig: Any, target_context: Any) -> Any:
            try:
                try:
                    return self._load_overload(sig, target_context)
                except (AttributeError, TypeError, OSError):  # it differs, or a file is in use
                    return super().load_overload(sig, target_context)
            except Exception:  # so that a damaged file is written anew
                with contextlib.suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, sig: Any, data: Any) -> None:
            with contextlib.suppress(Exception):  # as on a full disk. The next run compiles again.
                super().save_overload(sig, data)

    if type(dispatcher._cache) is FunctionCache:
        dispatcher._cache = QuickCache(function)

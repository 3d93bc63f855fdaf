"""Keeping a fork out of the middle of another thread's work, whose locks the child never gets."""

import functools
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

unforked = threading.RLock()
"""Hold it to import a module late, or to use numba. A fork waits for it."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=unforked.acquire, after_in_parent=unforked.release, after_in_child=unforked.release
    )

if TYPE_CHECKING or sys.version_info >= (3, 12):
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that all instances share in older Pythons."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))

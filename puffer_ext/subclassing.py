"""Where our classes stand among a user's bases: always directly on top of the stock class.

Our overrides do things that only stock's own code may see, such as showing it a space of no size so
that it allocates nothing. A class that was written for stock must therefore come before ours, even
in `class Mine(Ours, Theirs)`.
"""

from collections.abc import Callable
from functools import partial, wraps
from inspect import isfunction
from typing import Any

_OURS = ("puffer_ext", "sb3_bridge")
_STOCK = ("pufferlib", "stable_baselines3", "sb3_contrib")


def _is_from(cls: type, packages: tuple[str, ...]) -> bool:
    return cls.__module__.partition(".")[0] in packages


def written_for_stock(cls: type, stock: type, ours: type) -> list[type]:
    """Those of its bases that a user derived from `stock` and not from `ours`."""
    bases = (base for base in cls.__mro__ if issubclass(base, stock))
    return [base for base in bases if not (issubclass(base, ours) or _is_from(base, _STOCK))]


def put_users_first(cls: type, stock: type, ours: type, front: type | None = None) -> None:
    """Order the bases of a new subclass of `ours`: the user's classes, then ours, then stock's.

    `front`, if given, goes just before the first class that was written for stock.
    """
    if stock not in cls.__mro__:
        return
    order = [base for base in cls.__mro__[1 : cls.__mro__.index(stock) + 1] if base is not front]
    wanted = sorted(order, key=lambda base: _is_from(base, _OURS) + 2 * _is_from(base, _STOCK))
    theirs = written_for_stock(cls, stock, ours)
    if front and theirs and front not in cls.__mro__:
        wanted.insert(wanted.index(theirs[0]), front)
    elif wanted == order:
        return
    if wanted[0] is not cls.__bases__[0]:
        wanted.insert(0, _empty_class_like(cls))
    cls.__bases__ = (*wanted, *(base for base in cls.__bases__ if base not in wanted))


def guard_override(cls: Any, ours: type, name: str, guard: Callable[..., Any]) -> None:
    """Run a subclass's method inside `guard`, since it may be a copy that never calls ours."""
    method = getattr(cls, name)
    if method is getattr(ours, name) or not isfunction(method):
        return
    is_own = name in vars(cls)

    @wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = partial(method, self) if is_own else getattr(super(cls, self), name)
        return guard(self, partial(bound, *args, **kwargs))

    setattr(cls, name, guarded)


def _empty_class_like(cls: Any) -> type:
    """Python lets the first base change only for one whose instances are laid out alike."""
    root = cls
    while root.__base__.__dictoffset__:
        root = root.__base__
    return type(root.__name__, (root,), {"__module__": cls.__module__})

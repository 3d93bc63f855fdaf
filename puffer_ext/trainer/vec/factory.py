"""`make`: upstream's `vector.make`, for any env factory."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from puffer_ext.errors import UsageError, suggestion
from puffer_ext.trainer.config.values import CHOICES
from puffer_ext.trainer.upstream.library import pufferlib
from puffer_ext.trainer.vec.emulation import as_puffer_env, is_puffer_env
from puffer_ext.trainer.vec.native import Buffers
from puffer_ext.trainer.vec.sizes import check_count, serial_size, worker_sizes
from puffer_ext.trainer.vec.workers import Multiprocessing

Serial = pufferlib.vector.Serial
Factory = Callable[..., Any]


class _Creator:
    """Calls a user's factory with only what it takes, and adapts the env that it returns."""

    def __init__(self, factory: Factory, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not callable(factory):
            raise UsageError(
                f"Expected a function that makes an env, not {type(factory).__name__}. "
                "Pass `make_env` itself, not `make_env()`."
            )
        self._factory, self._args, self._kwargs = factory, args, kwargs
        self._makes_puffer_envs: bool | None = None

    def __call__(self, buf: Buffers | None = None, seed: int | None = None) -> Any:
        env = self._factory(*self._args, **{**self._extras(buf, seed), **self._kwargs})
        self._makes_puffer_envs = is_puffer_env(env)
        return as_puffer_env(env, buf)

    def _extras(self, buf: Buffers | None, seed: int | None) -> dict[str, Any]:
        try:
            parameters = list(inspect.signature(self._factory).parameters.values())
        except ValueError:  # built in C
            return {}
        offered = {"buf": buf, "seed": seed or 0}
        named = [p for p in parameters[len(self._args) :] if p.name in offered]
        if buf is None:  # the driver env, which upstream builds with the factory's defaults
            return {p.name: offered[p.name] for p in named if p.default is p.empty}
        # **kwargs usually goes on to the env's constructor, where only Puffer envs expect these.
        if len(named) < len(offered) and any(p.kind is p.VAR_KEYWORD for p in parameters):
            if self._makes_puffer_envs is None:
                self().close()
            if self._makes_puffer_envs:
                return offered
        return {p.name: offered[p.name] for p in named}


def makes_native_envs(factory: Factory, keywords: dict[str, Any]) -> bool:
    """A class tells by itself. A function has to make one env."""
    if isinstance(factory, type):
        return issubclass(factory, pufferlib.PufferEnv)
    with closing(_Creator(factory, (), keywords)()) as env:
        return isinstance(env, pufferlib.PufferEnv)


def make(
    env_creator_or_creators: Factory | Sequence[Factory],
    env_args: Sequence[Any] | None = None,
    env_kwargs: Any = None,
    backend: Any = None,
    num_envs: int = 1,
    seed: int = 0,
    *,
    num_workers: int | str | None = None,
    batch_size: int | str | None = None,
    zero_copy: bool = True,
    overwork: bool = False,
) -> Any:
    """Vectorize an env, as `pufferlib.vector.make` does.

    Observations may be any nesting of Dict, Tuple, Box, Discrete, MultiDiscrete and MultiBinary. A
    nested one reaches the policy as a flat row, which `pufferlib.pytorch.nativize_tensor` unpacks.
    Actions may be Discrete, a one-dimensional MultiDiscrete or Box, or a Dict or Tuple of Discrete.
    PettingZoo agents must share their spaces, and may leave early.

    Args:
        env_creator_or_creators: A factory, or a list with one for each env. It returns a Gymnasium
            env, a PettingZoo parallel env or a `PufferEnv`, and is given `buf` and `seed` only if
            it takes them.
        env_args: The factory's arguments, or a list of them for a list of factories.
        env_kwargs: Its keyword arguments, likewise.
        backend: `Serial`, `Multiprocessing`, or the name of one. With None, one native env runs by
            itself and all else runs Serial.
        num_envs: The copies of the env.
        seed: The first copy's seed.
        num_workers: The worker processes. By default they fit the cores.
        batch_size: The envs that step together. By default "all" do, and "auto" means half.
        zero_copy: Whether a batch is always made of neighbouring workers, which saves a copy.
        overwork: Whether there may be more workers than cores.

    Returns:
        The vectorized env. Those that are not native add `episode_return`, averaged over their
        agents, and `episode_length` to each episode's last info.

    Raises:
        UsageError: The sizes do not divide, or a space is not served. An env for the older Gym
            raises it at its first reset or step.
    """
    num_envs = check_count("num_envs", num_envs)
    creators = _creators(env_creator_or_creators, env_args, env_kwargs, num_envs)
    backend = _backend(backend)
    if backend in (None, pufferlib.PufferEnv):
        env = creators[0]()
        if isinstance(env, pufferlib.PufferEnv) and num_envs == 1:
            env.agents_per_batch = env.num_agents  # PuffeRL reads this; PufferEnv misspells it
            return env
        env.close()
        if backend is not None:
            raise UsageError(
                "The PufferEnv backend runs one native env. For other envs, or for vec.num_envs "
                "above 1, use Serial or Multiprocessing."
            )
        backend = Serial

    unbound: tuple[list[Any], ...] = (creators, [()] * num_envs, [{}] * num_envs)
    if backend is Serial:
        return Serial(*unbound, serial_size(num_envs, batch_size), seed=seed)
    workers, batch = worker_sizes(num_envs, num_workers, batch_size, overwork)
    # The count is already checked, and an "auto" one may pass the cores if the batch needs that.
    options = {"batch_size": batch, "zero_copy": zero_copy, "overwork": True, "seed": seed}
    return backend(*unbound, num_envs, num_workers=workers, **options)


def _backend(backend: Any) -> Any:
    if isinstance(backend, str):
        names = CHOICES["vec.backend"]
        if backend not in names:
            raise UsageError(
                f"vec.backend {backend!r} is none of {', '.join(names)}."
                f"{suggestion(backend, names)}"
            )
        backend = getattr(pufferlib.vector, backend)
    return Multiprocessing if backend is pufferlib.vector.Multiprocessing else backend


def _creators(factories: Any, args: Any, kwargs: Any, num_envs: int) -> list[_Creator]:
    if not isinstance(factories, list | tuple):
        return [_Creator(factories, args or (), kwargs or {})] * num_envs
    args, kwargs = args or [()] * num_envs, kwargs or [{}] * num_envs
    if isinstance(kwargs, dict) or not len(factories) == len(args) == len(kwargs) == num_envs:
        raise UsageError(
            f"With num_envs={num_envs}, a list of factories needs {num_envs} entries, and so do "
            f"the lists env_args and env_kwargs; got {len(factories)}, {len(args)}, {len(kwargs)}."
        )
    return [_Creator(*entry) for entry in zip(factories, args, kwargs, strict=True)]

"""Finding the classes and functions that a config names, and checking its keys against them."""

import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import partial, reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from puffer_ext.errors import UsageError, suggestion
from puffer_ext.trainer.config.flags import flag
from puffer_ext.trainer.upstream.library import PACKAGE_DIR, import_quietly


def code_folders(args: Mapping[str, Any]) -> list[Path]:
    """Where the user's modules may lie: beside the config, here, or where the run found them."""
    beside = [Path(args["config"]).parent] if args.get("config") else []
    return [
        *beside,
        Path.cwd(),
        *(Path(folder).absolute() for folder in args.get("code_folders") or ()),
    ]


def import_named(args: Mapping[str, Any], key: str) -> Callable[..., Any]:
    """Return what `args[key]` names as module:attribute. From Python it may be the thing itself."""
    spec = args[key]
    if callable(spec):
        return spec
    module_name, _, attribute = str(spec).partition(":")
    if "<" in attribute or (module_name == "__main__" and not _in_script(attribute)):
        raise UsageError(
            f"{key} {spec!r} was defined inside a script or a function, where it cannot be "
            f"imported. Move it to a module, and give `--{key.replace('_', '-')} module:attribute`."
        )
    if not all(part.isidentifier() for part in f"{module_name}.{attribute}".split(".")):
        raise UsageError(f"{key} {spec!r} must be written module:attribute, like my_env:make_env.")
    refuse_standard_library(module_name, key, spec)
    folders = code_folders(args)
    sys.path.extend(str(folder) for folder in folders if str(folder) not in sys.path)
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # an import inside the user's module, which its traceback locates
        nearby = [found.name for found in pkgutil.iter_modules(map(str, folders))]
        hint = suggestion(module_name, nearby)
        raise UsageError(
            f"{key} {spec!r}: no module {module_name!r} is installed, beside the config or in the "
            f"working directory.{hint} Name its folder with --code-folders, or give another "
            f"{flag(key)}."
        ) from None
    return find_attribute(module, attribute, key)


def _in_script(attribute: str) -> bool:
    return hasattr(sys.modules["__main__"], attribute.partition(".")[0])


def find_attribute(module: Any, attribute: str, key: str) -> Callable[..., Any]:
    found = reduce(lambda owner, name: getattr(owner, name, None), attribute.split("."), module)
    if not callable(found):
        raise UsageError(
            f"{key}: {module.__name__} has no class or function {attribute!r}."
            f"{suggestion(attribute, dir(module))}"
        )
    function = found.func if isinstance(found, partial) else found
    home = getattr(function, "__module__", None) or "builtins"
    refuse_standard_library(home, key, f"{module.__name__}:{attribute}")
    return found


def refuse_standard_library(module: str, key: str, spec: object) -> None:
    """No env, policy or trainer lies there, and a stranger's run could name `os:system`."""
    if module.partition(".")[0] in sys.stdlib_module_names:
        raise UsageError(
            f"{key} {spec!r} is part of Python's standard library, which puffer-ext never calls "
            f"for a config or a run. Give your own {flag(key)}."
        )


def import_package(package: str) -> Any:
    """Return PufferLib's module for a family of envs, such as "ocean" or "atari"."""
    if package == "ocean":
        return import_quietly("pufferlib.ocean")
    known = [path.name for path in (PACKAGE_DIR / "environments").iterdir() if path.is_dir()]
    if package not in known:
        raise UsageError(
            f"PufferLib has no env package {package!r}.{suggestion(package, ['ocean', *known])} "
            "For an env of your own, set env_factory."
        )
    return import_quietly(f"pufferlib.environments.{package}")


def checked_keywords(
    function: Callable[..., Any], section: str, keywords: dict[str, Any], positional: int = 0
) -> dict[str, Any]:
    """Return a config section as keyword arguments for `function`, in its letter case.

    `positional` arguments come before them. `buf` and `seed` are the backend's to give.
    """
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # built in C
        return keywords
    title = getattr(function, "__name__", None) or getattr(function, "func", function)
    title = getattr(title, "__name__", title)
    kinds = {parameter.kind for parameter in parameters}
    if len(parameters) < positional and inspect.Parameter.VAR_POSITIONAL not in kinds:
        first = "env" if positional == 1 else "env, policy"
        raise UsageError(
            f"{title} is called as {title}({first}, **[{section}]); make it take that."
        )
    named = [p for p in parameters[positional:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [parameter.name for parameter in named]
    by_lower_case = {name.lower(): name for name in names}

    checked = {}
    for key, value in keywords.items():
        name = key if key in names else by_lower_case.get(key.lower(), key)
        if name not in names:
            problem = f"{title} has no argument {key!r} ({section}.{key} in the config)."
            if inspect.Parameter.VAR_KEYWORD not in kinds:
                hint = suggestion(key, names) or f" It takes: {', '.join(names) or 'none'}."
                raise UsageError(problem + hint)
            if near := get_close_matches(key, names, n=1, cutoff=0.88):
                warnings.warn(f"{problem} Did you mean {near[0]!r}?", stacklevel=2)
        checked[name] = value
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in {*checked, "buf", "seed"}:
            raise UsageError(f"{title} needs {parameter.name!r}: set it under [{section}].")
    return checked

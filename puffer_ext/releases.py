"""All that differs between PufferLib's releases. This module does not import it.

The 3.0 git branch still calls itself 3.0.0, so it is known by what its code asks for.
"""

import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any


def refusal(version: str) -> str | None:
    """Say why that release cannot serve, if its number alone tells."""
    if (major := re.match(r"\d+", version)) is None or int(major[0]) == 3:
        return None
    if int(major[0]) < 3:
        return f"PufferLib {version} is installed, which is older than its PuffeRL trainer"
    return (
        f"PufferLib {version} is installed. From 4.0 on its trainer is native CUDA code, which "
        "keeps its own observations and has no PuffeRL class to extend"
    )


def heavyball_for(trainer_source: str) -> str:
    """The releases whose Muon that trainer can use. 3.0.0 trains to NaN with heavyball 2, the
    branch passes an argument that 1 refuses, and 3 has renamed the class.
    """
    return (
        "heavyball>=2.1.1,<3" if "heavyball_momentum" in trainer_source else "heavyball>=1.7.2,<2"
    )


def logger_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """The branch's online loggers read one more setting."""
    return {"no_model_upload": False, **args}


def close_logger(logger: Any, model_path: str | None) -> None:
    """The branch's loggers are also told whether a sweep cut the run short, which ours never do."""
    asks = "early_stop" in inspect.signature(logger.close).parameters
    logger.close(model_path, **({"early_stop": False} if asks else {}))


def sweep_arguments(
    args: Mapping[str, Any], installed: Iterable[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a method's options and keywords. Each release reads the options that its own
    default.ini has, whose names are `installed`, and refuses any other.
    """
    config = args["sweep"]
    keys = [name.removeprefix("sweep.") for name in installed if name.startswith("sweep.")]
    options = {key: config[key] for key in keys if key in config and key != "sweep_only"}
    is_limited = config["method"] == "Protein" and "max_suggestion_cost" not in options
    return options, {key: args[key] for key in ["max_suggestion_cost"] * is_limited}


def swept_by_upstream(config: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """The branch's configs may narrow a sweep with `sweep_only`, which lists parts of keys."""
    parts = str(config.get("sweep_only") or "").replace(",", " ").split()
    return [name for name in names if any(part in name.partition(".")[2] for part in parts)]

"""`puffer-ext probe ENV`: what would compression save and cost here?"""

import argparse
import importlib
import io
import json
import re
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from typing import Any

from puffer_ext.cli.parser import Parser
from puffer_ext.cli.probing import report
from puffer_ext.cli.probing.samples import Sample
from puffer_ext.codec import Method, parse_method
from puffer_ext.errors import UsageError, suggestion
from puffer_ext.files.progress import progress
from puffer_ext.tables import say

_REPLAY_SIZE = 1_000_000
_MOST_TRANSITIONS = 10**12
_MOST_FRAMES = 64
_OWN_ENV_FLAG = re.compile(r"--(config|env[-_]factory|package)(=|$)")


def main(argv: list[str]) -> int:
    options, flags = _parser().parse_known_args(argv)
    methods = _methods(options.methods)
    # Whatever the env prints is kept apart from the report.
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sample = _capture(options, flags)
    if not sample.dense_bytes:
        raise UsageError(f"{options.env!r} has empty observations, so there is nothing to store.")
    with progress("Measuring", len(methods), " methods") as bar:
        results = []
        for method in methods:
            results.append(sample.measure(method))
            bar.update()
    found = report.build(options.env, sample, results)
    say(json.dumps(found, indent=2) if options.json else report.render(found, sample))
    return 0 if all(result["exact"] for result in results) else 1


def _parser() -> Parser:
    parser = Parser(
        prog="puffer-ext probe",
        description="Try each compression method on an env's real observations, and predict the "
        "memory that they would take.",
        epilog="For a PufferLib env, --config and the flags of `train` apply too. The JSON has "
        "version (1), env, storage (rollout or replay), sampled and size (the steps measured and "
        "predicted for), dense_bytes, helps, verdict and methods. Each method has method, ratio, "
        "predicted_bytes, writes_per_second, reads_per_second and exact. If a byte did not come "
        "back, the exit status is 1.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "env", metavar="ENV", help="a PufferLib env (puffer_breakout) or Gymnasium id (ALE/Pong-v5)"
    )
    parser.add_argument(
        "--methods",
        default="auto,delta,lz4-block,zstd1",
        metavar="A,B",
        help="the methods to compare with none [%(default)s]",
    )
    parser.add_argument(
        "--replay-size",
        type=lambda text: _count(text, _MOST_TRANSITIONS),
        metavar="N",
        help=f"predict for a replay buffer of N transitions [{_REPLAY_SIZE} for a Gymnasium id; "
        "the configured batch for a PufferLib env]",
    )
    parser.add_argument(
        "--frame-stack",
        type=lambda text: _count(text, _MOST_FRAMES),
        metavar="N",
        help="for a Gymnasium id, stack N frames [4 for Atari, else 1]",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    return parser


def _count(text: str, most: int) -> int:
    try:
        if 1 <= (value := float(text)) <= most and value.is_integer():
            return int(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most:_}")


def _methods(names: str) -> list[Method]:
    methods = list(dict.fromkeys(map(parse_method, ["none", *names.split(",")])))
    if len(methods) == 1:
        raise UsageError("--methods needs a method to compare with none, such as auto.")
    return methods


def _capture(options: argparse.Namespace, flags: list[str]) -> Sample:
    name = options.env
    if name.startswith("puffer_") or any(map(_OWN_ENV_FLAG.match, flags)):
        return _capture_pufferlib(options, flags)

    gymnasium_envs = _import_quietly("puffer_ext.cli.probing.gymnasium_envs")
    if ":" in name:
        module, _, name = name.partition(":")
        _pufferlib_names()  # so that PufferLib, which the module may import, has no side effects
        name = gymnasium_envs.import_named(module, name)
    ids = gymnasium_envs.registered()
    if name in ids:
        if flags:
            raise UsageError(f"{flags[0]!r} does not apply to a Gymnasium id. See --help.")
        size = options.replay_size or _REPLAY_SIZE
        return gymnasium_envs.capture(ids[name], options.frame_stack, size)

    others = _pufferlib_names()
    if options.env in others:
        return _capture_pufferlib(options, flags)
    atari = "" if find_spec("ale_py") else " Atari games need the `atari` extra."
    raise UsageError(
        f"Unknown env {name!r}.{suggestion(name, [*ids.values(), *others])}{atari} "
        "Write your own as module:Name, where Name is a class, a factory or a registered id."
    )


def _capture_pufferlib(options: argparse.Namespace, flags: list[str]) -> Sample:
    if options.frame_stack:
        raise UsageError(
            "--frame-stack is for Gymnasium ids. PufferLib's Atari has --env.framestack."
        )
    from puffer_ext.cli.probing import pufferlib_envs

    return pufferlib_envs.capture(options.env, flags, options.replay_size)


def _pufferlib_names() -> list[str]:
    try:
        return list(_import_quietly("puffer_ext.trainer.config.files").upstream_envs())
    except ImportError:
        return []


def _import_quietly(module: str) -> Any:
    """Import a module without the notices that gym, gymnasium's plug-ins and pynvml print."""
    with redirect_stderr(io.StringIO()):
        return importlib.import_module(module)

"""`sweep`: train again and again on suggested settings, and keep every result in a local file."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from puffer_ext.errors import UsageError, suggestion
from puffer_ext.trainer.config.files import upstream_settings
from puffer_ext.trainer.config.loading import load_config
from puffer_ext.trainer.envs import seed_everything
from puffer_ext.trainer.policies import check_device
from puffer_ext.trainer.run import Logs
from puffer_ext.trainer.sweep.search import Search, Values
from puffer_ext.trainer.sweep.trial import TrialError, run_trial

RESULTS_VERSION = 1

_STEPS = "train.total_timesteps"
_SAME_FAILURES_TO_GIVE_UP = 3

Result = dict[str, Any]


def sweep(args: dict[str, Any] | None = None, env_name: str | None = None) -> list[Result]:
    """Run `args["max_runs"]` trials and return their results. `args` is not changed."""
    if isinstance(args, str):  # the order that train and eval take
        args, env_name = env_name, args
    env_name = env_name or (args or {}).get("train", {}).get("env")
    if env_name is None:
        raise UsageError('Name the env to sweep, as in sweep(args, env_name="puffer_breakout").')
    args = args or load_config(env_name)
    if args.get("resume"):
        raise UsageError("--resume is for train: each trial of a sweep is a new run.")
    check_device(args["train"]["device"])
    seed_everything(args["train"]["seed"])
    search = Search(args)

    folder = Path(args["train"]["data_dir"]).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"sweep-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.jsonl"
    print(f"Sweeping {', '.join(search.ranges)}. Results go to {path}", flush=True)
    results: list[Result] = []
    with path.open("a", encoding="utf-8") as file:
        while len(results) < args["max_runs"] and not _is_hopeless(results):
            trial = {"version": RESULTS_VERSION, "env": env_name, "trial": len(results) + 1}
            results.append(result := trial | _try(env_name, args, search))
            print(json.dumps(result), file=file, flush=True)
            print(_describe(result), flush=True)

    scored = [result for result in results if result["error"] is None]
    if not scored:
        raise UsageError(f"All {len(results)} trials failed. The last: {results[-1]['error']}")
    print(f"Best: {_describe(max(scored, key=lambda result: search.sign * result['score']))}")
    return results


def _is_hopeless(results: list[Result]) -> bool:
    """Tell whether every trial so far has failed alike, so that the swept values are not why."""
    errors = {result["error"] for result in results}
    return len(results) >= _SAME_FAILURES_TO_GIVE_UP and len(errors) == 1 and None not in errors


def _try(env_name: str, args: dict[str, Any], search: Search) -> Result:
    values, trial_args = search.suggest(), dict(args)
    general = upstream_settings()
    for name in values:
        section, key = name.split(".")
        if type(general.get(name)) is int or general.get(name) == "auto":
            values[name] = round(values[name])
        trial_args[section] = {**trial_args.get(section, {}), key: values[name]}

    start = time.monotonic()
    metric = args["sweep"]["metric"]
    score = error = None
    try:
        metric, curve = _curve(run_trial(env_name, trial_args), metric)
    except TrialError as failure:
        error = str(failure)
        search.observe_failure(values, time.monotonic() - start)
    else:
        score = curve[-1][0]
        _observe(search, values, curve, args["sweep"]["downsample"])
    seconds = round(time.monotonic() - start, 3)
    return {"metric": metric, "score": score, "error": error, "seconds": seconds, "values": values}


def _curve(logs: Logs, metric: str) -> tuple[str, list[tuple[float, float, float]]]:
    """Return the metric that was found, and its (score, seconds, steps) through the run."""
    prefix = "environment/"
    logged = {key.removeprefix(prefix) for entry in logs for key in entry if key.startswith(prefix)}
    metric = metric.removeprefix(prefix)
    if metric == "score" and metric not in logged:
        metric = "episode_return"
    if metric not in logged:
        raise TrialError(
            f"The env never reported sweep.metric {metric!r}; it reported "
            f"{', '.join(sorted(logged)) or 'nothing'}.{suggestion(metric, logged)}"
        )
    key = prefix + metric
    curve = [(log[key], log["uptime"], log["agent_steps"]) for log in logs if key in log]
    if not all(math.isfinite(score) for score, _, _ in curve):
        raise TrialError(f"{metric} was not finite.")
    return metric, curve


def _observe(search: Search, values: Values, curve: list[Any], points: int) -> None:
    """Report the final score, and earlier ones as shorter runs when the length is being swept."""
    *earlier, (score, seconds, _) = curve
    if _STEPS in values and earlier and points:
        for part in np.array_split(np.array(earlier), min(points, len(earlier))):
            score_then, seconds_then, steps = part.mean(axis=0)
            search.observe({**values, _STEPS: steps}, score_then, seconds_then)
    search.observe(values, score, seconds)


def _describe(result: Result) -> str:
    flags = " ".join(f"--{k.replace('_', '-')} {v}" for k, v in result["values"].items())
    if result["error"] is not None:
        return f"Trial {result['trial']} failed with {flags}\n  {result['error']}"
    return f"Trial {result['trial']}: {result['metric']} {result['score']:.6g} with {flags}"

"""`sweep`: train again and again on suggested settings, and keep every result in a local file."""

import math
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from puffer_ext.errors import UsageError, suggestion
from puffer_ext.runs.masking import scrubbed
from puffer_ext.runs.names import CONFIG_NAME, SCORE_NAMES, STATE_NAME
from puffer_ext.tables import say, table
from puffer_ext.trainer import jsonl
from puffer_ext.trainer.config.files import upstream_settings
from puffer_ext.trainer.config.loading import load_settings
from puffer_ext.trainer.config.remembered import Remembered
from puffer_ext.trainer.config.unstored import require_given
from puffer_ext.trainer.envs import MAX_SEED, seed_everything
from puffer_ext.trainer.policies import check_device
from puffer_ext.trainer.run import Logs, find_trainer_class, with_trainer_class
from puffer_ext.trainer.sweep import results as sweep_files
from puffer_ext.trainer.sweep.results import Result
from puffer_ext.trainer.sweep.search import Search, Values
from puffer_ext.trainer.sweep.trial import TrialError, run_trial

_STEPS = "train.total_timesteps"
_SAME_FAILURES_TO_GIVE_UP = 3


def sweep(
    args: dict[str, Any] | None = None,
    env_name: str | None = None,
    trainer_class: type | None = None,
) -> list[Result]:
    """Train on suggested settings until there are `args["max_runs"]` trials.

    Args:
        args: The settings. Delete a range from `args["sweep"]` to hold it fixed. They are not
            changed.
        env_name: The env, if not the one in `args`.
        trainer_class: Your subclass of `PuffeRL`.

    Returns:
        Each trial's line of the results file.

    Raises:
        UsageError: A range cannot work, or every trial failed.
    """
    if isinstance(args, str):  # the order that train and eval take
        args, env_name = env_name, args
    env_name = env_name or (args or {}).get("train", {}).get("env")
    if env_name is None:
        raise UsageError('Name the env to sweep, as in sweep(args, env_name="puffer_breakout").')
    args = with_trainer_class(args or load_settings("sweep", env_name, tuned=True), trainer_class)
    require_given(args)
    if args.get("run_name") is not None:
        raise UsageError(
            "A sweep names its trials' folders, so --run-name would be ignored. "
            "To keep a sweep apart, give it a --train.data-dir."
        )
    check_device(args["train"]["device"])
    find_trainer_class(args)
    seed_everything(args["train"]["seed"])
    search = Search(args)
    path, results = _open(env_name, args, search)

    say(f"Sweeping {', '.join(search.ranges)}. Results go to {path}")
    earlier = len(results)
    try:
        while len(results) < args["max_runs"] and not _is_hopeless(results, earlier):
            number = max((result["trial"] for result in results), default=0) + 1
            trial = {"version": sweep_files.VERSION, "env": env_name, "trial": number}
            result = trial | _try(env_name, args, search, sweep_files.trial_folder(path, number))
            jsonl.append(path, result)
            results.append(result)
            _observe(search, result)
            say(_describe(result))
    except (KeyboardInterrupt, SystemExit):
        say(f"To go on, use: sweep --resume {shlex.quote(str(path))}", file=sys.stderr)
        raise

    scored = [result for result in results if result["error"] is None]
    if not scored:
        raise UsageError(f"All {len(results)} trials failed. The last: {results[-1]['error']}")
    scored.sort(key=lambda result: -search.sign * result["score"])
    say(f"Best: {_describe(scored[0])}")
    if (config := Path(scored[0].get("run_dir") or path, CONFIG_NAME)).is_file():
        say(f"  To repeat it: puffer-ext train --config {shlex.quote(str(config))}")
    say(_ranking(scored, [result for result in results if result["error"] is not None]))
    return results


def _open(env_name: str, args: dict[str, Any], search: Search) -> tuple[Path, list[Result]]:
    """Return the results file and the trials in it, which the search is told of."""
    data_dir = args["train"]["data_dir"]
    if not args.get("resume"):
        path, results = sweep_files.new_path(data_dir), []
    else:
        path = sweep_files.find(args["resume"], data_dir, env_name)
        results = sweep_files.read(path)
        if (swept := sweep_files.recall(path).env) != env_name:
            raise UsageError(f"{path} is a sweep of {swept}, not {env_name}. Name that env.")
    for result in results:
        if new := sorted(search.ranges.keys() - result["values"].keys()):
            raise UsageError(
                f"The trials in {path} did not vary {', '.join(new)}. Give the settings that the "
                "sweep began with, or start a new one."
            )
        _observe(search, result)
    if results:  # the same seed would suggest the first trials again
        seed_everything((args["train"]["seed"] + len(results) * 100_003) % MAX_SEED)
    sweep_files.begin(path, env_name, args)
    return path, results


def _is_hopeless(results: list[Result], earlier: int) -> bool:
    """Tell whether every trial so far has failed alike, so that the swept values are not why."""
    errors = {result["error"] for result in results}
    tried = len(results) - earlier  # the user may have mended the cause before resuming
    return tried >= _SAME_FAILURES_TO_GIVE_UP and len(errors) == 1 and None not in errors


def _next_values(search: Search, run_dir: Path) -> tuple[Values, Path | None]:
    """Return a trial's values, and its checkpoint if it is one that was interrupted."""
    if (run_dir / STATE_NAME).is_file():
        stored = Remembered.of_run(run_dir).values
        if stored.keys() >= search.ranges.keys():
            return {name: stored[name] for name in search.ranges}, run_dir
    values, general = search.suggest(), upstream_settings()
    for name in values:
        if type(general.get(name)) is int or general.get(name) == "auto":
            values[name] = round(values[name])
    return values, None


def _try(env_name: str, args: dict[str, Any], search: Search, run_dir: Path) -> Result:
    values, resume = _next_values(search, run_dir)
    trial_args: dict[str, Any] = args | {"resume": resume, "run_dir": run_dir}
    if resume:
        trial_args |= {"load_model_path": None, "load_id": None}
    for name, value in values.items():
        section, key = name.split(".")
        trial_args[section] = {**trial_args.get(section, {}), key: value}

    start = time.monotonic()
    metric, error = args["sweep"]["metric"], None
    curve: list[tuple[float, float, float]] = []
    try:
        metric, curve = _curve(run_trial(env_name, trial_args), metric)
    except TrialError as failure:
        error = scrubbed(str(failure), args)
    return {
        "metric": metric,
        "score": curve[-1][0] if curve else None,
        "error": error,
        "seconds": round(time.monotonic() - start, 3),
        "values": values,
        "run_dir": str(run_dir) if run_dir.is_dir() else None,
        "curve": _thinned(curve, args["sweep"]["downsample"]),
    }


def _curve(logs: Logs, metric: str) -> tuple[str, list[tuple[float, float, float]]]:
    """Return the metric that was found, and its (score, seconds, steps) through the run."""
    prefix = "environment/"
    logged = {key.removeprefix(prefix) for entry in logs for key in entry if key.startswith(prefix)}
    metric = metric.removeprefix(prefix)
    if metric == SCORE_NAMES[0] and metric not in logged:
        metric = SCORE_NAMES[1]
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


def _thinned(curve: list[Any], points: int) -> list[list[float]]:
    """Return the last point, after up to `points` averages of those before it."""
    count = min(points, len(curve) - 1)
    parts = np.array_split(np.array(curve[:-1]), count) if count > 0 else []
    return [part.mean(axis=0).tolist() for part in parts] + [list(last) for last in curve[-1:]]


def _observe(search: Search, result: Result) -> None:
    """Report the final score, and earlier ones as shorter runs when the length is being swept."""
    values = result["values"]
    if result["error"] is not None:
        search.observe_failure(values, result["seconds"])
        return
    *earlier, (score, seconds, _) = result.get("curve") or [(result["score"], result["seconds"], 0)]
    for score_then, seconds_then, steps in earlier if _STEPS in values else ():
        search.observe({**values, _STEPS: steps}, score_then, seconds_then)
    search.observe(values, score, seconds)


def _describe(result: Result) -> str:
    flags = " ".join(f"--{k.replace('_', '-')} {v}" for k, v in result["values"].items())
    if result["error"] is not None:
        return f"Trial {result['trial']} failed with {flags}\n  {result['error']}"
    folder = f"\n  Run folder: {result['run_dir']}" if result.get("run_dir") else ""
    return f"Trial {result['trial']}: {result['metric']} {result['score']:.6g} with {flags}{folder}"


def _ranking(scored: list[Result], failed: list[Result]) -> str:
    varied = list(scored[0]["values"])
    rows = [
        [
            "-" if result["error"] else str(rank),
            str(result["trial"]),
            "failed" if result["error"] else f"{result['score']:.6g}",
            f"{result['seconds']:.0f}",
            result.get("run_dir") or "-",
            *(f"{result['values'].get(name, math.nan):.4g}" for name in varied),
        ]
        for rank, result in enumerate([*scored, *failed], start=1)
    ]
    return table(["rank", "trial", scored[0]["metric"], "seconds", "folder", *varied], rows)

"""Upstream's sweep methods behind one checked interface, with their blind spots covered."""

import io
import math
from contextlib import redirect_stdout
from typing import Any

from puffer_ext.errors import UsageError, suggestion
from puffer_ext.releases import sweep_arguments, swept_by_upstream
from puffer_ext.trainer.config.files import upstream_settings
from puffer_ext.trainer.config.values import (
    CHOICES,
    RANGE_KEYS,
    RUN_SECTIONS,
    listed_names,
)
from puffer_ext.trainer.upstream.library import pufferlib

Values = dict[str, Any]  # by dotted name, as in "train.gamma"


class Search:
    """Suggests values for the settings that have a `[sweep.SECTION.KEY]` range."""

    def __init__(self, args: dict[str, Any]) -> None:
        config = args["sweep"]
        self.ranges = {
            f"{section}.{key}": _checked_range(f"{section}.{key}", bounds)
            for section in RUN_SECTIONS
            for key, bounds in config.get(section, {}).items()
            if isinstance(bounds, dict)
        }
        if only := listed_names(config.get("only")) or swept_by_upstream(config, self.ranges):
            if rangeless := [name for name in only if name not in self.ranges]:
                raise UsageError(
                    f"sweep.only names {rangeless[0]!r}, which is not being swept. Give it a range "
                    f"under [sweep.{rangeless[0]}].{suggestion(rangeless[0], self.ranges)}"
                )
            self.ranges = {name: self.ranges[name] for name in only}
        if not self.ranges:
            raise UsageError("There is nothing to sweep. Add a [sweep.SECTION.KEY] range.")
        for key in ("method", "goal"):
            if config[key] not in (choices := CHOICES[f"sweep.{key}"]):
                raise UsageError(f"sweep.{key} {config[key]!r} is none of {', '.join(choices)}.")
        # Upstream's Pareto front takes higher for better whatever the goal, so turn the scores.
        self.sign = 1 if config["goal"] == "maximize" else -1
        options, keywords = sweep_arguments(args, upstream_settings())
        with redirect_stdout(io.StringIO()):
            self._method = getattr(pufferlib.sweep, config["method"])(
                _respelt(self.ranges, ".", "/") | options | {"goal": "maximize"}, **keywords
            )
        self._worst: float | None = None
        self._failed = False

    def suggest(self) -> Values:
        if self._failed and self._worst is None:  # the method would offer the same values again
            space = self._method.hyperparameters
            values = space.to_dict(space.sample(1)[0], {})
        else:
            values = self._method.suggest({})[0]
        values = _respelt(values, "/", ".")
        return {name: v if isinstance(v, int) else float(v) for name, v in values.items()}

    def observe(self, values: Values, score: float, seconds: float) -> None:
        score *= self.sign
        self._worst = score if self._worst is None else min(self._worst, score)
        self._method.observe(_respelt(values, ".", "/"), score, seconds)

    def observe_failure(self, values: Values, seconds: float) -> None:
        """The methods ignore their `is_failure`, so a failure counts as the worst score seen."""
        self._failed = True
        if self._worst is not None:
            self._method.observe(_respelt(values, ".", "/"), self._worst, seconds, is_failure=True)


def _respelt(values: Values, old: str, new: str) -> Values:
    """Upstream writes "train/total_timesteps", under which its later Protein finds the cost."""
    return {name.replace(old, new): value for name, value in values.items()}


def _checked_range(name: str, bounds: dict[str, Any]) -> dict[str, Any]:
    title = f"[sweep.{name}]"
    if missing := [key for key in ("distribution", "min", "max") if key not in bounds]:
        raise UsageError(f"{title} needs {' and '.join(missing)}.")
    kind, low, high = bounds["distribution"], bounds["min"], bounds["max"]
    if not low < high:
        raise UsageError(f"{title} needs min below max, not {low} and {high}.")
    is_logarithmic = kind in ("log_normal", "uniform_pow2")
    if is_logarithmic and low <= 0:
        raise UsageError(f"{title} is {kind}, so min must be above 0, not {low}.")
    if kind == "logit_normal" and high >= 1:
        raise UsageError(f"{title} is {kind}, so max must be below 1, not {high}.")
    middle = math.sqrt(low * high) if is_logarithmic else (low + high) / 2
    checked = {"scale": "auto", **bounds}
    if not low <= checked.get("mean", math.nan) <= high:  # as when only min and max were replaced
        checked["mean"] = middle
    if checked["scale"] == "time" and kind != "log_normal":
        checked["scale"] = "auto"
    return {key: checked[key] for key in RANGE_KEYS}

"""What a run reports: upstream's logs and dashboard with memory added, plain lines, and a file."""

import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.markup import escape

from puffer_ext.runs.liveness import RunningMark
from puffer_ext.runs.names import METRICS_NAME, SCORE_NAMES
from puffer_ext.store import Stats, size_text
from puffer_ext.store.stats import device_ratio, for_logs
from puffer_ext.tables import printable, say
from puffer_ext.trainer import jsonl
from puffer_ext.trainer.loggers import TensorBoard
from puffer_ext.trainer.upstream.library import stock
from puffer_ext.trainer.upstream.overlay import Overlay, rebound

Summary = dict[str, tuple[float, int]]  # each stat's mean and count

METRICS_VERSION = 1
PLAIN_LINE_SECONDS = 5
_PLAIN_LINE_STATS = (*SCORE_NAMES, "episode_length")
_MINOR_LOSSES = ("old_approx_kl", "clipfrac", "importance", "explained_variance")
_CLEAR_BELOW = "\033[J"


def _as_lone_process(function: Any) -> Any:
    """Return upstream's function, bound to names under which it runs no collective.

    Upstream sums over ranks whenever a rank's own clock says so, which crashes the job. We hand it
    figures that are summed already.
    """
    lone = Overlay(stock.torch, distributed=SimpleNamespace(is_initialized=lambda: False))
    return rebound(function, dist_sum=lambda value, device: value, torch=lone)


_stock_logs = _as_lone_process(stock.PuffeRL.mean_and_log)
_stock_dashboard = _as_lone_process(stock.PuffeRL.print_dashboard)


class Progress:
    """Reports on a job of `ranks` equal processes, from one trainer that holds their figures."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._next_line = 0.0
        self._unwritten: list[dict[str, Any]] = []
        self.running = RunningMark()
        self.resumed_epoch: int | None = None  # until the first log after a resume
        self.board: TensorBoard | None = None

    def close(self) -> None:
        self.running.clear()
        if self.board:
            self.board.close()

    def logs(self, trainer: Any, memory: Stats) -> dict[str, Any]:
        """Return upstream's log entry plus `memory/*`."""
        silent = stock.NoLogger(trainer.config)
        logs = _stock_logs(self._whole_job(trainer, logger=silent, stats=dict(trainer.stats)))
        logs |= {f"memory/{name}": value for name, value in for_logs(memory).items()}
        self._unwritten.append(logs)
        return logs

    def write_metrics(self, trainer: Any) -> None:
        """Add the new logs to the run's file. Upstream's own hold the losses of the log before."""
        if not trainer._has_run_dir():
            self._unwritten.clear()
        while self._unwritten:
            losses = {f"losses/{name}": value for name, value in trainer.losses.items()}
            logs = self._unwritten.pop(0) | losses
            line = means(logs) | {name: logs[name] for name in ("agent_steps", "epoch")}
            path = trainer.run_dir / METRICS_NAME
            try:
                self._drop_repeated_epochs(path)
                jsonl.append(path, {"version": METRICS_VERSION} | line)
                if not trainer._closed:
                    self.running.set(trainer.run_dir)
                if self.board:
                    self.board.add(line, logs["agent_steps"])
            except OSError as error:  # not worth the run, whose next checkpoint may find room
                warnings.warn(printable(f"Could not add to {path}: {error.strerror}"), stacklevel=1)

    def _drop_repeated_epochs(self, path: Path) -> None:
        """A killed process may have logged epochs past its last checkpoint."""
        if (epoch := self.resumed_epoch) is not None:
            jsonl.drop_last(path, lambda line: line.get("epoch", 0) > epoch)
            self.resumed_epoch = None

    def due(self) -> bool:
        """Whether an update that nobody asked for is worth printing now."""
        return sys.stdout.isatty() or time.monotonic() >= self._next_line

    def show(self, trainer: Any, memory: Stats, clear: bool = False, **style: Any) -> None:
        stats = means(trainer.stats) or means(trainer.last_stats)
        if sys.stdout.isatty():
            # Names that users chose would otherwise be read as rich's markup.
            shown = {escape(printable(str(name))): value for name, value in stats.items()}
            _stock_dashboard(self._whole_job(trainer, stats=shown, last_stats={}), clear, **style)
            print(_CLEAR_BELOW, end="")
            Console().print(f" [cyan]Observations:[/] {_describe(memory)}", highlight=False)
        else:
            say(_plain_line(self._whole_job(trainer), stats, memory))
            if trainer.epoch:
                self._next_line = time.monotonic() + PLAIN_LINE_SECONDS

    def _whole_job(self, trainer: Any, **changed: Any) -> Overlay:
        config = trainer.config
        steps = trainer.global_step * self._ranks
        # The last batch and the final evaluation pass the target; no time is then remaining.
        target = max(steps, config["total_timesteps"] * self._ranks)
        return Overlay(
            trainer,
            config={
                **config,
                "env": escape(printable(str(config["env"]))),
                "total_timesteps": target,
            },
            global_step=steps,
            sps=trainer.sps * self._ranks,
            **changed,
        )


def means(stats: Mapping[str, Any]) -> dict[str, float]:
    """Average each stat, leaving out those that are not numbers."""
    averaged = {}
    for name, values in stats.items():
        with suppress(TypeError, ValueError):
            if isinstance(values, torch.Tensor):
                values = values.detach().double().cpu().numpy()
            if np.size(values):
                averaged[name] = float(np.mean(values))
    return averaged


def summarize(stats: Mapping[str, list[Any]], since: Mapping[str, int]) -> Summary:
    """Reduce the values past the counts in `since` to all that the other ranks need of them."""
    new = {name: values[since.get(name, 0) :] for name, values in stats.items()}
    return {name: (mean, len(new[name])) for name, mean in means(new).items()}


def merge_summaries(
    stats: defaultdict[str, list[Any]], since: Mapping[str, int], summaries: Iterable[Summary]
) -> None:
    """Replace those values by every rank's means, each with the weight of its count."""
    for name in list(stats):
        del stats[name][since.get(name, 0) :]
        if not stats[name]:
            del stats[name]
    for summary in summaries:
        for name, (mean, count) in summary.items():
            stats[name].extend([mean] * count)


def _describe(memory: Stats) -> str:
    dense = f"{size_text(memory['raw_bytes'])} dense"
    device = (
        f"{size_text(memory['device_bytes'])} on the device, saving {device_ratio(memory):.1f}x, "
    )
    return (
        f"{dense}, {size_text(memory['held_bytes'])} held, ratio {memory['ratio']:.1f}x, "
        f"{device if memory['device_bytes'] else ''}"
        f"codec {memory['codec_seconds']:.2f} s"
    )


def _plain_line(job: Any, stats: Mapping[str, float], memory: Stats) -> str:
    parts = [
        f"epoch {job.epoch}",
        f"steps {job.global_step:,} ({job.global_step / job.config['total_timesteps']:.0%})",
        f"SPS {job.sps:,.0f}",
    ]
    if job.global_step and (left := job.config["total_timesteps"] - job.global_step):
        parts.append(f"remaining {timedelta(seconds=round(job.uptime * left / job.global_step))}")
    names = [name for name in _PLAIN_LINE_STATS if name in stats] or list(stats)[:3]
    parts += [f"{name} {stats[name]:.3f}" for name in names]
    losses = means(job.losses)
    parts += [f"{name} {losses[name]:.3f}" for name in losses if name not in _MINOR_LOSSES]
    if job.global_step:
        parts.append(f"observations {_describe(memory)}")
    return " | ".join(parts)

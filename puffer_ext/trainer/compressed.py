"""Upstream's PuffeRL with its observations in a compressed store."""

import sys
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from enum import Enum, auto
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from puffer_ext.arrays.segments import segments_tensor
from puffer_ext.atomic import StrPath
from puffer_ext.errors import UsageError
from puffer_ext.files.vecenv import flush_recording
from puffer_ext.runs import names
from puffer_ext.runs.masking import masked
from puffer_ext.store import Stats, sum_stats
from puffer_ext.subclassing import guard_override, put_users_first
from puffer_ext.tables import say
from puffer_ext.trainer import divergence
from puffer_ext.trainer.checkpoint import extra, folders, snapshot
from puffer_ext.trainer.config.origins import remember_loop
from puffer_ext.trainer.config.sizes import checked_sizes
from puffer_ext.trainer.config.unstored import require_given
from puffer_ext.trainer.config.values import OPTIONS
from puffer_ext.trainer.config.writing import write_config
from puffer_ext.trainer.distributed import Ranks, make_current, unwrapped
from puffer_ext.trainer.outcomes import Outcomes
from puffer_ext.trainer.policies import check_device, prepare_policy
from puffer_ext.trainer.progress import Progress, merge_summaries, summarize
from puffer_ext.trainer.shutdown import (
    BackgroundUtilization,
    StopRequested,
    close_envs,
    end_workers_at_exit,
)
from puffer_ext.trainer.upstream.library import stock
from puffer_ext.trainer.upstream.overlay import Overlay
from puffer_ext.trainer.vec.workers import wait_for_batch

# What a config from upstream's own `load_config` lacks.
_DEFAULTS = {"env": "unnamed"} | {
    key: OPTIONS[f"train.{key}"][0]
    for key in ("compression", "decode", "final_eval_epochs", "rewards", "truncations")
}


def checked_config(config: Mapping[str, Any], vecenv: Any) -> dict[str, Any]:
    """Return a copy of the config with its gaps and "auto" sizes filled in, or raise UsageError."""
    require_given({"train": dict(config)})
    filled = {**_DEFAULTS, **config}
    return filled | checked_sizes(filled, vecenv.num_agents, _agents_per_batch(vecenv))


def _as_upstream_should_see(vecenv: Any) -> Overlay:
    """With observations of no size, upstream's dense tensor takes no memory."""
    actions = vecenv.single_action_space
    if actions.dtype == np.float64:  # the policy gives float32, and upstream's loss takes no other
        actions = Overlay(actions, dtype=np.dtype(np.float32))
    return Overlay(
        vecenv,
        single_observation_space=SimpleNamespace(shape=(0,), dtype=np.dtype(np.uint8)),
        single_action_space=actions,
        agents_per_batch=_agents_per_batch(vecenv),
    )


def _agents_per_batch(vecenv: Any) -> int:
    return getattr(vecenv, "agents_per_batch", vecenv.num_agents)  # a bare PufferEnv has none


def refuse_forks(cls: type) -> None:
    """A fork's class calls no base's methods, so ours would replace its algorithm or never run."""
    for base in cls.__mro__:
        code = getattr(vars(base).get("__init__"), "__code__", None)
        used = code.co_names if code else ()
        is_whole_trainer = "train" in vars(base) and "observations" in used and "super" not in used
        if is_whole_trainer and not issubclass(base, stock.PuffeRL):
            raise UsageError(
                f"{base.__module__}.{base.__name__} is a copy of PufferLib's trainer and not a "
                "subclass, so puffer-ext's cannot be mixed with it. Run it by itself, and change "
                "one line of it to `self.observations = puffer_ext.zeros_segments((segments, "
                "horizon), obs_shape, dtype, device=device)`."
            )


class _Phase(Enum):
    BUILDING = auto()
    READY = auto()
    UPDATING = auto()
    APART = auto()  # in a rollout or after a failure, when the other ranks may be anywhere


class PuffeRL(stock.PuffeRL):
    """Trains as PufferLib's class does, to the same weights, with `observations` compressed.

    `observations` works as a tensor of shape `(segments, horizon, *obs)`. Writing the next step of
    a slice of rows is fast, and so is reading whole segments. Other reads are decoded on the host,
    and other writes code their segments again. Once `evaluate` begins, steps read as zeros until it
    has written them.

    A subclass may replace `evaluate` or `train` with its own copy, so long as `train` adds one to
    `self.epoch`. With your own `evaluate`, Ctrl-C waits for the rollout to end, and the last
    rollout is held until it is overwritten, unless you call `self.observations.clear()`.

    Under torch.distributed every rank must call `evaluate`, `train`, `save_checkpoint`, `resume`
    and `close` in the same order. One rank alone may call `print_dashboard` and `mean_and_log`.
    `epoch` and `global_step` are the same on all ranks, and only rank 0 gets logs and paths back.

    Args:
        config: The `[train]` settings. Your dict becomes `self.config`, with its `auto` sizes
            worked out.
        vecenv: The envs, as from `load_env`.
        policy: The policy, as from `load_policy`.
        logger: Anything with PufferLib's `log`, `close` and `run_id`. The default is a `NoLogger`.

    Raises:
        UsageError: The sizes, the device or the policy cannot work.
    """

    config: dict[str, Any]
    global_step: int
    stats: defaultdict[str, list[Any]]
    utilization: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        refuse_forks(cls)
        put_users_first(cls, stock.PuffeRL, PuffeRL)
        guard_override(cls, PuffeRL, "evaluate", PuffeRL._guarded_rollout)
        guard_override(cls, PuffeRL, "train", PuffeRL._guarded_update)

    def __init__(
        self, config: Mapping[str, Any], vecenv: Any, policy: Any, logger: Any = None
    ) -> None:
        end_workers_at_exit(vecenv)
        given, config = config, checked_config(config, vecenv)
        check_device(config["device"])
        prepare_policy(unwrapped(policy), vecenv, config["use_rnn"])
        space, horizon = vecenv.single_observation_space, config["bptt_horizon"]
        observations = segments_tensor(
            config["batch_size"] // horizon,
            horizon,
            space.shape,
            space.dtype,
            config["compression"],
            device=config["device"],
            offload=config["cpu_offload"],
            decode=config["decode"],
            agents=vecenv.num_agents,
        )
        self._ranks = Ranks()
        self._progress = Progress(self._ranks.size)
        self._job_memory: Stats | None = None
        self._saved_epoch: int | None = None
        self._saved_too_soon = False
        self._own_dir: Path | None = None
        self._phase, self._closed = _Phase.BUILDING, False
        self._stop_signal = self._rollouts_ended = 0
        self._rollout_fault: str | None = None  # what was wrong with the last rollout
        self._outcomes: Outcomes | None = None  # the last rollout's
        self._reward_scale = 1.0  # the largest reward of any rank so far, and at least 1
        self._has_config_file = False
        self._settings = snapshot.fixed_settings(config, self._ranks.size)

        # Upstream builds a CUDA autocast context whatever the device, and torch remarks on it.
        warnings.filterwarnings(
            "ignore", "(?s).*Disabling autocast", UserWarning, module=r"pufferlib\.pufferl"
        )
        make_current(config["device"])
        if isinstance(given, dict):  # as upstream does, so that the user's later changes count
            given.update(config)
            config = given
        super().__init__(config, _as_upstream_should_see(vecenv), policy, logger)
        self.utilization.stop()
        self.utilization = BackgroundUtilization()
        weakref.finalize(self, self.utilization.stop)
        self.vecenv = vecenv
        self.observations = self._segments = observations
        self._remembered = remember_loop(self, unwrapped(policy), type(self) is PuffeRL)
        if logger is None:
            self.logger.run_id = self._ranks.share(lambda: self.logger.run_id)
        self._phase = _Phase.READY
        if sys.stdout.isatty():
            self.print_dashboard(clear=True)

    @property
    def epoch(self) -> int:
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        # Every `train` ends by counting its epoch, a subclass's own copy of it too.
        self._epoch, self._trained_steps = epoch, getattr(self, "global_step", 0)

    def evaluate(self) -> dict[str, list[Any]]:
        """Collect one batch of experience.

        Returns:
            The envs' stats since the last log.

        Raises:
            FloatingPointError: A reward is not finite, under `scale` or `bootstrap`.
        """
        self._guarded_rollout(self._roll_out)
        return self.stats

    def train(self) -> dict[str, Any] | None:
        """Learn from the batch.

        Returns:
            The logs if they were due, on rank 0, and else None.

        Raises:
            FloatingPointError: A weight is no longer finite. Such weights are never saved.
        """
        return self._guarded_update(super().train)

    def _roll_out(self) -> None:
        vecenv, config, store = self.vecenv, self.config, self._segments

        def recv() -> tuple[Any, ...]:
            if self._stop_signal:
                raise StopRequested
            wait_for_batch(vecenv)
            step = vecenv.recv()
            if self.observations is store:  # else the user has put a tensor of their own there
                store.prefetch(step[0], step[5])  # the observations and their agents
            return step

        def send(actions: Any) -> None:
            store.wait()  # the env is about to overwrite the observations
            vecenv.send(actions)

        self._phase = _Phase.APART
        store.clear()
        self.vecenv = Overlay(vecenv, recv=recv, send=send)
        # This makes upstream write the env's host tensor, and not its copy on the device.
        self.config = {**config, "cpu_offload": True}
        try:
            super().evaluate()
        finally:
            self.vecenv, self.config = vecenv, config

    def _guarded_rollout(self, roll_out: Callable[[], Any]) -> Any:
        """Run any `evaluate`. Unless it reaches ours, which does so, then end the rollout."""
        random_state, ended = snapshot.random_state(self.config["device"]), self._rollouts_ended
        counts = {name: len(values) for name, values in self.stats.items() if self._ranks.size > 1}
        result, outcomes = None, Outcomes(self)
        try:
            with outcomes.noting():
                result = roll_out()
        except BaseException as error:
            # A signal to the whole process group also ends the env workers. The weights are whole.
            if self._rollouts_ended > ended or not (
                self._stop_signal and isinstance(error, Exception)
            ):
                if not isinstance(error, StopRequested):
                    self._phase = _Phase.APART
                    divergence.explain(self, error, None)
                raise
        if self._rollouts_ended == ended:
            self._rollouts_ended += 1
            self._rollout_fault = divergence.rollout_fault(self)
            stop, largest = self._stop_signal, [outcomes.largest_reward]
            if self._ranks.size > 1:
                stop, largest = self._meet_ranks(counts, outcomes.largest_reward)
            self._phase = _Phase.READY
            if stop:
                self._stop_signal = stop
                # The rollout is dropped, so the checkpoint must not depend on how far it got.
                snapshot.restore_random(random_state, self.config["device"])
                raise StopRequested
            divergence.require_finite_rewards(self, largest)
            self._outcomes, self._reward_scale = outcomes, max(self._reward_scale, *largest)
            outcomes.rewrite(self._reward_scale)
        return result

    def _meet_ranks(self, earlier_counts: dict[str, int], reward: float) -> tuple[int, list[float]]:
        """Give all ranks the same steps and stats. Return any one's signal, and each one's reward.

        This is the one collective of an epoch besides the gradients. Whatever a rank decides from
        these figures, such as when to save or stop, the others decide too.
        """
        own = (
            self.global_step,
            summarize(self.stats, earlier_counts),
            self._segments.stats(),
            self._rollout_fault and f"on rank {self._ranks.rank} {self._rollout_fault}",
            self._stop_signal,
            reward,
        )
        everyone = self._ranks.gather(own)
        steps, summaries, memory, faults, signals, rewards = zip(*everyone, strict=True)
        self.global_step = sum(steps) // len(steps)
        merge_summaries(self.stats, earlier_counts, summaries)
        self._job_memory = sum_stats(memory)
        self._rollout_fault = next(filter(None, faults), None)
        return max(signals), list(rewards)

    def _guarded_update(self, learn: Callable[[], Any]) -> Any:
        """Run any `train`, and stop if it has ruined the weights."""
        within_another = self._phase is _Phase.UPDATING
        self._phase, saved_before = _Phase.UPDATING, self._saved_epoch
        try:
            with self._outcomes.following_values() if self._outcomes else nullcontext():
                logs = learn()
        except BaseException as error:
            self._phase = _Phase.APART
            divergence.explain(self, error, self._rollout_fault)
            raise
        finally:
            if not within_another:
                self._progress.write_metrics(self)
        if within_another:
            self._saved_too_soon |= self._saved_epoch != saved_before
            return logs
        self._phase = _Phase.READY
        divergence.require_finite(self, self._rollout_fault)
        if self.epoch == 1:  # and not at the first checkpoint, which may be hours away
            extra.packed(self)
        if self._saved_too_soon:  # the subclass may have gone on learning after ours had saved
            self._saved_epoch, self._saved_too_soon = None, False
            PuffeRL.save_checkpoint(self)
        return logs

    def mean_and_log(self) -> dict[str, Any] | None:
        if self._ranks.rank:
            return None
        logs = self._progress.logs(self, self._memory())
        if self._phase is not _Phase.UPDATING:  # else this epoch's losses are yet to be set
            self._progress.write_metrics(self)
        self.logger.log(logs, logs["agent_steps"])
        return logs

    def print_dashboard(self, clear: bool = False, **style: Any) -> None:
        """Draw the dashboard on a terminal. Anywhere else, print one plain line."""
        if self._ranks.rank or self._phase is _Phase.BUILDING:
            return
        if self.stats:
            self.last_stats = self.stats
        finished = self.global_step >= self.config["total_timesteps"]
        if self._phase is not _Phase.UPDATING or finished or self._progress.due():
            self._progress.show(self, self._memory(), clear, **style)

    def _memory(self) -> Stats:
        return self._job_memory or self._segments.stats()

    @property
    def run_dir(self) -> Path:
        """The folder that checkpoints go to."""
        return self._own_dir or Path(self.config["data_dir"], self.logger.run_id).expanduser()

    def _has_run_dir(self) -> bool:
        """A logger that never has to name a checkpoint needs no `run_id`."""
        return bool(self._own_dir) or hasattr(self.logger, "run_id")

    def save_checkpoint(self) -> str | None:
        """Save this epoch in `run_dir`, unless it is saved.

        Returns:
            The model file's path, on rank 0.

        Raises:
            OSError: It could not be written. The last checkpoint is still whole.
        """
        divergence.require_finite(self, self._rollout_fault)
        if self._saved_epoch != self.epoch:
            try:
                flush_recording(self.vecenv)  # first, so that a checkpoint vouches for its steps
            finally:
                self._write_checkpoint()
        if self._ranks.rank:
            return None
        return str(self.run_dir / names.model_name(self.epoch))

    def _write_checkpoint(self) -> None:
        own = snapshot.own_part(self)
        alone = self._phase is _Phase.APART  # the others would never answer
        parts = [own] if alone else self._ranks.gather(own)
        if self._ranks.rank == 0:
            folders.write(self.run_dir, snapshot.capture(self, self._trained_steps, parts))
            self._write_config()
        self._saved_epoch = self.epoch

    def _write_config(self) -> None:
        if self._remembered and not self._has_config_file:
            self._has_config_file = True
            write_config(self)

    def get_extra_state(self) -> Any:
        """Override this to save a subclass's own state with each checkpoint, on every rank.

        Returns:
            Tensors, NumPy arrays, numbers and strings, in dicts, lists and tuples. None saves
            nothing.
        """
        return None

    def set_extra_state(self, state: Any) -> None:
        """Override this to take back what `get_extra_state` returned on this rank.

        Args:
            state: What was saved. `resume` calls this after it has restored everything else.
        """

    def _keeps_extra_state(self) -> bool:
        methods = ("get_extra_state", "set_extra_state")
        return all(getattr(type(self), name) is not getattr(PuffeRL, name) for name in methods)

    def resume(self, run: StrPath) -> None:
        """Go on from a checkpoint, and from now on save in its folder.

        Args:
            run: A run folder, or "latest" for this env's newest.

        Raises:
            UsageError: There is no checkpoint, or its `[train]` settings, its ranks or its policy's
                shapes differ, or it has extra state that this class would not keep.
            DamagedDataError: The checkpoint is not what was written.
        """

        def find() -> tuple[Path, folders.State]:
            run_dir = folders.find_run(run, self.config["data_dir"], self.config["env"])
            state = folders.read(run_dir)
            for change in snapshot.check_match(self, state, source=run_dir):
                say(f"{change}.", file=sys.stderr)
            return run_dir, state

        run_dir, state = self._ranks.share(find)
        snapshot.restore(self, state, self._ranks.rank)
        self._own_dir, self._has_config_file = run_dir, False
        if stored := state.get("config"):
            past = {"first_weights": stored.get("first_weights", {}), "was_resumed": True}
            self._remembered = (self._remembered or masked(stored)) | past
        self._saved_epoch, self._trained_steps = self.epoch, self.global_step
        self.last_log_time = time.time()
        self._progress.resumed_epoch = self.epoch
        if isinstance(self.logger, stock.NoLogger):
            self.logger.run_id = state["run_id"]

    def close(self) -> str | None:
        """Save a checkpoint, and close the envs.

        Returns:
            The path of the final weights, on rank 0.
        """
        try:
            self.save_checkpoint()
            if self._ranks.rank:
                return None
            path = names.final_weights(self.run_dir)
            folders.write_tensors(path, unwrapped(self.uncompiled_policy).state_dict())
            return str(path)
        finally:
            self.release()

    def release(self) -> None:
        """Close the envs and save nothing."""
        self.utilization.stop()
        self._progress.close()
        if not self._closed:  # Ocean frees its memory on each close
            self._closed = True
            close_envs(self.vecenv)

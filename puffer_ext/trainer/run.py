"""A whole training run: build what the caller left out, train, evaluate, save and clean up."""

import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from signal import Signals
from typing import Any

from puffer_ext.errors import UsageError
from puffer_ext.files.vecenv import record
from puffer_ext.trainer import distributed
from puffer_ext.trainer.checkpoint import folders, snapshot
from puffer_ext.trainer.compressed import PuffeRL, checked_config
from puffer_ext.trainer.config.loading import load_config
from puffer_ext.trainer.envs import load_env, seed_everything
from puffer_ext.trainer.policies import load_policy
from puffer_ext.trainer.shutdown import StopRequested, deferred_signals, signal_exit
from puffer_ext.trainer.upstream.library import stock

Logs = list[dict[str, Any]]

# Upstream leaves the first fifth of a run out of the logs that it returns.
_WARM_UP_SHARE = 0.2


def train(
    env_name: str,
    args: Mapping[str, Any] | None = None,
    vecenv: Any = None,
    policy: Any = None,
    logger: Any = None,
) -> Logs:
    """Train as upstream's `train` does, and return its logs (on ranks other than 0, none).

    `args` is not changed, and the vecenv is closed however the run ends. On Ctrl-C or SIGTERM this
    saves a checkpoint and then raises KeyboardInterrupt or SystemExit.
    """
    rank = distributed.launch_rank()
    with ExitStack() as cleanup, ExitStack() as unowned:
        if vecenv is not None:
            unowned.callback(vecenv.close)
        args = _args_for_rank(args or load_config(env_name), env_name, rank)
        # Workers are forked before the ranks connect, so that they hold none of the sockets.
        if vecenv is None:
            vecenv = load_env(env_name, args)
            unowned.callback(vecenv.close)
        config = checked_config(args["train"], vecenv)
        if policy is None:
            policy = load_policy(args, vecenv, env_name)
        elif distributed.under_torchrun():
            seed_everything(config["seed"])
        if args.get("record"):
            vecenv = record(vecenv, args["record"], method=config["compression"], rank=rank)
            unowned.pop_all()
            unowned.callback(vecenv.close)

        with distributed.joined(policy, config["device"]) as policy:
            trainer = PuffeRL(args["train"], vecenv, policy, logger)
            unowned.pop_all()
            cleanup.callback(trainer.release)
            trainer._settings.update(snapshot.keyword_settings(args))
            if args.get("resume"):
                trainer.resume(args["resume"])
            if rank == 0:
                _open_run(trainer, args, own_logger=logger is not None)
                cleanup.callback(_remove_if_empty, trainer.run_dir)
            logs = _run(trainer, rank)
    if trainer._stop_signal:
        raise signal_exit(trainer._stop_signal)
    return logs


def _args_for_rank(args: Mapping[str, Any], env_name: str, rank: int) -> dict[str, Any]:
    config = {**args["train"], "env": env_name}
    config["data_dir"] = os.path.expanduser(config["data_dir"])
    config["seed"] = distributed.rank_seed(config["seed"], rank)
    config["device"] = distributed.rank_device(config["device"])
    own = {"env": {}, "policy": {}, "rnn": {}, **args, "train": config}
    if own.get("resume"):
        if own.get("load_model_path") or own.get("load_id"):
            raise UsageError(
                "--resume brings its own weights, so --load-model-path and --load-id would be "
                "ignored. Give only one of them."
            )
        if rank == 0:  # so that a wrong path is named before any env is built
            own["resume"] = folders.find_run(own["resume"], config["data_dir"], env_name)
    if rank == 0:
        folders.check_writable(own.get("resume") or config["data_dir"])
    if rank:  # It gets rank 0's weights, whose file may be on another machine.
        own.update(load_model_path=None, load_id=None)
    return own


def _open_run(trainer: PuffeRL, args: Mapping[str, Any], own_logger: bool) -> None:
    """Start the logger and make the run folder, now that the settings are known to work."""
    resumed_id = trainer.logger.run_id if args.get("resume") else None
    args = {**args, "train": {**args["train"], "minibatch_size": trainer.config["minibatch_size"]}}
    if args.get("neptune"):
        trainer.logger = stock.NeptuneLogger(args, resumed_id)
    elif args.get("wandb"):
        trainer.logger = stock.WandbLogger(args, resumed_id)
    elif not own_logger and resumed_id is None:
        data_dir = trainer.config["data_dir"]
        trainer.logger.run_id = folders.claim_run_id(data_dir, trainer.logger.run_id)
    if not sys.stdout.isatty():
        start = f"Resuming at epoch {trainer.epoch}:" if resumed_id else "Training"
        config = trainer.config
        print(
            f"{start} {config['env']} on {config['device']} with compression "
            f"{config['compression']}. Run folder: {trainer.run_dir}",
            flush=True,
        )


def _run(trainer: PuffeRL, rank: int) -> Logs:
    logs: Logs = []
    with deferred_signals(partial(setattr, trainer, "_stop_signal")):
        with suppress(StopRequested):
            _learn(trainer, logs)
            _evaluate_finally(trainer, rank)
            if (entry := trainer.mean_and_log()) is not None:
                logs.append(entry)
            trainer.print_dashboard()
        model_path = trainer.close()
    if rank == 0:
        if trainer._stop_signal:
            print(
                f"Stopped by {Signals(trainer._stop_signal).name} and saved epoch {trainer.epoch}. "
                f"To go on, add: --resume {shlex.quote(str(trainer.run_dir))}",
                file=sys.stderr,
            )
        else:
            print(f"Saved the weights to {model_path}", flush=True)
        trainer.logger.close(model_path)
    return logs


def _learn(trainer: PuffeRL, logs: Logs) -> None:
    total = trainer.config["total_timesteps"]
    while trainer.global_step < total:
        trainer.evaluate()
        entry = trainer.train()
        if entry is not None and trainer.global_step > _WARM_UP_SHARE * total:
            logs.append(entry)


def _evaluate_finally(trainer: PuffeRL, rank: int) -> None:
    """Play on with the final weights: the epochs asked for, and as many again if no stats came."""
    epochs = trainer.config["final_eval_epochs"]
    if epochs and rank == 0 and not sys.stdout.isatty():
        print(f"Final evaluation over {epochs} epochs (--train.final-eval-epochs)", flush=True)
    for done in range(1, 2 * epochs + 1):
        if trainer.evaluate() and done >= epochs:
            return
    if epochs and rank == 0:
        print(f"The env gave no stats in {2 * epochs} epochs of evaluation.", file=sys.stderr)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()

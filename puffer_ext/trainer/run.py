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
from puffer_ext.releases import close_logger
from puffer_ext.runs import names
from puffer_ext.runs.liveness import is_running
from puffer_ext.tables import say
from puffer_ext.trainer import distributed
from puffer_ext.trainer.checkpoint import folders, snapshot
from puffer_ext.trainer.checkpoint.plain import plain
from puffer_ext.trainer.compressed import PuffeRL, checked_config, refuse_forks
from puffer_ext.trainer.config.code import import_named
from puffer_ext.trainer.config.loading import load_settings
from puffer_ext.trainer.config.origins import traced
from puffer_ext.trainer.config.remembered import remember
from puffer_ext.trainer.config.unstored import require_given
from puffer_ext.trainer.config.values import AtMost, forks_sections
from puffer_ext.trainer.envs import env_settings, load_env, seed_everything
from puffer_ext.trainer.loggers import TensorBoard, online_logger
from puffer_ext.trainer.policies import load_policy, warn_of_images
from puffer_ext.trainer.processes import launch_rank, under_torchrun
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
    trainer_class: type | None = None,
) -> Logs:
    """Do what `puffer-ext train` does. It reads `args["resume"]` and `args["run_name"]` too.

    Args:
        env_name: The name that `load_config` takes.
        args: The settings, as from `load_config`. They are not changed. Without them, a Gymnasium
            id gets the command's defaults.
        vecenv: Envs to use in place of the settings'. They are closed however the run ends.
        policy: A policy to use in place of the settings'.
        logger: Anything with PufferLib's `log`, `close` and `run_id`.
        trainer_class: Your subclass of `PuffeRL`, or of PufferLib's.

    Returns:
        The logs after the first fifth of the run, as in PufferLib. Ranks other than 0 get none.

    Raises:
        UsageError: A setting cannot work, or the run's name is taken.
        FloatingPointError: A weight is no longer finite.
        KeyboardInterrupt: On Ctrl-C, after a checkpoint is saved. SIGTERM gives `SystemExit`.
    """
    rank = launch_rank()
    built = {"vecenv": vecenv, "policy": policy}
    built = {name: own for name, own in built.items() if own is not None}
    with ExitStack() as cleanup, ExitStack() as unowned:
        if vecenv is not None:
            unowned.callback(vecenv.close)
        args = args or load_settings("train", env_name, tuned=True)
        given = with_trainer_class(args, trainer_class)
        require_given(given, built)
        args = _args_for_rank(given, env_name, rank)
        trainer_type = find_trainer_class(args)
        # Workers are forked before the ranks connect, so that they hold none of the sockets.
        if vecenv is None:
            vecenv = load_env(env_name, args)
            unowned.callback(vecenv.close)
        config = checked_config(args["train"], vecenv)
        if policy is None:
            policy = load_policy(args, vecenv, env_name)
            if rank == 0:
                warn_of_images(args, vecenv.driver_env)
        elif under_torchrun():
            seed_everything(config["seed"])
        if args.get("record"):
            options = {"method": config["compression"], "settings": env_settings(vecenv)}
            vecenv = record(vecenv, args["record"], rank=rank, **options)
            unowned.pop_all()
            unowned.callback(vecenv.close)

        with distributed.in_job(policy, config["device"]) as policy:
            trainer = trainer_type(args["train"], vecenv, policy, logger)
            unowned.pop_all()
            cleanup.callback(trainer.release)
            given |= {"load_model_path": args.get("load_model_path")}
            _remember(trainer, *traced(given, env_name, built))
            if args.get("resume"):
                snapshot.check_ranks_agree(trainer._ranks.gather(plain(trainer.config)))
                trainer.resume(args["resume"])
            elif args.get("run_name") is not None:
                trainer._own_dir = Path(config["data_dir"], args["run_name"])
            if rank == 0:
                _open_run(trainer, args, cleanup, has_logger=logger is not None)
            logs = _run(trainer, rank, is_trial="run_dir" in args)
    if trainer._stop_signal:
        raise signal_exit(trainer._stop_signal)
    return logs


def with_trainer_class(args: Mapping[str, Any], trainer_class: type | None) -> dict[str, Any]:
    return {**args, "trainer_class": trainer_class or args.get("trainer_class")}


def find_trainer_class(args: Mapping[str, Any]) -> type[PuffeRL]:
    """Return the class that `args` names. One that was written for upstream is mixed with ours."""
    found = import_named(args, "trainer_class") if args["trainer_class"] else PuffeRL
    if isinstance(found, type):
        refuse_forks(found)
    if not (isinstance(found, type) and issubclass(found, stock.PuffeRL)):
        raise UsageError(
            f"trainer_class {args['trainer_class']!r} is not a subclass of PuffeRL. "
            "Derive it from puffer_ext.pufferl.PuffeRL."
        )
    if issubclass(found, PuffeRL):
        return found
    if found is stock.PuffeRL:
        return PuffeRL
    return type(found.__name__, (found, PuffeRL), {"__module__": found.__module__})


def _args_for_rank(args: Mapping[str, Any], env_name: str, rank: int) -> dict[str, Any]:
    config = {**forks_sections(args), **args["train"], "env": env_name}
    config["data_dir"] = os.path.expanduser(config["data_dir"])
    config["seed"] = distributed.rank_seed(config["seed"], rank)
    config["device"] = distributed.rank_device(config["device"])
    own = {"env": {}, "policy": {}, "rnn": {}, **args, "train": config}
    name = own.get("run_name")
    named = None if name is None else names.named_folder(config["data_dir"], name)
    if own.get("resume"):
        if own.get("load_model_path") or own.get("load_id"):
            raise UsageError(
                "--resume brings its own weights, so --load-model-path and --load-id would be "
                "ignored. Give only one of them."
            )
        if rank == 0:  # so that a wrong path is named before any env is built
            own["resume"] = folders.find_run(own["resume"], config["data_dir"], env_name)
            if is_running(own["resume"]):
                raise UsageError(f"{own['resume']} is still running. Stop it before you resume it.")
            if name not in (None, own["resume"].name):
                raise UsageError(
                    f"--resume goes on in {own['resume']}, so --run-name {name!r} would be "
                    "ignored. Leave it out, or start a new run with --load-model-path."
                )
    elif rank == 0 and named:
        names.check_free(named)
    if rank == 0:
        folders.check_writable(own.get("resume") or config["data_dir"])
        if own.get("tensorboard"):
            TensorBoard.writer_class()
        if path := own.get("load_model_path"):  # so that the run's config names a lasting file
            own["load_model_path"] = folders.model_file(path, config["data_dir"], env_name)
    else:  # It gets rank 0's weights, whose file may be on another machine.
        own.update(load_model_path=None, load_id=None)
    return own


def _remember(trainer: PuffeRL, args: dict[str, Any], objects: list[str]) -> None:
    """Sizes that have shrunk to fit are stored as they are, since a resume may be longer."""
    train = args["train"]
    fitted = {key: trainer.config[key] for key in train if isinstance(train[key], AtMost)}
    trainer._settings.update(snapshot.keyword_settings(args))
    trainer._remembered = remember(args | {"train": train | fitted, "sweep": {}}, objects)


def _open_run(
    trainer: PuffeRL, args: Mapping[str, Any], cleanup: ExitStack, has_logger: bool
) -> None:
    """Claim the run folder and start the logs, now that the settings are known to work."""
    is_new = not args.get("resume")
    if "run_dir" in args:  # a sweep has chosen it
        trainer._own_dir = Path(args["run_dir"])
    elif is_new and trainer._own_dir:
        names.claim(trainer._own_dir)
    if trainer._own_dir:
        cleanup.callback(names.give_back, trainer._own_dir)
    online = cleanup.enter_context(online_logger(args, None if is_new else trainer.logger.run_id))
    trainer.logger = online or trainer.logger
    if not (trainer._own_dir or online or has_logger):
        data_dir = trainer.config["data_dir"]
        trainer.logger.run_id = names.claim_run_id(data_dir, trainer.logger.run_id)

    if not trainer._own_dir:
        cleanup.callback(names.give_back, trainer.run_dir)
    trainer._write_config()
    trainer._progress.running.set(trainer.run_dir)
    if args.get("tensorboard"):
        start_step = trainer.global_step * trainer._ranks.size
        trainer._progress.board = TensorBoard(trainer.run_dir, start_step)
    if not sys.stdout.isatty():
        start = f"Resuming at epoch {trainer.epoch}:" if args.get("resume") else "Training"
        config = trainer.config
        say(
            f"{start} {config['env']} on {config['device']} with compression "
            f"{config['compression']}. Run folder: {trainer.run_dir}",
        )


def _run(trainer: PuffeRL, rank: int, is_trial: bool) -> Logs:
    logs: Logs = []
    with deferred_signals(partial(setattr, trainer, "_stop_signal")):
        with suppress(StopRequested):
            _learn(trainer, logs)
            _evaluate_finally(trainer, rank)
            if not logs or logs[-1].get("agent_steps") != trainer.global_step * trainer._ranks.size:
                if (entry := trainer.mean_and_log()) is not None:
                    logs.append(entry)
                trainer.print_dashboard()
        model_path = trainer.close()
    if rank == 0:
        if trainer._stop_signal:
            stop = (
                f"Stopped by {Signals(trainer._stop_signal).name} and saved epoch {trainer.epoch}."
            )
            hint = f" To go on, use: train --resume {shlex.quote(str(trainer.run_dir))}"
            say(stop if is_trial else stop + hint, file=sys.stderr)
        else:
            say(f"Saved the weights to {model_path}")
        close_logger(trainer.logger, model_path)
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
        say(f"Final evaluation over {epochs} epochs (--train.final-eval-epochs)")
    for done in range(1, 2 * epochs + 1):
        if trainer.evaluate() and done >= epochs:
            return
    if epochs and rank == 0:
        say(f"The env gave no stats in {2 * epochs} epochs of evaluation.", file=sys.stderr)

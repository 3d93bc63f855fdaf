"""PufferLib's online loggers, made to work with today's clients."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from puffer_ext.errors import UsageError
from puffer_ext.releases import logger_args
from puffer_ext.trainer.upstream.library import import_quietly, stock


class WandbLogger(stock.WandbLogger):
    """Upstream's logger, given an id, since wandb has removed the function that made one."""

    def __init__(
        self, args: Mapping[str, Any], load_id: str | None = None, resume: str = "allow"
    ) -> None:
        super().__init__(logger_args(args), load_id or secrets.token_hex(4), resume)


@contextmanager
def online_logger(args: Mapping[str, Any], run_id: str | None) -> Iterator[Any]:
    """Yield the logger that `args` asks for, or None. If the block fails, its run is ended."""
    if args.get("neptune"):
        with _neptune_errors():
            logger = stock.NeptuneLogger(logger_args(args), run_id)
        try:
            yield logger
        finally:
            logger.neptune.stop()
    elif args.get("wandb"):
        with _wandb_errors("start a run"):
            logger = WandbLogger(args, run_id)
        try:
            yield logger
        except BaseException:
            logger.wandb.finish(exit_code=1)  # or the next run of this process would be this one
            raise
    else:
        yield None


def download_model(args: Mapping[str, Any]) -> Path:
    """Fetch the weights of the online run `args["load_id"]`, and leave that run closed."""
    run_id = args["load_id"]
    if args["neptune"]:
        with _neptune_errors():
            logger = stock.NeptuneLogger(logger_args(args), run_id, mode="read-only")
            return Path(logger.download())
    if not args["wandb"]:
        raise UsageError("--load-id needs --wandb or --neptune. For a file, use --load-model-path.")
    # Whatever the logger is given becomes part of that run's config.
    address = {key: args[key] for key in ("wandb_project", "wandb_group")} | {"tag": None}
    with _wandb_errors(f"fetch the model of run {run_id!r}"):
        logger = WandbLogger(address, run_id, resume="must")
        try:
            return Path(logger.download())
        except TypeError as error:  # its word for being offline
            raise logger.wandb.Error(str(error)) from error
        finally:
            logger.wandb.finish()


@contextmanager
def _wandb_errors(action: str) -> Iterator[None]:
    try:
        yield
    except _client("wandb").Error as error:
        raise UsageError(
            f"wandb could not {action}: {error}\nCheck `wandb login` and --wandb-project. "
            "WANDB_MODE=offline logs without a connection, but cannot fetch a model."
        ) from error


@contextmanager
def _neptune_errors() -> Iterator[None]:
    try:
        yield
    except _client("neptune.exceptions").NeptuneException as error:
        raise UsageError(
            f"--neptune failed with {type(error).__name__}. Neptune's service closed in March "
            "2026: use --wandb, or read the run's metrics.jsonl."
        ) from error


def _client(module: str) -> Any:
    name = module.partition(".")[0]
    try:
        return import_quietly(module)
    except ImportError as error:
        raise UsageError(f"--{name} needs that package ({error}): pip install {name}") from error

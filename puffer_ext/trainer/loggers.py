"""PufferLib's wandb logger, made to work with today's client, and TensorBoard's files."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from puffer_ext.errors import UsageError
from puffer_ext.releases import logger_args
from puffer_ext.runs.masking import command_line_hidden, masked
from puffer_ext.trainer.upstream.library import import_quietly, stock


class WandbLogger(stock.WandbLogger):
    """PufferLib's logger, given an id, since wandb has removed the function that made one.

    Args:
        args: The settings, as from `load_config`.
        load_id: The id of a run to go on with.
        resume: What wandb does if that run exists.
    """

    def __init__(
        self, args: Mapping[str, Any], load_id: str | None = None, resume: str = "allow"
    ) -> None:
        with command_line_hidden():
            super().__init__(masked(logger_args(args)), load_id or secrets.token_hex(4), resume)


class TensorBoard:
    """Event files in a run's folder. What an earlier process logged past `start` is hidden."""

    def __init__(self, run_dir: Path, start: int) -> None:
        self._run_dir, self._start = run_dir, start
        self._writer: Any = None  # made by the first log, so that a failed start leaves no file

    @staticmethod
    def writer_class() -> Any:
        _client("tensorboard")
        return import_quietly("torch.utils.tensorboard").SummaryWriter

    def add(self, logs: Mapping[str, float], step: int) -> None:
        if self._writer is None:
            self._writer = self._new_writer()
        for name, value in logs.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()  # or a kill could lose epochs that a checkpoint has kept

    def _new_writer(self) -> Any:
        purge_step = self._start + 1 if self._start else 0
        folder = str(self._run_dir.absolute())  # or a colon in it would be taken for a URL's
        writer = self.writer_class()(folder, purge_step=purge_step)
        if self._start:
            # TensorBoard's Python loader takes a run's first mark for its start, and hides nothing
            # there. The files of earlier releases have no such mark, so a resume writes two.
            events = _client("tensorboard.compat.proto.event_pb2")
            start = events.SessionLog(status=events.SessionLog.START)
            writer.file_writer.add_event(events.Event(session_log=start), purge_step)
        return writer

    def close(self) -> None:
        if self._writer is not None:
            with suppress(OSError):  # which `add` has reported
                self._writer.close()
            self._writer = None


@contextmanager
def online_logger(args: Mapping[str, Any], run_id: str | None) -> Iterator[Any]:
    """Yield the logger that `args` asks for, or None. If the block fails, its run is ended."""
    if args.get("neptune"):  # as PufferLib's own `load_config` may say
        raise UsageError("Neptune's service has closed. Use --wandb, or the run's metrics.jsonl.")
    if args.get("wandb"):
        with _wandb_errors("start a run"):
            logger = WandbLogger(args, run_id)
            if args.get("run_name"):
                logger.wandb.run.name = args["run_name"]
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
    if not args["wandb"]:
        raise UsageError("--load-id needs --wandb. For a file, use --load-model-path.")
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


def _client(module: str) -> Any:
    name = module.partition(".")[0]
    try:
        return import_quietly(module)
    except ImportError as error:
        raise UsageError(f"--{name} needs that package ({error}): pip install {name}") from error

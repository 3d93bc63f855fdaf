"""Pick the command, and report the failures that a user can mend as one message."""

import importlib
import os
import select
import signal
import sys
from collections.abc import Sequence

from puffer_ext import __version__
from puffer_ext.errors import DamagedDataError, DivergedError, UsageError, suggestion
from puffer_ext.tables import say

COMMANDS = {
    "train": "train a policy with compressed experience storage",
    "eval": "score a trained policy",
    "sweep": "search hyperparameters",
    "runs": "list the runs in a folder, and how they differ",
    "envs": "list the envs that can be trained here, and why the rest cannot",
    "probe": "measure what compression would save and cost on an env",
    "compress": "convert an HDF5, zarr or .npz dataset to a file that opens in place",
    "inspect": "describe saved arrays, a buffer or a recording, and check that it is whole",
    "compile": "compile every host kernel now, so that no run stops for one",
    "setup": "build and install PufferLib against the installed torch",
    "link": "make this environment's `puffer` command use compressed storage",
}
_HAVE_SETTINGS = ("train", "eval", "sweep")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 2 for a usage error, 1 for other failures."""
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except UsageError as error:
        return _report(error, 2)
    except BrokenPipeError as error:
        if not _stdout_is_closed():
            return _report(error, 1)
        # The reader left, as `| head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (DamagedDataError, DivergedError, OSError, MemoryError) as error:
        return _report(error, 1)
    except KeyboardInterrupt:
        print("puffer-ext: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return status


def _dispatch(argv: list[str]) -> int:
    if not argv:
        print(_usage(), file=sys.stderr)
        return 2
    command, *rest = argv
    if command in ("-h", "--help", "help"):
        if rest and rest[0] in COMMANDS:
            return _dispatch([rest[0], "--help"])
        print(_usage())
        return 0
    if command == "--version":
        print(f"puffer-ext {__version__}")
        return 0
    if command not in COMMANDS:
        raise UsageError(
            f"Unknown command {command!r}.{suggestion(command, COMMANDS)} "
            f"The commands are {', '.join(COMMANDS)}."
        )
    if command not in _HAVE_SETTINGS:
        rest = ["--help" if word == "--help-all" else word for word in rest]
    # Imported late: torch and pufferlib take seconds to load, and may not be installed yet.
    return importlib.import_module(f"puffer_ext.cli.{command}").main(rest)


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: puffer-ext COMMAND [options]\n\n"
        f"{commands}\n\n"
        "`puffer-ext COMMAND --help` lists a command's options."
    )


def _report(error: BaseException, status: int) -> int:
    text = str(error) or ("out of memory" if isinstance(error, MemoryError) else repr(error))
    say(f"puffer-ext: error: {text}", file=sys.stderr)
    return status


def _stdout_is_closed() -> bool:
    """Tell a reader that left from a broken pipe to some worker, which must be reported."""
    if not hasattr(select, "poll"):
        return False
    poller = select.poll()
    poller.register(1, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))

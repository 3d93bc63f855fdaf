"""The one place that imports pufferlib, which it does without the import's side effects.

Left alone, the import links `resources` into the working directory, turns every RuntimeWarning into
an error, makes Ctrl-C exit with status 0, replaces the traceback hook and prints others' notices.
"""

import importlib
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any
from unittest.mock import patch

from puffer_ext.errors import UsageError
from puffer_ext.releases import refusal


class PufferLibUnavailableError(UsageError, ImportError):
    """PufferLib is absent, broken or of a version that stores experience differently."""


def import_quietly(name: str) -> Any:
    """Import a module, dropping its warnings and any change that it makes to their filters."""
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("ignore")
        return importlib.import_module(name)


def _import_pufferlib() -> tuple[Any, Any]:
    # Undoing these afterwards would not do: the link fails in a read-only directory, and the
    # signal handler outside the main thread.
    with patch("os.symlink"), redirect_stderr(io.StringIO()):
        package = import_quietly("pufferlib")
    if reason := refusal(str(getattr(package, "__version__", ""))):
        raise PufferLibUnavailableError(f"{reason}. `puffer-ext setup` replaces it with 3.0.")
    for name in ("emulation", "models", "sweep", "vector"):
        import_quietly(f"pufferlib.{name}")
    with patch("signal.signal"), patch("rich.traceback.install"):
        trainer = import_quietly("pufferlib.pufferl")
    if not hasattr(trainer, "PuffeRL"):
        raise ImportError(f"{trainer.__file__} has no PuffeRL, the trainer that puffer-ext extends")
    return package, trainer


def _explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "pufferlib":
        return "PufferLib is not installed. Run `puffer-ext setup` to build and install it."
    cause = f"{type(error).__name__}: {error}"
    if error.__context__ is not None:  # upstream hides the linker's message behind its own
        cause += f"; caused by: {error.__context__}"
    return (
        f"PufferLib is installed but cannot be used ({cause}). "
        "Run `puffer-ext setup` to build it against the installed torch and numpy."
    )


try:
    pufferlib, stock = _import_pufferlib()
except PufferLibUnavailableError:
    raise
except Exception as error:
    raise PufferLibUnavailableError(_explain(error)) from error

PACKAGE_DIR = Path(pufferlib.__file__).resolve().parent

# Upstream takes `nvcc` on PATH to mean that its CUDA kernel was built. Ask torch instead: a wrong
# yes crashes on a GPU, and a wrong no copies every minibatch to the host.
stock.ADVANTAGE_CUDA = stock.torch._C._dispatch_has_kernel_for_dispatch_key(
    "pufferlib::compute_puff_advantage", "CUDA"
)


def _is_fork() -> bool:
    """Whether this PufferLib comes from someone's sources, and not from the release."""
    origins = [
        found.read_text("direct_url.json") or "" for found in distributions(name="pufferlib")
    ]
    return (
        any('"dir_info"' in origin or '"vcs_info"' in origin for origin in origins)
        or (PACKAGE_DIR.parent / "setup.py").exists()
        or not (PACKAGE_DIR / "resources/shared").is_dir()
    )


_IS_FORK = _is_fork()


@contextmanager
def ocean_resources() -> Iterator[None]:
    """Make `resources/` resolve, for Ocean's C code, which opens maps and textures by that path.

    For the release this changes directory, which leaves no link behind. A fork's envs may open
    other relative paths too, so they stay here, and get the link that their own import makes.
    """
    before = os.getcwd()
    if _IS_FORK and (PACKAGE_DIR / "resources").is_dir():
        with suppress(OSError):  # it is there already, or this folder is read-only
            os.symlink(PACKAGE_DIR / "resources", "resources")
    needed = Path("resources" if _IS_FORK else "resources/shared")
    if not needed.is_dir() and (PACKAGE_DIR / "resources/shared").is_dir():
        os.chdir(PACKAGE_DIR)
    try:
        yield
    finally:
        os.chdir(before)

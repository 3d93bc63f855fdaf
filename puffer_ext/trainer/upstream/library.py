"""The one place that imports pufferlib, which it does without the import's side effects.

Left alone, the import links `resources` into the working directory, turns every RuntimeWarning into
an error, makes Ctrl-C exit with status 0, replaces the traceback hook and prints others' notices.
"""

import importlib
import io
import warnings
from contextlib import AbstractContextManager, chdir, nullcontext, redirect_stderr
from pathlib import Path
from typing import Any
from unittest.mock import patch

from puffer_ext.errors import UsageError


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
    version = str(getattr(package, "__version__", "unknown"))
    if not version.startswith("3."):
        raise ImportError(f"{package!r} has version {version}, and puffer-ext needs 3.x")
    for name in ("emulation", "models", "sweep", "vector"):
        import_quietly(f"pufferlib.{name}")
    with patch("signal.signal"), patch("rich.traceback.install"):
        return package, import_quietly("pufferlib.pufferl")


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
except Exception as error:
    raise PufferLibUnavailableError(_explain(error)) from error

PACKAGE_DIR = Path(pufferlib.__file__).resolve().parent

# Upstream takes `nvcc` on PATH to mean that its CUDA kernel was built. Ask torch instead: a wrong
# yes crashes on a GPU, and a wrong no copies every minibatch to the host.
stock.ADVANTAGE_CUDA = stock.torch._C._dispatch_has_kernel_for_dispatch_key(
    "pufferlib::compute_puff_advantage", "CUDA"
)


def ocean_resources() -> AbstractContextManager[None]:
    """Make `resources/` resolve, for Ocean's C code, which opens maps and textures by that path.

    This changes directory instead of linking, since raylib ends the process with C's `exit`, which
    would leave a link behind. A folder of PufferLib's resources that the user put here is kept.
    """
    return nullcontext() if Path("resources/shared").is_dir() else chdir(PACKAGE_DIR)

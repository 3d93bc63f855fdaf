"""What this machine has: a working PufferLib, a platform it builds on, compilers, CUDA."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from packaging.version import Version

from puffer_ext.cli.installer.packages import installed_version
from puffer_ext.errors import UsageError

_IMPORT_SECONDS = 300
_IMPORT_PUFFERLIB = """
import pufferlib.pufferl
try:
    import pufferlib.ocean.breakout.binding
except ModuleNotFoundError:
    pass  # Built without Ocean, which is its owner's choice.
"""


def pufferlib_fault() -> str | None:
    """Say why the installed PufferLib cannot be used, or return None if it can."""
    version = installed_version("pufferlib")
    if version is None:
        return "PufferLib is not installed"
    if Version(version).major != 3:
        return f"PufferLib {version} is installed, and puffer-ext needs 3.x"
    # In a child and a scratch folder: the import may crash, and it leaves a link where it runs.
    with tempfile.TemporaryDirectory() as scratch:
        try:
            child = subprocess.run(
                [sys.executable, "-c", _IMPORT_PUFFERLIB],
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_IMPORT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return f"PufferLib {version} did not import in {_IMPORT_SECONDS} s"
    if child.returncode == 0:
        return None
    last_line = child.stderr.strip().rpartition("\n")[2]
    cause = last_line if child.returncode > 0 else f"killed by signal {-child.returncode}"
    return f"PufferLib {version} does not import ({cause})"


def optimizer_works() -> bool:
    """Whether heavyball, which PufferLib leaves unpinned, has a sound default optimizer."""
    version = installed_version("heavyball")
    return version is not None and Version(version).major == 1


def check_platform() -> None:
    system = f"{platform.system()} {platform.machine()}"
    if system != "Linux x86_64":
        raise UsageError(
            f"Setup builds PufferLib on Linux x86_64 only, and this is {system}. Install "
            "PufferLib 3.0 by its own instructions (on Windows, use WSL). "
            "sb3_bridge needs no setup."
        )
    if sys.version_info >= (3, 13) and Version(installed_version("numpy") or "2").major >= 2:
        raise UsageError(
            "PufferLib 3.0 needs numpy 1.x, which supports Python up to 3.12, and this is Python "
            f"{platform.python_version()}. Make the environment with Python 3.11 or 3.12."
        )


def check_environment() -> None:
    if installed_version("torch") is None:
        raise UsageError("torch is not installed. Install the build that suits this machine first.")
    site = sysconfig.get_path("purelib")
    if sys.prefix != sys.base_prefix and not os.access(site, os.W_OK):
        raise UsageError(f"{site} is read-only. Run `puffer-ext setup` as its owner.")


def check_compilers() -> None:
    cure = "On Debian or Ubuntu: sudo apt install"
    for variable, language, default in (("CC", "C", "cc"), ("CXX", "C++", "c++")):
        setting = os.environ.get(variable, "").strip() or sysconfig.get_config_var(variable)
        program = shlex.split(setting or default)[0]
        if shutil.which(program) is None:
            raise UsageError(
                f"Building PufferLib needs a {language} compiler, and {program!r} was not found. "
                f"Install one, or name it in {variable}. {cure} build-essential"
            )
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.exists():
        raise UsageError(
            f"Building PufferLib needs Python's headers, and {header} is missing. "
            f"{cure} python{sysconfig.get_python_version()}-dev"
        )


def cuda_architectures() -> tuple[str, str]:
    """Return the GPU architectures to compile for ("" for none), and the reason in words.

    PufferLib compiles CUDA code whenever nvcc is on PATH, which fails unless torch matches it.
    """
    import torch

    if torch.version.cuda is None:
        return "", "this torch has no CUDA"
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        return "", "nvcc is not on PATH"
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    if not re.search(rf"release {torch.version.cuda.partition('.')[0]}\.", banner):
        return "", f"{nvcc} does not match torch's CUDA {torch.version.cuda}"
    present = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or ";".join(
        f"{major}.{minor}+PTX" for major, minor in sorted(present)
    )
    if not architectures:
        return "", "no GPU is visible and TORCH_CUDA_ARCH_LIST is not set"
    return architectures, f"for {architectures}"

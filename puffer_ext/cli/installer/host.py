"""What this machine has: a working PufferLib, a platform it builds on, compilers, CUDA."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from puffer_ext.cli.installer.packages import BUILT_AGAINST, installed_version
from puffer_ext.errors import UsageError
from puffer_ext.releases import heavyball_for, refusal

_IMPORT_SECONDS = 300
_IMPORT_PUFFERLIB = """
from pufferlib.pufferl import PuffeRL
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
    if reason := refusal(version):
        return reason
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


def missing_optimizer() -> str | None:
    """The heavyball that a working PufferLib needs for its default optimizer, if it lacks it."""
    spec = find_spec("pufferlib")
    assert spec and spec.submodule_search_locations
    trainer = Path(next(iter(spec.submodule_search_locations)), "pufferl.py")
    needed = heavyball_for(trainer.read_text(encoding="utf-8"))
    version = installed_version("heavyball")
    return None if version and Requirement(needed).specifier.contains(version, True) else needed


def check_platform() -> None:
    system = f"{platform.system()} {platform.machine()}"
    if system != "Linux x86_64":
        raise UsageError(
            f"Setup builds PufferLib on Linux x86_64 only, and this is {system}. Install "
            "PufferLib 3.0 by its own instructions (on Windows, use WSL). "
            "sb3_bridge needs no setup."
        )


def check_environment() -> None:
    for name in BUILT_AGAINST:
        if installed_version(name) is None:
            raise UsageError(f"{name} is not installed. Install a build that suits this machine.")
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


class Cuda(NamedTuple):
    """What to compile CUDA code with. It is false if there is to be none."""

    reason: str
    architectures: str = ""
    home: str = ""

    def __bool__(self) -> bool:
        return bool(self.architectures)


def find_cuda() -> Cuda:
    """PufferLib would compile with whichever nvcc torch finds, which fails unless the two match."""
    import torch

    if torch.version.cuda is None:
        return Cuda("this torch has no CUDA")
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    places = [*(os.path.join(home, "bin") for home in homes), None]
    compilers = [nvcc for place in places if (nvcc := shutil.which("nvcc", path=place))]
    if not compilers:
        return Cuda("nvcc is neither on PATH nor in CUDA_HOME")
    release = f"release {torch.version.cuda.partition('.')[0]}."
    nvcc = next((nvcc for nvcc in compilers if release in _banner(nvcc)), None)
    if nvcc is None:
        return Cuda(f"{compilers[0]} does not match torch's CUDA {torch.version.cuda}")
    present = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or ";".join(
        f"{major}.{minor}+PTX" for major, minor in sorted(present)
    )
    if not architectures:
        return Cuda("no GPU is visible and TORCH_CUDA_ARCH_LIST is not set")
    return Cuda(f"for {architectures}, with {nvcc}", architectures, str(Path(nvcc).parents[1]))


def _banner(nvcc: str) -> str:
    return subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout

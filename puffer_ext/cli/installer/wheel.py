"""Fetch PufferLib's source, verify it, and build it into a cached wheel.

The environment is not touched: the build's own setuptools goes in a scratch folder.
"""

import hashlib
import os
import platform
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path

from puffer_ext.cli.installer.host import Cuda
from puffer_ext.cli.installer.packages import installed_version, pip
from puffer_ext.cli.installer.steps import Steps
from puffer_ext.cores import usable_cores
from puffer_ext.errors import UsageError

VERSION = "3.0.0"
SHA256 = "7df3a3e3f5f894d78d2a1f5374097890aec01473183e748abefe4f3faa10eaa9"
# setuptools is due to drop the licence table that the sdist uses.
BUILD_TOOLS = ("setuptools==79.0.1",)

# pip asks an sdist's build backend for its metadata, and the real one runs a setup.py that
# downloads from GitHub. This one answers from PKG-INFO, so pip's index settings still apply.
_STAND_IN_BACKEND = """
import pathlib, shutil

def prepare_metadata_for_build_wheel(metadata_directory, config_settings=None):
    folder = pathlib.Path(metadata_directory, "pufferlib.dist-info")
    folder.mkdir()
    shutil.copy("PKG-INFO", folder / "METADATA")
    return folder.name
"""
_BUILD = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"


def cache_folder(architectures: str) -> Path:
    """The folder for a wheel built here. Its name covers everything that the binaries depend on."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    torch = f"torch{installed_version('torch')}"
    numpy = str(installed_version("numpy")).partition(".")[0]
    inputs = (SHA256, BUILD_TOOLS, numpy, sysconfig.get_config_var("SOABI"), platform.libc_ver())
    digest = hashlib.sha256(repr((inputs, torch, architectures)).encode()).hexdigest()[:12]
    return root / "puffer-ext" / f"py{sysconfig.get_python_version()}-{torch}-{digest}"


def cached(folder: Path) -> Path | None:
    """The wheel in `folder`, if there is one and it is whole."""
    for wheel in folder.glob("*.whl"):
        try:
            with zipfile.ZipFile(wheel) as archive:
                if archive.testzip() is None:
                    return wheel
        except (zipfile.BadZipFile, zlib.error, EOFError):
            continue
    return None


def build(steps: Steps, cuda: Cuda, scratch: Path) -> Path:
    """Build the wheel into its cache folder."""
    folder, scratch = cache_folder(cuda.architectures), Path(tempfile.mkdtemp(dir=scratch))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(dir=folder)
    except OSError as error:
        raise UsageError(
            f"Cannot keep the built wheel in {folder} ({error.strerror}). "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    with staging as staged:
        source = prepared_source(steps, scratch, bool(cuda))
        tools = scratch / "tools"
        options = ["--no-deps", "--no-compile", "--no-user", f"--target={tools}"]
        steps.run(
            "Fetching the build tools",
            pip("install", *options, *BUILD_TOOLS),
            env={"PIP_CONSTRAINT": os.devnull},  # The user's pins are for their environment.
        )
        steps.run(
            "Compiling PufferLib",
            [sys.executable, "-c", _BUILD, Path(staged).absolute()],
            cwd=source,
            env={
                **_first_on_path(tools),
                **dict.fromkeys(("DEBUG", "NO_OCEAN", "NO_TRAIN"), "0"),  # setup.py's switches
                "TORCH_CUDA_ARCH_LIST": cuda.architectures,
                **({"CUDA_HOME": cuda.home} if cuda else {}),
            },
        )
        (wheel,) = Path(staged).glob("*.whl")
        return wheel.replace(folder / wheel.name)


def prepared_source(steps: Steps, scratch: Path, cuda: bool) -> Path:
    source = _unpack(_fetch(steps, scratch), scratch)
    _prepare(source, cuda)
    return source


def _fetch(steps: Steps, scratch: Path) -> Path:
    backend = scratch / "backend" / "setuptools"
    backend.mkdir(parents=True)
    (backend / "__init__.py").touch()
    (backend / "build_meta.py").write_text(_STAND_IN_BACKEND)
    wanted = scratch / "sdist.txt"
    wanted.write_text(f"pufferlib=={VERSION} --hash=sha256:{SHA256}\n")
    options = ["--no-deps", "--no-build-isolation", "--no-binary=pufferlib", "--require-hashes"]
    steps.run(
        f"Fetching and verifying PufferLib {VERSION}",
        pip("download", *options, "--requirement", wanted, "--dest", scratch),
        env=_first_on_path(backend.parent),
    )
    return scratch / f"pufferlib-{VERSION}.tar.gz"


def _unpack(sdist: Path, scratch: Path) -> Path:
    with tarfile.open(sdist) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
        archive.extractall(scratch)
    return scratch / f"pufferlib-{VERSION}"


def _prepare(source: Path, cuda: bool) -> None:
    """Make the source build with no download, on every core, and for the CPU unless `cuda`."""
    # setup.py downloads each of these unless it exists. Only impulse_wars uses any of them.
    for library in ("raylib-5.5_webassembly", "box2d-web", "box2d-linux-amd64"):
        (source / library).mkdir(exist_ok=True)
    (source / "pufferlib/ocean/impulse_wars/binding.c").unlink()
    script = source / "setup.py"
    text = script.read_bytes().replace(b'shutil.which("nvcc")', b"%r" % cuda)
    # Its code suits the NumPy that it is built against, and the bound would have pip replace that.
    script.write_bytes(text.replace(b"numpy<2.0", b"numpy"))
    cores = min(usable_cores(), 8)
    (source / "setup.cfg").write_text(f"[build_ext]\nparallel = {cores}\n")


def _first_on_path(folder: Path) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}

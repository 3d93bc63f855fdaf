"""`puffer-ext setup`: build and install PufferLib against the installed torch and NumPy."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from puffer_ext.cli import link
from puffer_ext.cli.installer import host, packages, wheel
from puffer_ext.cli.installer.steps import LOG_HINT, Steps
from puffer_ext.cli.parser import Parser
from puffer_ext.errors import UsageError
from puffer_ext.tables import say


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    for path in options.constraint:
        if not path.is_file():
            raise UsageError(f"--constraint: there is no file {str(path)!r}.")
    fault = "A rebuild was asked for" if options.rebuild else host.pufferlib_fault()
    optimizer = None if fault else host.missing_optimizer()
    if not (fault or optimizer):
        say(
            f"PufferLib {packages.installed_version('pufferlib')} works here. Nothing to do for it."
        )
        return _compile(options)
    say(f"{fault}." if fault else f"PufferLib works, but its default optimizer needs {optimizer}.")
    if fault:
        host.check_platform()
    host.check_environment()

    descriptor, log = tempfile.mkstemp(prefix="puffer-ext-setup-", suffix=".log")
    os.close(descriptor)
    try:
        with tempfile.TemporaryDirectory(prefix="puffer-ext-") as scratch:
            _set_up(options, optimizer, Steps(Path(log)), Path(scratch))
    except UsageError:
        os.remove(log)
        raise
    os.remove(log)  # It outlives only a step that failed or was interrupted.
    return _compile(options)


# It takes this process's path. Under `-m`, a clone in the working directory would come first, and
# would get the kernels in place of the installed package.
_COMPILE = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from puffer_ext.cli.main import main; sys.exit(main(['compile']))"
)


def _compile(options: argparse.Namespace) -> int:
    """In a new process, as this one may have imported what has since been replaced."""
    if not options.dry_run and find_spec("numba"):
        command = [sys.executable, "-c", _COMPILE, *filter(None, sys.path)]
        if subprocess.call(command):
            say("The kernels will be compiled when they are first needed instead.")
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="puffer-ext setup",
        description=f"Fetch, verify, build and install PufferLib {wheel.VERSION} against the "
        "installed torch and NumPy, and then run `puffer-ext compile`. It needs only a package "
        "index, never prompts, and leaves a working PufferLib alone.",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="say what would change, and change nothing"
    )
    parser.add_argument(
        "--rebuild", action="store_true", help="build again, even if PufferLib works or is cached"
    )
    parser.add_argument(
        "--allow-conflicts",
        action="store_true",
        help="go on even if an installed package needs a version that is replaced",
    )
    parser.add_argument(
        "--constraint",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="a pip constraints file for the packages that PufferLib needs",
    )
    return parser


def _set_up(
    options: argparse.Namespace, optimizer: str | None, steps: Steps, scratch: Path
) -> None:
    """Install that optimizer, or else PufferLib. Installing comes last, so that a failed build
    leaves the environment as it was.
    """
    built, replace = None, optimizer is None
    if replace:
        cuda = host.find_cuda()
        built = None if options.rebuild else wheel.cached(wheel.cache_folder(cuda.architectures))
        if built:
            say(f"Using the wheel built earlier: {built}")
        else:
            host.check_compilers()
            say(
                f"Building against torch {packages.installed_version('torch')} and NumPy "
                f"{packages.installed_version('numpy')}, "
                f"{'with' if cuda else 'without'} CUDA kernels: {cuda.reason}. "
                "It takes a few minutes."
            )

    wanted = [optimizer] if optimizer else packages.requirements()
    plan = packages.resolve(steps, wanted, options.constraint, scratch)
    changes = {**plan, "pufferlib": wheel.VERSION} if replace else plan
    say(packages.describe(changes))
    if conflicts := packages.conflicts(changes):
        if not options.allow_conflicts:
            conflicts += (
                "\nGive PufferLib a virtual environment of its own, or add --allow-conflicts to "
                "install it here although they may stop working."
            )
            if not options.dry_run:
                raise UsageError(f"Nothing was changed. {conflicts}")
        say(conflicts)
    if options.dry_run:
        say("This was a dry run: nothing was changed.")
        return

    # Exact versions and no second resolution: what was printed is what gets installed.
    targets: list[str | Path] = [f"{name}=={version}" for name, version in plan.items()]
    if replace:
        targets.append(built or _build(steps, cuda, scratch))
    was_linked = link.is_linked()
    steps.run("Installing", packages.pip("install", "--no-deps", "--force-reinstall", *targets))
    importlib.invalidate_caches()
    if was_linked:
        link.set_linked(True)  # pip has just written upstream's script again.
    if fault := host.pufferlib_fault():
        raise ChildProcessError(
            f"After installing, {fault}. Try `puffer-ext setup --rebuild`. "
            f"The log is in {steps.log}"
        )
    say("PufferLib is ready. Try: puffer-ext probe puffer_breakout")


def _build(steps: Steps, cuda: host.Cuda, scratch: Path) -> Path:
    if cuda:
        try:
            return wheel.build(steps, cuda, scratch)
        except ChildProcessError as error:  # as when gcc is too new for nvcc
            say(
                f"{str(error).rpartition(LOG_HINT)[0]}Building without CUDA kernels instead. "
                "Training on a GPU works, with advantages computed on the CPU. Once the cause "
                "above is mended, run `puffer-ext setup --rebuild`."
            )
    return wheel.build(steps, host.Cuda("the build with them failed"), scratch)

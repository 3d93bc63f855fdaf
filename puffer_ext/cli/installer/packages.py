"""Ask pip what installing would change, and say so before anything is changed."""

import importlib.metadata
import importlib.util
import json
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from puffer_ext.cli.installer.steps import Steps
from puffer_ext.errors import UsageError

# PufferLib 3.0.0's own requirements, less its bound on NumPy. Where its range is open at the bottom
# or admits a release that fails, the one that works is named.
_PUFFERLIB_NEEDS = (
    "gym==0.23.0",
    "gymnasium==0.29.1",
    "pettingzoo==1.24.1",
    "shimmy[gym-v21]==1.3.0",
    "heavyball==1.7.2",
    "imageio",
    "neptune",
    "psutil",
    "pynvml",
    "pyro-ppl",
    "rich",
    "rich-argparse",
    "setuptools",
    "wandb",
)
# Kept working, if it is installed. Recent releases register no game with this gymnasium.
_ATARI = "ale-py>=0.9.0,<0.11"
BUILT_AGAINST = ("torch", "numpy")


def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def requirements() -> list[str]:
    """What PufferLib needs in this environment."""
    return [*_PUFFERLIB_NEEDS, *([_ATARI] if installed_version("ale-py") else [])]


def pip(*arguments: str | Path) -> list[str | Path]:
    """The command that runs pip on this environment, also where it has no pip, as under uv."""
    return [*_find_pip(), "--no-input", "--disable-pip-version-check", *arguments]


def _find_pip() -> list[str | Path]:
    if (spec := importlib.util.find_spec("pip")) and spec.origin:
        return [sys.executable, Path(spec.origin).parent]  # -m would run a pip.py that lies here
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    for folder in filter(None, (bundled, sysconfig.get_config_var("WHEEL_PKG_DIR"))):
        if wheel := next(Path(folder).glob("pip-*.whl"), None):
            return [sys.executable, wheel / "pip"]
    if elsewhere := shutil.which("pip3") or shutil.which("pip"):
        return [elsewhere, "--python", sys.executable]
    raise UsageError(
        f"Setup needs pip, and found none for {sys.executable}. "
        "Install it, for example with `uv pip install pip`."
    )


def resolve(
    steps: Steps, wanted: Sequence[str], constraints: Sequence[Path], scratch: Path
) -> dict[str, str]:
    """Return the version of each package that pip would install or replace to satisfy `wanted`.

    torch and NumPy stay as they are, since PufferLib is built against them.
    """
    kept = [f"{name}=={installed_version(name)}" for name in BUILT_AGAINST]
    report = scratch / "report.json"
    options = [f"--constraint={path}" for path in constraints]
    steps.run(
        "Working out what to install",
        pip("install", "--dry-run", "--report", report, *options, *wanted, *kept),
    )
    chosen = (item["metadata"] for item in json.loads(report.read_bytes())["install"])
    return {canonicalize_name(package["name"]): package["version"] for package in chosen}


def describe(plan: Mapping[str, str]) -> str:
    """Say which installed versions `plan` changes, and what it adds."""
    before = {name: installed_version(name) for name in sorted(plan)}
    changed = [
        f"{name} {old} -> {plan[name]}" + (" (rebuilt)" if old == plan[name] else "")
        for name, old in before.items()
        if old
    ]
    added = [f"{name} {plan[name]}" for name, old in before.items() if not old]
    lines = [
        _listing("Installed versions that change:", changed) or "No installed version changes."
    ]
    if added:
        lines.append(f"New packages: {', '.join(added)}")
    return "\n".join(lines)


def _listing(heading: str, items: Sequence[str]) -> str:
    return "\n  ".join([heading, *items]) if items else ""


def conflicts(plan: Mapping[str, str]) -> str:
    """List the installed packages whose needs are met now and not after `plan`, or return ""."""
    found = set()
    for package in importlib.metadata.distributions():
        name = package.metadata["Name"]
        if not name or canonicalize_name(name) in plan:
            continue
        for needed in _unconditional(package.requires or ()):
            new = plan.get(canonicalize_name(needed.name))
            if new and not _allows(needed, new) and _allows(needed, installed_version(needed.name)):
                found.add(f"{name} {package.version} needs {needed.name}{needed.specifier}")
    return _listing("These installed packages would lose a version that they need:", sorted(found))


def _allows(needed: Requirement, version: str | None) -> bool:
    return version is not None and needed.specifier.contains(version, prereleases=True)


def _unconditional(lines: Iterable[str]) -> Iterable[Requirement]:
    for line in lines:
        try:
            needed = Requirement(line)
        except InvalidRequirement:
            continue  # Old packages have such lines, and they are no concern of ours.
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            yield needed

"""What the package declares matches what it imports and what the tests run on."""

import re
import sys
from importlib import resources
from importlib.metadata import packages_distributions

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from puffer_ext.cli.installer import packages, wheel
from tests.project.repository import ROOT
from tests.project.test_imports import all_imports

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
DECLARED = [
    Requirement(line) for lines in (PROJECT["dependencies"], *EXTRAS.values()) for line in lines
]


def pins_in(*paths):
    text = "".join((ROOT / path).read_text() for path in paths)
    return dict(re.findall(r"([\w-]+)==([\w.]+)", text))


PINS = pins_in("constraints.txt", "Makefile")


def test_every_lower_bound_is_a_version_that_ci_runs():
    oldest = pins_in(".ci/oldest.txt") | {"heavyball": PINS["heavyball"], "pufferlib": "3.0"}
    del oldest["tensordict"]  # which comes with TorchRL
    bounds = {
        needed.name: bound.version
        for needed in DECLARED
        for bound in needed.specifier
        if bound.operator == ">="
    }
    assert bounds == oldest


def test_the_pins_are_within_the_bounds_and_triton_has_none():
    for needed in DECLARED:
        if needed.name not in ("puffer-ext", "pufferlib"):
            assert needed.specifier.contains(PINS[needed.name]), needed
        assert needed.name != "triton" or not needed.specifier


def test_the_pins_satisfy_what_setup_installs():
    for line in [*packages.requirements(), *wheel.BUILD_TOOLS]:
        needed = Requirement(line)
        assert needed.specifier.contains(PINS[needed.name]), needed


def test_the_promised_extras_exist():
    ours = {"puffer", "gpu", "contrib", "atari", "bench", "torchrl"}
    from_sb3_extra_buffers = {"fast", "extra", "isal", "numba", "zstd", "lz4", "vizdoom"}
    assert ours | from_sb3_extra_buffers <= set(EXTRAS)
    for needed in DECLARED:
        if needed.name == "puffer-ext":
            assert needed.extras <= set(EXTRAS)


def test_every_library_that_the_source_imports_is_declared_or_comes_with_pufferlib():
    known = {canonicalize_name(needed.name) for needed in DECLARED}
    known |= {Requirement(line).name for line in packages.requirements()}
    known |= {"llvmlite", "cloudpickle", "tensordict"}  # numba's, gymnasium's and TorchRL's
    providers = packages_distributions()
    libraries = {name.split(".")[0] for _, name in all_imports()}
    for library in libraries - sys.stdlib_module_names - {"puffer_ext", "sb3_bridge"}:
        assert known & set(map(canonicalize_name, providers.get(library, ()))), library


def test_configs_and_type_markers_are_package_data():
    assert (resources.files("puffer_ext.configs") / "quickstart.ini").is_file()
    assert (resources.files("puffer_ext") / "py.typed").is_file()
    assert (resources.files("sb3_bridge") / "py.typed").is_file()

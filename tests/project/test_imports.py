"""Imports point one way, and importing the SB3 side leaves the process as it was."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from puffer_ext.codec.runtime import jit
from tests.project.repository import ROOT

# A part may import itself and parts on earlier lines, never those on its own line or later ones.
LAYERS = [
    ["errors", "forking", "configs", "cores", "releases", "subclassing", "tables"],
    ["atomic", "codec"],
    ["memory", "runs"],
    ["engines"],
    ["auto"],
    ["store"],
    ["files", "device"],
    ["arrays"],
    ["trainer", "sb3_bridge", "torchrl"],
    ["cli"],
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}
# Each reader of an earlier format belongs to the layer that calls it, and is only kept apart.
LEGACY = {"state_v1": "store", "two_stores": "files", "orders": "arrays"}
CORE = "codec", "memory", "engines", "auto"
SCRIPT_GUARD = "__name__ == '__main__'"
SOURCES = sorted(
    path for top in ("puffer_ext", "sb3_bridge") for path in (ROOT / top).rglob("*.py")
)


def part_of(module):
    """The part that holds a dotted name; None for other libraries and the package root."""
    top, _, rest = module.partition(".")
    if top != "puffer_ext":
        return top if top == "sb3_bridge" else None
    part = rest.partition(".")[0]
    if not part or part.startswith("__"):
        return None
    if part == "legacy":
        return LEGACY.get(rest.partition(".")[2].partition(".")[0], part)
    return "trainer" if part in ("pufferl", "vector") else part


def imported_by(node, package, guards=(SCRIPT_GUARD,)):
    """Every name imported under `node`, in functions too, but not under one of those guards."""
    if isinstance(node, ast.If) and ast.unparse(node.test) in guards:
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imported_by(child, package, guards)


def all_imports(guards=(SCRIPT_GUARD,)):
    for path in SOURCES:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for name in imported_by(ast.parse(path.read_bytes()), module.rpartition(".")[0], guards):
            yield module, name


def points_the_wrong_way(module, name):
    source, target = part_of(module), part_of(name)
    if target is None or target == source:
        return False
    if source is None:  # the root offers the arrays, and imports them when they are first used
        return target not in ("arrays", "forking")
    return HEIGHT[target] >= HEIGHT[source]


def test_imports_point_one_way():
    assert [pair for pair in all_imports() if points_the_wrong_way(*pair)] == []


@pytest.mark.parametrize(
    ("module", "source", "wrong"),
    [
        ("puffer_ext.codec.x", "from ..store import HostStore", True),
        ("puffer_ext.files.x", "def f():\n    from puffer_ext import device", True),
        ("puffer_ext.codec.x", "if TYPE_CHECKING:\n    import puffer_ext.store", True),
        ("puffer_ext.legacy.state_v1", "from puffer_ext.files import container", True),
        ("puffer_ext.store.x", "from puffer_ext.legacy import orders", True),
        ("sb3_bridge.x", "import puffer_ext.pufferl", True),
        ("puffer_ext.__init__", "from puffer_ext import store", True),
        ("puffer_ext.store.x", "from puffer_ext.codec import parse_method", False),
    ],
)
def test_the_direction_check_sees_each_form_of_import(module, source, wrong):
    (name,) = imported_by(ast.parse(source), module.rpartition(".")[0])
    assert points_the_wrong_way(module, name) is wrong


def test_no_modules_need_each_other_at_run_time():
    modules = {module.removesuffix(".__init__") for module, _ in all_imports()}
    needs = defaultdict(set)
    for module, name in all_imports((SCRIPT_GUARD, "TYPE_CHECKING")):
        needed = name if name in modules else name.rpartition(".")[0]
        needs[module.removesuffix(".__init__")] |= {needed} - {module.removesuffix(".__init__")}
    order = list(TopologicalSorter(needs).static_order())  # raises on a cycle, and names it
    assert order.index("puffer_ext.codec.runtime.simd") < order.index("sb3_bridge.replay")


def test_the_kernel_cache_sees_every_file_that_a_kernel_can_take_a_constant_from():
    with_kernels = {module for module, name in all_imports() if name.endswith("runtime.jit.kernel")}
    assert {part_of(module) for module in with_kernels} == {*jit._KERNEL_FOLDERS}
    used = {
        part_of(name) for module, name in all_imports() if part_of(module) in jit._KERNEL_FOLDERS
    }
    assert used <= {None, "errors", "forking", "atomic", "cores", *jit._KERNEL_FOLDERS}


def test_only_one_module_imports_pufferlib():
    importers = {module for module, name in all_imports() if name.split(".")[0] == "pufferlib"}
    assert importers <= {"puffer_ext.trainer.upstream.library"}


def test_the_core_imports_no_framework():
    frameworks = {"torch", "stable_baselines3", "gymnasium", "triton"}
    assert not [
        (module, name)
        for module, name in all_imports()
        if part_of(module) in (None, "errors", *CORE, "store") and name.split(".")[0] in frameworks
    ]


def test_the_stores_leave_no_integer_type_to_the_platform():
    """NumPy 1 on Windows would pick int32, which overflows, and which the kernels do not take."""
    assert not [
        (path.name, node.lineno)
        for path in SOURCES
        if path.relative_to(ROOT).parts[1] in (*CORE[1:], "store", "device", "files", "arrays")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("np.arange", "np.cumsum", "np.prod")
        and "dtype" not in [keyword.arg for keyword in node.keywords]
    ]


IMPORT_THE_BRIDGE = """
import os, signal, sys, threading, warnings

import puffer_ext, puffer_ext.cli.main, puffer_ext.cli.setup
assert not {"torch", "numba", "pufferlib"} & set(sys.modules)

puffer_ext.zeros((2,), (3,), "u1")
assert "torch" not in sys.modules

import stable_baselines3  # What it does on import is not ours.
print("imported")
print("imported", file=sys.stderr)

def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    hooks = sys.excepthook, warnings.showwarning, threading.active_count()
    return {"handlers": handlers, "filters": list(warnings.filters), "hooks": hooks}

before = state()
import sb3_bridge, sb3_bridge.compressed, sb3_bridge.training_utils.atari
after = state()
for key in before:
    assert after[key] == before[key], [item for item in after[key] if item not in before[key]]
assert not {"pufferlib", "sb3_contrib"} & set(sys.modules)
"""


def test_importing_the_bridge_has_no_side_effects(tmp_path):
    child = subprocess.run(
        [sys.executable, "-u", "-c", IMPORT_THE_BRIDGE],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert child.returncode == 0, child.stderr
    assert child.stdout.endswith("imported\n")
    assert child.stderr.endswith("imported\n")
    assert list(tmp_path.iterdir()) == []

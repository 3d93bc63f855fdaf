"""Whatever a program can reach without an underscore in the public modules is in the manual."""

import importlib
import re
from inspect import isclass

import pytest

from tests.project.repository import ROOT

MODULES = [
    "puffer_ext",
    "puffer_ext.errors",
    "puffer_ext.files",
    "puffer_ext.pufferl",
    "puffer_ext.torchrl",
    "puffer_ext.vector",
    "sb3_bridge",
    "sb3_bridge.compressed",
    "sb3_bridge.compressed.compression_methods",
    "sb3_bridge.contrib",
    "sb3_bridge.training_utils.atari",
    "sb3_bridge.training_utils.buffer_warmup",
    "sb3_bridge.training_utils.eval_model",
]


def is_ours(owner):
    return owner.__module__.startswith(("puffer_ext", "sb3_bridge"))


def added_members(cls):
    """The methods and properties that upstream's base classes do not have."""
    ours = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    theirs = {name for base in cls.__mro__ if not is_ours(base) for name in vars(base)}
    return {name for name in ours - theirs if not name.startswith("_")}


@pytest.mark.parametrize("name", MODULES)
def test_the_manual_names_all_that_is_public(name):
    manual = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`.*?`", manual))))
    module = importlib.import_module(name)
    public = {name, *module.__all__}
    for value in (getattr(module, member) for member in module.__all__):
        public |= added_members(value) if isclass(value) else set()
    assert {word for word in public if word.rpartition(".")[2] not in documented} == set()

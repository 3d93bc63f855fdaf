"""Whatever a program can reach without an underscore in the public modules is in the reference."""

import importlib
import re
from inspect import isclass, isroutine, signature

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


REFERENCE = (ROOT / "docs/reference.md").read_text()
ENTRIES = dict(re.findall(r"(?m)^::: (\S+)\n(?:\s+options:\s+\{?members: \[(.*)\])?", REFERENCE))


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_names_all_that_is_public(name):
    documented = set(re.findall(r"\w+", REFERENCE))
    module = importlib.import_module(name)
    public = {name, *module.__all__}
    for value in (getattr(module, member) for member in module.__all__):
        if isclass(value) and not issubclass(value, tuple):
            public |= {own for own in added_members(value) if callable(getattr(value, own))}
    assert {word for word in public if word.rpartition(".")[2] not in documented} == set()


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_function_in_it_gives_its_arguments(entry):
    module, _, name = entry.rpartition(".")
    found = getattr(importlib.import_module(module), name)
    members = [getattr(found, own) for own in ENTRIES[entry].replace(",", " ").split()]
    for own in (found, *members):
        assert own.__doc__, own
        if isroutine(own) and name != "zeros_pair":  # which refers to `zeros`
            missing = {key for key in signature(own).parameters if f"{key}: " not in own.__doc__}
            assert missing <= {"self"}, own

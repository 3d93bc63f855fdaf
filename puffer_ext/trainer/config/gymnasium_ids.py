"""What a Gymnasium id means to the commands."""

from importlib.util import find_spec

import gymnasium

from puffer_ext.trainer.upstream.library import import_quietly

FACTORY = "gymnasium:make"


def full_id(name: str) -> str | None:
    """Return `name` as `gymnasium.make` takes it in any process, if it is an id.

    In `module:Name-v0`, the module registers the env once Gymnasium imports it.
    """
    module, colon, _ = name.partition(":")
    if colon and module.replace(".", "").isidentifier():
        return name
    if name not in gymnasium.registry and "-v" in name and find_spec("ale_py"):
        import_quietly("ale_py")
    if name not in gymnasium.registry:
        return None
    is_atari = str(gymnasium.registry[name].entry_point).startswith("ale_py")
    return f"ale_py:{name}" if is_atari else name

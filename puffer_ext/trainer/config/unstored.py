"""What a run cannot store: secrets and Python objects. Markers stand in until they are given."""

from collections.abc import Iterable, Mapping
from typing import Any

from puffer_ext.errors import UsageError
from puffer_ext.runs.masking import SECRET
from puffer_ext.trainer.config.flags import flag
from puffer_ext.trainer.config.values import KEYWORD_SECTIONS, OPTIONS, Settings

OBJECT = "<python object>"
# What a caller may build by hand, and the settings that it replaces: first the one that names its
# code, and then the section of that code's arguments.
BUILT_FROM = {
    "vecenv": ("env_factory", "env", "package", "vec"),
    "policy": ("policy_class", "policy", "policy_name", "rnn_name", "rnn", "load_model_path"),
}


def with_stand_ins(
    stored: Settings, unsaved: list[str], given: Settings, known: Settings, subclassed: bool
) -> Settings:
    """Add a marker for each of a run's unsaved objects that no default can replace."""
    needed = ("env_factory", "policy_class", "trainer_class", *KEYWORD_SECTIONS)
    for name in unsaved:
        if name in BUILT_FROM:
            name, section = BUILT_FROM[name][:2]
            if given.get(name) not in (None, stored.get(name)):  # those were for other code
                stored = {key: stored[key] for key in stored if not key.startswith(f"{section}.")}
        is_trainers_own = subclassed and name.startswith("train.") and name not in known
        if name.partition(".")[0] in needed or is_trainers_own:
            stored = stored | {name: OBJECT}
    return stored


def require_given(args: Mapping[str, Any], built: Iterable[str] = ()) -> None:
    """Refuse settings that still hold a marker, except those that the `built` objects replace."""
    unused = {key for name in built for key in BUILT_FROM[name]}
    settings: Settings = {}
    for key in args.keys() - unused:
        if isinstance(args[key], dict):
            settings |= {f"{key}.{name}": value for name, value in args[key].items()}
        else:
            settings[key] = args[key]
    if names := sorted(name for name, value in settings.items() if _holds_marker(value)):
        code = [flag(name) for name in names if name in OPTIONS]
        hint = f" {code[0]} takes module:attribute, or None for PufferLib's own." if code else ""
        raise UsageError(
            f"The run did not store {', '.join(names)}, as it stores no secrets and no objects "
            f"that a script built. Give {', '.join(map(flag, names))} again.{hint}"
        )


def _holds_marker(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_marker, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value in (SECRET, OBJECT)

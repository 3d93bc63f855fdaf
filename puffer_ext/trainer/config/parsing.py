"""From the entries of a file or the command line to settings, with mistakes named."""

from collections.abc import Iterable

from puffer_ext.errors import UsageError, suggestion
from puffer_ext.runs.ini import Entry
from puffer_ext.runs.masking import masked
from puffer_ext.trainer.config.flags import flag
from puffer_ext.trainer.config.values import (
    KEYWORD_SECTIONS,
    RANGE_KEYS,
    RUN_SECTIONS,
    Settings,
    parse_value,
)

_SECTIONS = ("base", *RUN_SECTIONS, "sweep")


def fold(name: str) -> str:
    return name.lower().replace("-", "_")


def last(entries: Iterable[Entry], name: str) -> str | None:
    """Return a setting of text that is needed before the others can be understood."""
    found = [entry for entry in entries if fold(entry.name) == name]
    return parse(found[-1:], {name: "" if "." in name else None}, is_file=False).get(name)


def parse(
    entries: Iterable[Entry], kinds: Settings, is_file: bool, subclassed: bool = False
) -> Settings:
    """Return the entries' values, each of the kind that `kinds` has under its name.

    `subclassed` says that the trainer is the user's own, and so may have settings of its own.
    """
    spellings = {fold(name): name for name in kinds}
    values: Settings = {}
    for entry in entries:
        name = spellings.get(fold(entry.name)) or _new_name(entry, kinds, is_file, subclassed)
        kind, text = kinds.get(name), entry.text
        if not text and not is_file:
            if not isinstance(kind, bool):
                raise UsageError(f"{entry.origin} needs a value.")
            text = "true"
        try:
            value = parse_value(name, text, kind, is_own=kind is None and name.startswith("train."))
        except UsageError as error:
            where = f"{entry.origin}: {name}" if is_file else entry.origin
            raise UsageError(f"{where} cannot be {masked(text[:80], name)!r}: {error}") from None
        if is_file and values.get(name, value) != value:
            shown = masked(values[name], name)
            raise UsageError(f"{entry.origin}: {name} is already {shown!r}. Keep one.")
        values[name] = value
    return values


def _new_name(entry: Entry, known: Settings, is_file: bool, subclassed: bool) -> str:
    """Return the name of a setting that has no default, if one may be added under that name."""
    name = fold(entry.name)
    section, *rest = name.split(".")
    is_key = bool(rest) and all(part.isidentifier() for part in rest)
    if is_key and section in KEYWORD_SECTIONS and len(rest) == 1:
        return f"{section}.{entry.name.partition('.')[2].replace('-', '_')}"
    # The keys of a nested dict are in lower case, as PufferLib gives them.
    if is_key and (section in KEYWORD_SECTIONS or (subclassed and section == "train")):
        return name
    if section == "sweep" and len(rest) == 3 and rest[2] in RANGE_KEYS:
        swept = f"{rest[0]}.{rest[1]}"
        if swept in known or rest[0] in KEYWORD_SECTIONS or (subclassed and rest[0] == "train"):
            return name
        raise UsageError(
            f"{entry.origin}: there is no setting {swept!r} to sweep.{suggestion(swept, known)}"
        )
    is_known_section = any(other.startswith(f"{section}.") for other in known)
    if is_file and rest and section not in _SECTIONS and not is_known_section:
        raise UsageError(
            f"{entry.origin}: unknown section [{section}].{suggestion(section, _SECTIONS)}"
        )
    spell = str if is_file else flag
    # The right key in the wrong section is likelier than a typo.
    key = name.rpartition(".")[2]
    misplaced = [other for other in known if other.endswith(f".{key}") and other != "vec.seed"]
    nearest = suggestion(spell(name), map(spell, misplaced)) or suggestion(
        spell(name), map(spell, known)
    )
    problem = (
        f"{entry.origin}: unknown setting {name!r}" if is_file else f"Unknown flag {entry.origin}"
    )
    raise UsageError(f"{problem}.{nearest}")

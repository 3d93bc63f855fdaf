"""Method names, as both ecosystems spell them."""

import re
import warnings
from dataclasses import dataclass
from numbers import Integral

from puffer_ext.codec.compressors.libraries import COMPRESSORS, has_isal
from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.errors import UsageError, suggestion

_NAMES = ("auto", "delta", "none", *COMPRESSORS)
_SPELLING = re.compile(rf"({'|'.join(_NAMES)})(?:/?(-?[0-9]{{1,9}}))?")


@dataclass(frozen=True)
class Method:
    name: str
    level: int | None = None

    @classmethod
    def of(cls, stage: Stage) -> "Method":
        return cls(stage.name, stage.level if stage.has_levels else None)

    def __str__(self) -> str:
        if self.level is None:
            return self.name
        return f"{self.name}{'/' if '-' in self.name else ''}{self.level}"

    @property
    def stage(self) -> Stage | None:
        if self.name not in COMPRESSORS:
            return None
        default = COMPRESSORS[self.name].default_level
        return Stage(self.name, default if self.level is None else self.level)


def parse_method(method: str | Method, level: int | None = None) -> Method:
    """Read a name such as "auto", "zstd-3" or "lz4-frame/1". A level in the name beats `level`."""
    if isinstance(method, Method) and level is None:
        return method
    text = str(method).strip().lower()
    spelled = _SPELLING.fullmatch(text)
    if spelled is None:
        raise UsageError(
            f"Unknown compression method {method!r}.{suggestion(text[:40], _NAMES)} The methods "
            "are auto, delta, none, zstd[N], lz4-frame[/N], lz4-block[/N], gzip[N], igzip[N], "
            "rle, rle-jit and rle-old."
        )
    name = spelled[1]
    levels = COMPRESSORS[name].levels if name in COMPRESSORS else range(0)
    if spelled[2] is not None:
        if name in ("auto", "delta"):  # sb3-extra-buffers lets its own methods ignore one
            raise UsageError(f"Compression method {method!r} takes no level. Use {name!r}.")
        level = int(spelled[2])
    if name == "igzip" and not has_isal():
        warnings.warn(
            "igzip needs the isal package (pip install isal). Using zlib, which writes the same "
            "format more slowly.",
            stacklevel=2,
        )
    if level is None or not levels:
        return Method(name)
    if not isinstance(level, Integral) or int(level) not in levels:
        raise UsageError(
            f"Level {level!r} is out of range for {name}. Use a whole number from {levels[0]} to "
            f"{levels[-1]}."
        )
    return Method(name, int(level))

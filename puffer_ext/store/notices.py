"""The two warnings that a store's arrays give, each once."""

from puffer_ext.errors import warn_caller
from puffer_ext.memory.limits import size_text

LARGE_BYTES = 256 << 20


class Notices:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def decoding_everything(self, shape: tuple[int, ...], size: int) -> None:
        if size > LARGE_BYTES:
            self._once(
                "large",
                f"This decodes all compressed observations of shape {shape}, which take "
                f"{size_text(size)} ({size / 2**20:,.0f} MiB). Index the rows that you need first.",
            )

    def copy_changed(self) -> None:
        self._once(
            "copy",
            "This changes only a copy of compressed observations, and the buffer is unchanged. "
            "Assign with one index: observations[i, j] = x, observations[:n] = 0 or "
            "observations[i] += 1. If the copy is what you mean, copy or clone it first.",
        )

    def _once(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warn_caller(message)

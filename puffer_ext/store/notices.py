"""The warnings that a store's arrays give, each once."""

from puffer_ext.errors import warn_caller
from puffer_ext.memory.limits import size_text

LARGE_BYTES = 256 << 20


class Notices:
    _given: tuple[str, ...] = ()
    _decoded = 0  # bytes, of whole arrays

    def decoding_everything(self, shape: tuple[int, ...], size: int, adds_up: bool) -> None:
        if adds_up:
            self._decoded += size
        if max(size, self._decoded) > LARGE_BYTES:
            self._once(
                "large",
                f"This decodes all compressed observations of shape {shape}, which take "
                f"{size_text(size)} ({size / 2**20:,.0f} MiB) each time. Index the rows that you "
                "need first, as in observations[rows].mean().",
            )

    def stepping_along_envs(self, steps: int, envs: int) -> None:
        self._once(
            "axis",
            f"These compressed observations save little. They take the axis of {steps:,} for time, "
            f"but the writes step along the axis of {envs:,}. If that one is time, name it with "
            "time_axis, as in zeros((envs, steps), ..., time_axis=1).",
        )

    def _once(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given += (kind,)
            warn_caller(message)

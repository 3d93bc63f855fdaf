"""The methods that every compressed replay buffer has for files and for stock buffers."""

from typing import Any, Self, SupportsIndex

import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from puffer_ext.atomic import StrPath, atomic_write
from puffer_ext.files import checks, container
from puffer_ext.files.buffer import SavedBuffer
from sb3_bridge.persistence import pickles, stock
from sb3_bridge.persistence.recordings import import_recording
from sb3_bridge.persistence.snapshots import JSON_INFOS, fill, snapshot
from sb3_bridge.persistence.variants import arguments, class_to_build


class Persistent:
    """Saving, loading, import and export. It comes first among a replay class's bases."""

    def save(self, path: StrPath) -> None:
        """Write the filled rows, still compressed, to `path`. A failure leaves an earlier file."""
        contents = snapshot(self, JSON_INFOS).contents()
        with atomic_write(path) as file:
            container.write(file, contents, "Saving a replay buffer")

    @classmethod
    def load(
        cls,
        path: StrPath,
        device: torch.device | str = "auto",
        *,
        env: VecEnv | None = None,
        decode: str | None = None,
    ) -> Self:
        """Read a file that `save` wrote. No code in it is run.

        `CompressedReplayBuffer.load` gives the class that was saved, whichever it was. A hindsight
        buffer needs `env`, or `set_env` later, to compute rewards. `decode` replaces the saved one.
        """
        with container.opened(path) as file:
            saved = SavedBuffer.read(file)
        with checks.naming(path):
            buffer_class = class_to_build(cls, saved.variant)
            size = arguments(buffer_class, saved, saved.rows, saved.envs, env)
            settings = saved.settings | ({"decode": decode} if decode else {})
            buffer = buffer_class(**size, **settings, device=device)
            fill(buffer, saved, JSON_INFOS)
        return buffer

    @classmethod
    def from_buffer(cls, buffer: ReplayBuffer, **options: Any) -> Self:
        """Return a compressed copy of a stock buffer, which gives the same samples.

        `options` are those of compression, such as `compression_method`.
        """
        return stock.compress(cls, buffer, options)

    def to_stock(self) -> ReplayBuffer:
        """Return an uncompressed copy, of Stable-Baselines3's own class."""
        return stock.decompress(self)

    @classmethod
    def from_recording(
        cls, directory: StrPath, buffer_size: int | None = None, n_envs: int = 1, **kwargs: Any
    ) -> Self:
        """Return a buffer of the true transitions that `--record` wrote to `directory`.

        It is just large enough for them, unless `buffer_size` leaves room for more or keeps only
        the newest. `n_envs` is that of the model that will add to it. `kwargs` go to the class.
        """
        return import_recording(cls, directory, buffer_size, n_envs, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return pickles.reduce(self)

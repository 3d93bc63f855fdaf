"""The methods that every compressed replay buffer has for files and for stock buffers."""

import os
from numbers import Integral
from pathlib import Path
from typing import Any, BinaryIO, SupportsIndex

import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv
from typing_extensions import Self

from puffer_ext.atomic import StrPath, atomic_write
from puffer_ext.errors import UsageError, warn_caller
from puffer_ext.files import container
from puffer_ext.files.buffer import SavedBuffer
from sb3_bridge.base import Compression
from sb3_bridge.options import folder_of, parse_options
from sb3_bridge.persistence import pickles, stock
from sb3_bridge.persistence.recordings import import_recording
from sb3_bridge.persistence.resizing import copy_newest
from sb3_bridge.persistence.snapshots import JSON_INFOS, beyond_a_file, fill, snapshot, while_still
from sb3_bridge.persistence.variants import arguments, build, class_to_build


class Persistent:
    """Saving, loading, import and export. It comes first among a replay class's bases."""

    _compression: Compression

    def save(self, path: StrPath) -> None:
        """Write the filled rows, still compressed, to `path`. A failure leaves an earlier file."""
        self._compression.lock.read(_save, self, path)

    @classmethod
    def load(
        cls,
        path: StrPath,
        device: torch.device | str = "auto",
        *,
        env: VecEnv | None = None,
        buffer_size: int | None = None,
        **options: Any,
    ) -> Self:
        """Read a file that `save` wrote. No code in it is run.

        `CompressedReplayBuffer.load` gives the class that was saved, whichever it was. A hindsight
        buffer needs `env`, or `set_env` later, to compute rewards. A smaller `buffer_size` keeps
        the newest transitions. `options` are those of compression, and replace the saved ones. With
        `storage_dir` the observations go straight to that folder.
        """
        if buffer_size is not None and (not isinstance(buffer_size, Integral) or buffer_size < 1):
            raise UsageError(f"buffer_size={buffer_size!r} must be a whole number, 1 or more.")
        parsed = parse_options(
            {name: value for name, value in options.items() if value is not None}
        )
        given = {name: value for name, value in parsed.items() if options.get(name) is not None}
        folder = folder_of(options)
        refuse_folder(path)
        with container.opened(os.path.expanduser(path)) as file:
            return read_buffer(cls, file, device, env, folder, buffer_size, **given)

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

    def __copy__(self) -> Self:
        return pickles.copied(self)


def refuse_folder(path: StrPath) -> None:
    if os.path.isdir(os.path.expanduser(path)):
        raise UsageError(
            f"Cannot read {path}: it is a folder, not a file. For a recording, use "
            "`model.replay_buffer = CompressedReplayBuffer.from_recording(folder)`."
        )


def _save(buffer: Any, path: StrPath) -> None:
    saved = snapshot(buffer, JSON_INFOS)
    attributes = {name: value for name, value in vars(buffer).items() if name != "_compression"}
    added, _ = beyond_a_file(buffer, saved, attributes)
    # A space of a class of its own comes back as the plain one, which holds the same values.
    lost = added.keys() - {"observation_space", "action_space"}
    if lost and not buffer._compression.said_unsaved:
        buffer._compression.said_unsaved = True
        warn_caller(
            f"A file does not keep these attributes of {type(buffer).__name__}: "
            f"{', '.join(sorted(lost))}. To keep them, pickle the buffer, as "
            "model.save_replay_buffer does."
        )

    def write() -> None:
        contents = saved.contents()
        with atomic_write(os.path.expanduser(path)) as file:
            container.write(file, contents, "Saving a replay buffer")

    while_still(buffer, saved, write)


def read_buffer(
    called_on: type,
    file: BinaryIO,
    device: Any,
    env: Any,
    folder: Path | None,
    buffer_size: int | None = None,
    **settings: Any,
) -> Any:
    saved = SavedBuffer.read(file, folder)
    buffer_class = class_to_build(called_on, saved.variant)
    settings = (
        saved.settings | settings | {"device": device} | ({"storage": "host"} if folder else {})
    )
    rows = saved.rows if buffer_size is None else max(int(buffer_size) // saved.envs, 1)  # as stock
    method = saved.settings["compression_method"]

    def empty(rows: int, **changed: Any) -> Any:
        buffer = build(
            buffer_class, arguments(buffer_class, saved, rows, saved.envs, env) | settings | changed
        )
        buffer._compression.folder = folder
        return buffer

    if (rows, settings["compression_method"]) == (saved.rows, method):
        fill(buffer := empty(rows), saved, JSON_INFOS)
        return buffer
    buffer = empty(rows)
    fill(source := empty(saved.rows, compression_method=method, storage="host"), saved, JSON_INFOS)
    if rows == saved.rows:  # so every row keeps its place, and a seed gives the same batches
        stock.copy_all(source, buffer)
    else:
        copy_newest(source, buffer)
    return buffer

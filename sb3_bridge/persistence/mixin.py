"""The methods that every compressed replay buffer has for files and for stock buffers."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, SupportsIndex

import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv
from typing_extensions import Self

from puffer_ext.atomic import StrPath, atomic_write
from puffer_ext.errors import UsageError
from puffer_ext.files import container
from puffer_ext.files.buffer import SavedBuffer
from sb3_bridge.base import Compression
from sb3_bridge.options import folder_of, parse_options, require_count
from sb3_bridge.persistence import pickles, stock
from sb3_bridge.persistence.attributes import own_attributes, set_own_attributes
from sb3_bridge.persistence.recordings import import_recording
from sb3_bridge.persistence.resizing import recoded, resized
from sb3_bridge.persistence.snapshots import JSON_INFOS, fill, snapshot, while_still
from sb3_bridge.persistence.variants import arguments, build, class_to_build


class Persistent:
    """Saving, loading, import and export. It comes first among a replay class's bases."""

    _compression: Compression

    def save(self, path: StrPath) -> None:
        """Write the filled rows, still compressed, to a checksummed file that runs no code.

        A subclass's own attributes are kept too, such as priorities.

        Args:
            path: The file to write. An earlier one is replaced only once the new one is whole.

        Raises:
            OSError: The file could not be written, or is read-only.
            UsageError: An attribute holds something other than NumPy arrays, numbers, strings,
                lists, tuples and dicts. Pickle such a buffer.
        """
        with atomic_write(os.path.expanduser(path)) as file:
            write_buffer(self, file)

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
        """Read a file that `save` wrote.

        Args:
            path: The file to read.
            device: Where samples go.
            env: For hindsight replay, which needs it, or a later `set_env`, to compute rewards.
            buffer_size: A new size. A smaller one keeps the newest transitions. A buffer with
                attributes of its own cannot be resized.
            **options: Those of `with_compression`, in place of the saved ones. With `storage_dir`
                the observations go straight to that folder.

        Returns:
            A buffer of the class that was saved, for the same number of envs. A subclass of yours
            is built with stock's arguments where it can be, and then gets its saved attributes.

        Raises:
            DamagedDataError: The file is not what was written.
            UsageError: It is another kind of file or is from a newer release, or an option cannot
                work.
        """
        if buffer_size is not None:
            require_count("buffer_size", buffer_size)
        if options.get("compression_kwargs") and not options.get("compression_method"):
            raise UsageError(
                "compression_kwargs would be ignored without a compression_method. "
                "Give the method with its level, as in compression_method='zstd9'."
            )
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
        """Compress a stock buffer. A subclass's own attributes are copied, as `save` keeps them.

        Args:
            buffer: One of SB3's replay buffers.
            **options: Those of `with_compression`.

        Returns:
            A copy that gives the same samples.

        Raises:
            UsageError: It is no replay buffer, `save` would refuse one of its attributes, or an
                option cannot work.
        """
        return stock.compress(cls, buffer, options)

    def to_stock(self) -> ReplayBuffer:
        """Decompress the buffer. A subclass's own attributes are not copied.

        Returns:
            A copy, of SB3's own class.

        Raises:
            UsageError: It is a Dict buffer with n-step returns, for which SB3 has no class.
        """
        return stock.decompress(self)

    @classmethod
    def from_recording(
        cls, directory: StrPath, buffer_size: int | None = None, n_envs: int = 1, **kwargs: Any
    ) -> Self:
        """Fill a buffer with the true transitions of a recording.

        Where an agent's steps break off, the row is marked as a timeout, so an n-step return stops
        there. `CompressedDictReplayBuffer` gives a Dict env's observations under their keys. A
        nested Dict loads only as flat rows.

        Args:
            directory: The folder that `--record` wrote to.
            buffer_size: By default it just fits them. A larger one leaves room to learn on, and a
                smaller one keeps the newest.
            n_envs: That of the model that will add to it. Each env gets the same number of
                transitions, so up to `n_envs - 1` of the oldest are left out.
            **kwargs: The class's other arguments.

        Returns:
            The buffer.

        Raises:
            UsageError: The folder has no recording that this class can hold.
            DamagedDataError: A shard is not what was written.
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


def write_buffer(buffer: Any, file: BinaryIO) -> None:
    buffer._compression.lock.read(_write, buffer, file)


def _write(buffer: Any, file: BinaryIO) -> None:
    saved = replace(snapshot(buffer, JSON_INFOS), attributes=own_attributes(buffer))
    label = "Saving a replay buffer"
    while_still(buffer, saved, lambda: container.write(file, saved.contents(), label))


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
    if saved.attributes and rows != saved.rows:
        raise UsageError(
            f"it has attributes of its own ({', '.join(map(repr, saved.attributes))}), which may "
            f"not fit buffer_size={buffer_size}. Load it at the size that it has. To resize only "
            "its rows, then delete those attributes and save it again."
        )
    given = arguments(buffer_class, saved, rows, saved.envs, env) | settings
    buffer = build(buffer_class, given, bool(saved.attributes))
    buffer._compression.folder, method = folder, settings["compression_method"]
    if rows != saved.rows:
        saved = resized(saved, rows, method, folder)
    elif method != saved.settings["compression_method"]:
        # At the same size every row keeps its place, so a seed gives the same batches.
        stores = [recoded(old, rows, old.filled, method, folder) for old in saved.stores]
        saved = replace(saved, stores=stores)
    fill(buffer, saved, JSON_INFOS)
    set_own_attributes(buffer, saved.attributes)
    return buffer

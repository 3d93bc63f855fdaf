"""How a wrapped model writes and reads its files.

These classes stand directly above stock's, so a user's override still gets the caller's path.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import open_path
from stable_baselines3.her import HerReplayBuffer

from puffer_ext.atomic import atomic_write
from puffer_ext.errors import UsageError
from puffer_ext.files import checks, container, payloads
from sb3_bridge.derived import compressed_class
from sb3_bridge.persistence import reading_pickle
from sb3_bridge.persistence.mixin import read_buffer, write_buffer
from sb3_bridge.replay import CompressedNStepReplayBuffer, CompressedReplayBuffer, ReplayMixin


class ModelFiles(BaseAlgorithm):
    def save(self, path: Any, *args: Any, **kwargs: Any) -> None:
        with _replacing(path, "zip") as target:
            super().save(target, *args, **kwargs)


class ReplayFiles(ModelFiles, OffPolicyAlgorithm):
    def save_replay_buffer(self, path: Any) -> None:
        is_path = isinstance(path, str | Path)
        if is_path:
            path = os.path.expanduser(path)
        if not _is_named_safetensors(path):
            with _replacing(path, "pkl") as target:
                super().save_replay_buffer(target)
        elif isinstance(self.replay_buffer, ReplayMixin):
            with atomic_write(path) if is_path else nullcontext(path) as file:
                write_buffer(self.replay_buffer, file)
        else:
            raise UsageError(
                f"The model's {type(self.replay_buffer).__name__} is not compressed, so it cannot "
                f"be saved as {path}. Give a name that ends in .pkl to pickle it."
            )

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Do with a file from `buffer.save` what stock does with a pickle."""
        with _opened(path) as file:
            if not container.begins_here(file):
                with reading_pickle(path):
                    super().load_replay_buffer(file, truncate_last_traj)
                return
            own = compressed_class(self.replay_buffer_class)
            is_compressed = isinstance(own, type) and issubclass(own, ReplayMixin)
            if not is_compressed or own is CompressedNStepReplayBuffer:
                own = CompressedReplayBuffer  # which takes a file of any kind
            with checks.naming(path):
                folder = payloads.FOLDER.get()
                self.replay_buffer = read_buffer(own, file, self.device, self.env, folder)
        if truncate_last_traj and isinstance(self.replay_buffer, HerReplayBuffer):
            self.replay_buffer.truncate_last_trajectory()


def refuse_disguised_pickle(path: Any) -> None:
    """Whoever opens a safetensors file counts on it to run no code."""
    if not _is_named_safetensors(path):
        return
    with _opened(path) as file:
        if not container.begins_here(file):
            raise UsageError(
                f"{file.name} is not a file that buffer.save wrote. If it is a pickle, as earlier "
                "releases wrote under any name, opening it runs its code. If you trust it, call "
                "load_replay_buffer(path, allow_pickle=True)."
            )


def _is_named_safetensors(path: Any) -> bool:
    name = path if isinstance(path, str | Path) else getattr(path, "name", "")
    return str(name).lower().endswith(".safetensors")


def _opened(path: Any) -> AbstractContextManager[Any]:
    """A file that the caller has opened stays open."""
    file = open_path(path, "r", suffix="pkl")
    return nullcontext(file) if file is path else file


def _replacing(path: Any, suffix: str) -> AbstractContextManager[Any]:
    """Give stock a file that replaces the one it would have written, once it is whole.

    An open file, a folder or a device is left to stock.
    """
    if not isinstance(path, str | Path):
        return nullcontext(path)
    target = Path(path) if Path(path).suffix else Path(f"{Path(path)}.{suffix}")
    return nullcontext(path) if target.exists() and not target.is_file() else atomic_write(target)

"""A TorchRL storage that compresses its large keys.

It is TorchRL's own `LazyTensorStorage` with compressed tensors for those leaves, so the samplers
and writers see what they always do. A slice of such a tensor decodes nothing.
"""

import copy
import io
import math
import os
import shutil
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary, WeakSet

import torch
from tensordict import TensorDict, is_tensor_collection
from torch import Tensor
from torchrl.data import LazyTensorStorage

from puffer_ext.arrays.layout import Shape
from puffer_ext.arrays.processes import StaleFlag, flag_for
from puffer_ext.arrays.shared import empty_store, layouts_of
from puffer_ext.arrays.tensor import StoredTensor
from puffer_ext.arrays.transfer import TensorRows, held_as, placed
from puffer_ext.arrays.views import order_of_columns
from puffer_ext.atomic import StrPath, atomic_write
from puffer_ext.codec import parse_method
from puffer_ext.engines.checks import require_version
from puffer_ext.errors import UsageError, warn_caller
from puffer_ext.files import checks, container
from puffer_ext.files.stores import read_stores, write_stores
from puffer_ext.memory.scratch import checked_folder
from puffer_ext.store import HostStore, Stats, Store, sum_stats
from puffer_ext.torchrl import leaves
from puffer_ext.torchrl.checksums import checksums_in, require_unchanged
from puffer_ext.torchrl.leaves import Key
from puffer_ext.torchrl.pairs import PairedRows, in_pairs

_LEAST_BYTES = 256  # of a key's step. Less would save little, and be slower to read.
_VERSION = 1
_LARGE, _STOCKS_DUMP = "large.safetensors", "storage_metadata.json"


class CompressedStorage(LazyTensorStorage):
    """Stands in for TorchRL's `LazyTensorStorage`, and gives the same batches.

    Keys that take at least 256 bytes a step in the first write are compressed, and each shares its
    frames with its `("next", ...)` twin. A key must have the same shape in every step, but agents
    that are stacked lazily may each have keys and shapes of their own.

    `state_dict`, `dumps` and pickles keep the data compressed, and a damaged dump is refused.
    `load_state_dict` and `loads` also take what a `LazyTensorStorage` has saved, but that class
    cannot load ours. A checkpointer that rearranges the data, such as `FlatStorageCheckpointer`,
    writes it uncompressed.

    Args:
        max_size: The most items that it holds.
        device: As for `zeros`.
        ndim: The leading axes of the data, as in TorchRL. With 2, envs are kept apart.
        compression: The name of a method.
        storage_dir: A folder that holds the bytes, for more than fits in RAM.
        **options: TorchRL's other arguments.

    Raises:
        UsageError: `compilable`, `consolidated` or `shared_init` is set, or an argument cannot
            work.
    """

    _storage: Any
    device: Any
    initialized: bool

    def __init__(
        self,
        max_size: int,
        *,
        device: torch.device | str = "cpu",
        ndim: int = 1,
        compression: str = "auto",
        storage_dir: StrPath | None = None,
        **options: Any,
    ) -> None:
        for name in ("compilable", "consolidated", "shared_init"):
            if options.get(name):
                raise UsageError(f"CompressedStorage does not offer {name}=True. Leave it out.")
        self._method = str(parse_method(compression))
        self._folder = None if storage_dir is None else checked_folder(storage_dir)
        self._process = os.getpid()
        _unwarned.add(self)
        super().__init__(max_size, device=device, ndim=ndim, **options)

    def stats(self) -> Stats:
        """Return the memory of the compressed keys."""
        return sum_stats(rows.stats() for rows in self._groups())

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        if os.getpid() != self._process:
            raise _not_shared()
        with in_pairs():
            super().set(cursor, data, set_cursor=set_cursor)

    def get(self, index: Any) -> Any:
        with in_pairs():
            batch = super().get(index)
        if os.getpid() != self._process and any(own.is_set for own in _datasets.get(self, ())):
            raise RuntimeError(
                "The storage has been written since this DataLoader worker started, and the worker "
                "cannot see that. Write between passes, and leave persistent_workers off."
            )
        return batch

    def _init(self, data: Any) -> None:
        """`data` is one step."""
        data = leaves.with_stacks_merged(data)
        axes = len(data.shape) if is_tensor_collection(data) else self.ndim - 1
        items = {
            key: leaf[(0,) * leaves.leading_axes(data, key, axes)]
            for key, leaf in leaves.by_key(data).items()
            if leaf.numel()
        }
        large = {key: item for key, item in items.items() if item.nbytes >= _LEAST_BYTES}
        super()._init(leaves.stubbed(data, large, axes))
        stubs, tensors = leaves.by_key(self._storage), dict[Key, Tensor]()
        for keys in leaves.with_twins(large):
            stub, item = stubs[keys[0]], tuple(large[keys[0]].shape)
            lead, inner_steps = self._lead(self._storage, keys[0])
            settings = held_as(stub.dtype), self._method, self._folder, inner_steps
            store = empty_store(len(keys), lead, item, *settings)
            tensors |= _tensors(keys, store, stub, lead, inner_steps)
        self._storage = leaves.replaced(self._storage, tensors)

    def _lead(self, contents: Any, key: Key) -> tuple[Shape, Shape]:
        """A leaf's axes that are the storage's own, and those of the items, taken for time."""
        shape = tuple(leaves.by_key(contents)[key].shape)
        own, batch = (
            leaves.leading_axes(contents, key, axes) for axes in (self.ndim, self._axes(contents))
        )
        return shape[:own], shape[own:batch]

    def _axes(self, contents: Any) -> int:
        return len(contents.shape) if is_tensor_collection(contents) else self.ndim

    def _groups(self) -> dict[TensorRows, list[Key]]:
        """Each store's keys, in the order of its columns."""
        groups: dict[TensorRows, list[Key]] = {}
        held = leaves.by_key(self._storage).items() if self.initialized else ()
        stored = [(key, leaf) for key, leaf in held if isinstance(leaf, StoredTensor)]
        for key, leaf in sorted(stored, key=lambda item: item[1]._layout.offset):
            groups.setdefault(leaf._rows, []).append(key)
        return groups

    def state_dict(self) -> dict[str, Any]:
        """Plain tensors and numbers, which `torch.load` takes with `weights_only`."""
        file = io.BytesIO()
        self._write_large(file, {})
        large = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        # TorchRL's own would follow later writes, and so drift apart from the large keys.
        return {"small": copy.deepcopy(self._small().state_dict()), "large": large}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It takes a `LazyTensorStorage`'s too."""
        if "large" in state_dict:
            with checks.naming("The storage's state"):
                file = io.BytesIO(state_dict["large"].numpy(force=True))
                self._load(file, lambda small, _: small.load_state_dict(state_dict["small"]))
        elif state_dict["initialized"]:
            if not self.initialized:
                dense = state_dict["_storage"]
                is_tensor = isinstance(dense, Tensor)
                dense = dense if is_tensor else TensorDict().load_state_dict(dense, strict=False)
                self._init(dense[0])
            with in_pairs():
                super().load_state_dict(state_dict)
        else:
            self._empty()

    def dumps(self, path: StrPath) -> None:
        if self.checkpointer._save_hooks:  # they rearrange the dense data
            return super().dumps(path)
        # The file names its own folder of small keys, so an earlier dump lasts until this is whole.
        number = int.from_bytes(os.urandom(4), "little")
        folder = _small_folder(path, number)
        folder.mkdir(parents=True)
        self._small().dumps(folder)
        with atomic_write(Path(path, _LARGE)) as file:
            self._write_large(file, {"small": number, "small_checksums": checksums_in(folder)})
        for earlier in set(Path(path).glob("small-" + 8 * "[0-9a-f]")) - {folder}:
            shutil.rmtree(earlier)
        Path(path, _STOCKS_DUMP).unlink(missing_ok=True)

    def loads(self, path: StrPath) -> None:
        """It takes what a `LazyTensorStorage` has dumped too."""
        if Path(path, _STOCKS_DUMP).exists() or self.checkpointer._load_hooks:
            with in_pairs():
                return super().loads(path)
        with container.opened(Path(path, _LARGE)) as file:
            self._load(file, partial(_load_small, path))

    def _small(self) -> LazyTensorStorage:
        """A stock storage that shares the small keys, and has stubs for the large ones."""
        small = LazyTensorStorage(self.max_size, ndim=self.ndim)
        small.device = self.device  # which may be None, once "auto" has been resolved
        if self.initialized:
            large = [key for keys in self._groups().values() for key in keys]
            small._storage = leaves.stubbed(self._storage, large, self._axes(self._storage))
            small.initialized, small._len, small._last_cursor = True, self._len, self._last_cursor
            if hasattr(small, "_set_last_cursor"):  # Recent TorchRLs keep it a second time.
                small._set_last_cursor(self._last_cursor_index)
        return small

    def _write_large(self, file: BinaryIO, meta: checks.Json) -> None:
        groups = self._groups()
        dtypes = [str(rows.like.dtype) for rows in groups]  # a store holds bfloat16 as integers
        meta = meta | {"torchrl": _VERSION, "length": self._len}
        meta |= {"keys": [*groups.values()], "dtypes": dtypes}
        write_stores(file, [rows.store for rows in groups], meta)

    def _require_alike(self, stores: list[Store], meta: checks.Json) -> None:
        """Loading into a storage that is in use keeps its structure."""
        own = [(keys, str(rows.like.dtype), rows.store) for rows, keys in self._groups().items()]
        saved = zip(meta["keys"], meta["dtypes"], stores, strict=True)
        has, needs = (
            sorted(
                f"{tuple(key)}: {store.steps * store.envs:,} steps of {dtype} {store.shape}"
                for keys, dtype, store in groups
                for key in keys
            )
            for groups in (saved, own)
        )
        if has != needs:
            raise UsageError(
                f"its large keys are {has}, and this storage's are {needs}. "
                "Load it into a new storage with the same max_size and ndim."
            )

    def _load(
        self, file: BinaryIO, load_small: Callable[[LazyTensorStorage, checks.Json], None]
    ) -> None:
        stores, meta = read_stores(file, self._folder)
        require_version(meta.get("torchrl"), _VERSION, "its storage has")
        if self.initialized and meta["length"]:
            self._require_alike(stores, meta)
        for rows in self._groups():  # this also tells a dataset's forked workers
            rows.store.prepare_replacement()
        small = self._small()
        load_small(small, meta)
        if small.initialized and len(small):
            stubs, tensors = leaves.by_key(small._storage), dict[Key, Tensor]()
            for store, keys in zip(stores, meta["keys"], strict=True):
                stub = stubs[tuple(keys[0])]
                lead, inner_steps = self._lead(small._storage, tuple(keys[0]))
                if math.prod(lead + inner_steps) != store.steps * store.envs:
                    raise UsageError(
                        f"it has {store.steps * store.envs:,} steps, and this storage has room for "
                        f"{math.prod(lead + inner_steps):,}. Give it the same max_size and ndim."
                    )
                own = [*map(tuple, keys)]
                tensors |= self._loaded_in_place(own, store) or _tensors(
                    own, store, stub, lead, inner_steps
                )
            self._storage, self.initialized = leaves.replaced(small._storage, tensors), True
            if self.device == "auto":
                self.device = next(iter(stubs.values())).device
        self.max_size, self._len = small.max_size, small._len
        if hasattr(self, "_bump_mutation_revision"):  # Samplers of recent TorchRLs cache by it.
            self._bump_mutation_revision()

    def _loaded_in_place(self, keys: list[Key], loaded: Store) -> dict[Key, Tensor]:
        """TorchRL loads into the tensors that it has, so that their views show the loaded rows.
        Returns those of the keys, or nothing if they cannot take that store.
        """
        rows = next((rows for rows, held in self._groups().items() if held == keys), None)
        if not (
            rows and isinstance(own := rows.store, HostStore) and isinstance(loaded, HostStore)
        ):
            return {}
        if (own.grid, own.shape, own.dtype) != (loaded.grid, loaded.shape, loaded.dtype):
            return {}
        own.take_rows_of(loaded)
        held: Any = leaves.by_key(self._storage)
        for key in keys:
            rows.count_write(held[key]._layout)
        return {key: held[key] for key in keys}

    def _share_memory_(self) -> None:
        """For a dataset, whose forked workers share the small keys and inherit the rest."""
        self._small()._share_memory_()
        _datasets.setdefault(self, [])

    def _make_init_directory(self) -> None:
        """A collector asks for this when its workers are to lay out the storage."""
        raise _not_shared()

    def _fork_safe(self) -> bool:
        held = leaves.by_key(self._storage).values() if self.initialized else ()
        return all(isinstance(leaf, StoredTensor) or leaf.is_shared() for leaf in held)

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            raise _not_shared()
        # A TensorDict's copy would clone, and so decode, its leaves.
        held = leaves.by_key(self._storage) if self.initialized else {}
        large = {key: held[key] for keys in self._groups().values() for key in keys}
        apart = {"_storage": self._small()._storage, "_large": large, "_folder": None}
        return super().__getstate__() | apart

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state | {"_process": os.getpid()}
        if large := state.pop("_large"):
            paired = {t._rows: PairedRows(t._rows.store, t._rows.like) for t in large.values()}
            large = {key: StoredTensor.of(paired[t._rows], t._layout) for key, t in large.items()}
            state["_folder"] = next(iter(paired)).store.folder  # which a copy keeps
            state["_storage"] = leaves.replaced(state["_storage"], large)
        super().__setstate__(state)
        _unwarned.add(self)


def _tensors(
    keys: Iterable[Key], store: Store, stub: Tensor, lead: Shape, inner_steps: Shape
) -> dict[Key, Tensor]:
    rows = PairedRows(placed(store, stub.device), stub.new_empty(0))
    layouts = layouts_of(store, lead, inner_steps)
    rows.store.order = order_of_columns(store, layouts[0].lead, layouts[0].strides)
    return {key: StoredTensor.of(rows, layout) for key, layout in zip(keys, layouts, strict=True)}


def _small_folder(dump: StrPath, number: int) -> Path:
    return Path(dump, f"small-{number:08x}")


def _load_small(dump: StrPath, small: LazyTensorStorage, meta: checks.Json) -> None:
    folder = _small_folder(dump, meta["small"])
    require_unchanged(folder, meta.get("small_checksums", {}))  # the first dumps have none
    small.loads(folder)


def _not_shared() -> UsageError:
    return UsageError(
        "A CompressedStorage cannot be shared between processes. Let the collector return its "
        "batches, and extend the buffer in the process that made it. A DataLoader's workers "
        "can read it if they are forked."
    )


_unwarned: WeakSet[CompressedStorage] = WeakSet()
# Those that a dataset reads, with the flags that tell its forked workers of a later write.
_datasets: WeakKeyDictionary[CompressedStorage, list[StaleFlag]] = WeakKeyDictionary()


def _before_fork() -> None:
    for storage in list(_datasets):
        if storage._process == os.getpid():
            _datasets[storage] = [flag_for(rows) for rows in storage._groups()]
    # A collector shares its buffer and then forks. Nothing can be raised at that point.
    for storage in list(_unwarned):
        if any(getattr(user, "shared", False) for user in storage._attached_entities):
            _unwarned.discard(storage)
            warn_caller(f"A forked process will fail if it writes to this buffer. {_not_shared()}")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)

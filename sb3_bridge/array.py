"""`CompressedArray`: observations under any index, for code that keeps its own buffer."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.atomic import StrPath
from puffer_ext.errors import UsageError
from puffer_ext.files import payloads
from puffer_ext.files.stores import dump_stores, load_stores
from puffer_ext.store import HostStore, Stats
from sb3_bridge.options import method_name


def _as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(int(length) for length in np.atleast_1d(shape))


class CompressedArray:
    """An array whose items are observations, held compressed.

    It is no `ndarray`, and has no views. An index that picks one item reads an array, or None if
    that item was never written. An index that picks several reads a list. Each item is coded
    against the one before it, so keep a stream's frames in order. It has `shape`, `size`,
    `obs_shape`, `dtype` and `stats()`.

    Args:
        shape: The shape of the array of items.
        dtype: The observations' dtype.
        obs_shape: The shape of one observation.
        compression_method: The name of a method.
        compression_kwargs: Only `compresslevel` is used, and a level in the method's name wins.
        decompression_kwargs: It has no effect.
        dtypes: It has no effect.
        storage_dir: A folder that holds the bytes, for more than fits in RAM.

    Raises:
        UsageError: An argument cannot work.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike,
        obs_shape: int | Sequence[int],
        *,
        compression_method: str = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        storage_dir: StrPath | None = None,
    ) -> None:
        self.shape = _as_shape(shape)
        self.obs_shape = _as_shape(obs_shape)
        self.dtype = np.dtype(dtype)
        self.size = prod(self.shape)
        method = method_name(compression_method, compression_kwargs)
        store = HostStore(self.size, 1, self.obs_shape, self.dtype, method, folder=storage_dir)
        self._attach(store, np.zeros(self.size, dtype=bool))

    def _attach(self, store: HostStore, written: np.ndarray) -> None:
        self._store, self._written = store, written
        # Indexing this table leaves every index form to NumPy.
        self._rows = np.arange(self.size).reshape(self.shape)

    def __getstate__(self) -> dict[str, Any]:
        """The public attributes, and the observations as a file's bytes."""
        own = ("_store", "_written", "_rows")
        state = {name: value for name, value in vars(self).items() if name not in own}
        return {
            "attributes": state,
            "written": self._written,
            "ring": dump_stores([self._store], self._store.folder),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self._attach(load_stores(state["ring"], payloads.FOLDER.get())[0], state["written"].copy())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._twin(copy.deepcopy(self.__getstate__(), memo))

    def __copy__(self) -> Any:
        return self._twin(self.__getstate__())

    def _twin(self, state: dict[str, Any]) -> Any:
        """A copy keeps the `storage_dir`, which a pickle leaves out."""
        twin = object.__new__(type(self))
        with payloads.unpickling_into(self._store.folder):
            twin.__setstate__(state)
        return twin

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> None:
        """Store one observation in every item picked, or as many observations as items."""
        rows = np.ravel(self._rows[index])
        if value is None:
            raise UsageError("None, which an unwritten item reads as, is no observation to store.")
        value = np.asarray(value, dtype=self.dtype)
        each = prod(self.obs_shape)
        if value.size not in (each, each * len(rows)):
            raise UsageError(
                f"A value of shape {value.shape} is neither one observation of shape "
                f"{self.obs_shape} nor one for each of the {len(rows)} item(s) picked."
            )
        batches = value.reshape(-1, 1, *self.obs_shape)
        for number, row in enumerate(rows.tolist()):
            self._store.write(range(row, row + 1), batches[number % len(batches)])
            self._written[row] = True

    def __getitem__(self, index: Any) -> Any:
        return self._read(self._rows[index])

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("That would decompress every item. To do so, write np.stack(array[:]).")

    def stats(self) -> Stats:
        """Return the sizes of the observations."""
        return self._store.stats()

    def _read(self, rows: np.ndarray) -> Any:
        if rows.ndim == 0:
            return self._read(rows[None])[0]
        if rows.ndim > 1:
            return [self._read(line) for line in rows]
        batch = self._store.read(rows.astype(np.int64))
        return [obs if self._written[row] else None for row, obs in zip(rows, batch, strict=True)]

"""Checks on a stored state. Kernels trust their tables, so nothing from outside may skip these."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.codec import Method, parse_method
from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.engines.pieces import Pieces, Sliceable
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import FLAT, Stack, possible_stacks
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.forking import unforked

Json = dict[str, Any]
Arrays = Mapping[str, Sliceable]
Exported = dict[str, Sliceable | Pieces]
_ML_DTYPES = "ml_dtypes."


class NewerDataError(UsageError):
    def __init__(self, what: str) -> None:
        super().__init__(f"These observations are stored {what}. Upgrade puffer-ext.")


def require_version(found: Any, known: Any, subject: str) -> None:
    """`subject` is, for example, "its arrays have"."""
    if found != known:
        raise UsageError(
            f"{subject} format version {found!r:.20}, and this puffer-ext reads version {known}. "
            "Upgrade puffer-ext."
        )


def describe_dtype(dtype: np.dtype) -> Any:
    """As JSON takes it. NumPy's own description would turn bfloat16 into two bytes of no type."""
    if dtype.type.__module__ == "ml_dtypes":
        return _ML_DTYPES + dtype.name
    with suppress(TypeError, ValueError):
        if dtype_from(description := np.lib.format.dtype_to_descr(dtype)) == dtype:
            return description
    raise UsageError(
        f"The dtype {dtype} could not be brought back from a file. Use one of NumPy's or "
        "ml_dtypes', or view the array as integers."
    )


def dtype_from(description: Any) -> np.dtype:
    """The inverse, after JSON has made a list of a field's title and name."""
    if isinstance(description, str) and description.startswith(_ML_DTYPES):
        try:
            with unforked:
                import ml_dtypes
        except ImportError:
            raise ModuleNotFoundError(
                f"The stored dtype is {description!r:.60}. Install it with `pip install ml_dtypes`."
            ) from None
        return np.dtype(vars(ml_dtypes)[description.removeprefix(_ML_DTYPES)])

    def as_tuples(fields: Any) -> Any:
        if not isinstance(fields, list):
            return fields
        return [
            (tuple(name) if isinstance(name, list) else name, as_tuples(kind), *rest)
            for name, kind, *rest in fields
        ]

    return np.lib.format.descr_to_dtype(as_tuples(description))


def require(condition: Any, fault: str) -> None:
    if not (condition.all() if isinstance(condition, np.ndarray) else condition):
        raise DamagedDataError(f"The stored observations are damaged: {fault}.")


@contextmanager
def as_damage() -> Iterator[None]:
    """Whatever a description that makes no sense raises in the block."""
    try:
        yield
    except (DamagedDataError, NewerDataError):
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        SyntaxError,
        RecursionError,
    ) as error:
        raise DamagedDataError(f"The stored observations are damaged: {error}") from error


def checked_array(arrays: Arrays, name: str, dtype: DTypeLike, *shape: int | None) -> Sliceable:
    """An axis that is given as None may have any length."""
    require(name in arrays, f"the array {name!r} is missing")
    array = arrays[name]
    fits = len(array.shape) == len(shape) and array.dtype == dtype
    fits = fits and all(want in (None, own) for want, own in zip(shape, array.shape, strict=True))
    if not fits:  # tested here, as the message takes time to make
        found = f"{array.dtype} {array.shape}"
        require(False, f"the array {name!r} is {found}, not {np.dtype(dtype)} {shape}")
    return array


def codec_names(
    plain: dict[str, int], staged: dict[str, int], stage: Stage | None
) -> dict[str, int]:
    """The kind that each name stands for. A staged one ends in its method, as in delta+zstd3."""
    if stage is None:
        return plain
    method = Method.of(stage)
    return plain | {f"{name}+{method}": kind for name, kind in staged.items()}


def read_codecs(
    names: Any, plain: dict[str, int], staged: dict[str, int]
) -> tuple[np.ndarray, Stage | None]:
    """The inverse: each name's kind, and the stage of the packets."""
    require(type(names) is list and {*map(type, names)} == {str}, "its codecs have no names")
    kinds, stages = [], set()
    for name in names:
        codec, plus, method = name.partition("+")
        if codec not in (known := staged if plus else plain):
            raise NewerDataError(f"with the codec {name!r:.60}, which this release lacks")
        if plus:
            stages.add(parse_method(method).stage)
            require(None not in stages, f"{name!r} is no second stage")
        kinds.append(known[codec])
    require(len(stages) <= 1, "a part has several second stages")
    return np.array(kinds, np.int64), next(iter(stages), None)


def read_stack(description: Json, row: RowType) -> Stack:
    require(row.size, "a part is of no known layout")
    stacks = [FLAT, *possible_stacks(row.shape, row.size)]
    return stacks[stacks.index(Stack(*description["stack"]))]


def under(folder: str, arrays: Arrays) -> dict[str, Any]:
    """The arrays whose names begin with `folder/`, without that prefix."""
    prefix = f"{folder}/"
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}

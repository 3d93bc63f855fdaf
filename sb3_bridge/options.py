"""The keyword arguments that every compressed buffer takes on top of its stock class's."""

from collections.abc import Mapping
from contextvars import ContextVar
from numbers import Integral
from pathlib import Path
from typing import Any, TypedDict

from puffer_ext.codec import parse_method
from puffer_ext.device.decoder import parse_decode
from puffer_ext.errors import UsageError, suggestion, warn_caller
from puffer_ext.memory.scratch import checked_folder
from sb3_bridge.owner import is_loading_model

_DEFAULTS: dict[str, Any] = {
    "compression_method": "auto",
    "decode": "auto",
    "normalize_images": False,
    "output_dtype": "raw",
    "storage": "host",
    "storage_dir": None,
    # From sb3-extra-buffers. Only the level in compression_kwargs has any effect: observations
    # are stored as the bytes of the space's own dtype, so there is nothing else to configure.
    "compression_kwargs": None,
    "decompression_kwargs": None,
    "dtypes": None,
}
OPTION_NAMES = frozenset(_DEFAULTS)

OVERRIDES: ContextVar[Mapping[str, Any] | None] = ContextVar("overrides", default=None)
"""`with_compression`'s options, while it sets up a model. They beat a new buffer's own."""


class Options(TypedDict):
    """What a buffer remembers of those arguments. Plain JSON, and valid as keyword arguments.

    `storage_dir` belongs to one machine, so it is kept apart, and is in nothing that is saved.
    """

    compression_method: str
    decode: str
    normalize_images: bool
    output_dtype: str
    storage: str


def method_name(compression_method: str, compression_kwargs: Mapping[str, Any] | None) -> str:
    """Return the canonical name of a method whose level may come in `compression_kwargs`."""
    return str(parse_method(compression_method, (compression_kwargs or {}).get("compresslevel")))


def parse_options(given: Mapping[str, Any]) -> Options:
    """Check the options in `given`, and fill in the defaults."""
    for name in given:
        if name not in OPTION_NAMES:
            raise UsageError(
                f"{name!r} is not a compression option.{suggestion(name, OPTION_NAMES)} "
                f"The options are {', '.join(_DEFAULTS)}."
            )
    values = {**_DEFAULTS, **given}
    if values["output_dtype"] not in ("raw", "float"):
        raise UsageError(
            f"output_dtype={values['output_dtype']!r} is unknown. "
            "Use 'raw' for the observation space's dtype, or 'float' for float32."
        )
    method = method_name(values["compression_method"], values["compression_kwargs"])
    _check_storage(values["storage"], method, values["decode"], values["storage_dir"])
    return Options(
        compression_method=method,
        decode=parse_decode(values["decode"]),
        normalize_images=bool(values["normalize_images"]),
        output_dtype=values["output_dtype"],
        storage=values["storage"],
    )


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise UsageError(f"{name}={value!r} must be a whole number, 1 or more.")


def _check_storage(storage: str, method: str, decode: str, folder: Any) -> None:
    if storage not in ("host", "device"):
        raise UsageError(f"storage={storage!r} is unknown. Use 'host' or 'device'.")
    if storage == "device" and folder is not None:
        raise UsageError(
            f"storage='device' cannot be combined with storage_dir={folder!r}, as the bytes are "
            "either on the device or on the disk. Leave one of the two out."
        )
    if storage == "device" and decode == "host":
        raise UsageError(
            "storage='device' cannot be combined with decode='host', as the host does not have the "
            "bytes. Leave one of the two out."
        )
    if storage == "device" and parse_method(method).stage:
        raise UsageError(
            f"storage='device' cannot be combined with compression_method={method!r}, whose "
            "compressor runs on the host. Use 'auto', 'delta' or 'none', or leave storage out."
        )


def overridden(kwargs: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(kwargs)
    if "compression_method" in overrides:
        merged.pop("compression_kwargs", None)  # The level of the method being replaced.
    return merged | dict(overrides)


def take_options(kwargs: dict[str, Any]) -> tuple[Options, Path | None]:
    """Remove the options from a constructor's `kwargs`, leaving the stock class's arguments.

    Returns them, and apart from them the storage folder.
    """
    given = {name: kwargs.pop(name) for name in OPTION_NAMES & kwargs.keys()}
    if _is_saved_and_gone(given.get("storage_dir")):
        warn_caller(
            f"The model's storage_dir, {given.pop('storage_dir')!r}, is not here and is left out."
        )
    given = overridden(given, OVERRIDES.get() or {})
    return parse_options(given), folder_of(given)


def _is_saved_and_gone(folder: Any) -> bool:
    """A stock algorithm saves its buffer's kwargs whole, and may be loaded on another machine."""
    return folder is not None and not Path(str(folder)).expanduser().is_dir() and is_loading_model()


def folder_of(given: Mapping[str, Any]) -> Path | None:
    return None if given.get("storage_dir") is None else checked_folder(given["storage_dir"])

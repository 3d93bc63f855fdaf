"""Which libraries are there. Only isal is optional here."""

from importlib.util import find_spec

from puffer_ext.codec import has_isal


def has_igzip() -> bool:
    """Return whether the `igzip` methods have their fast library, isal."""
    return has_isal()


def has_lz4() -> bool:
    return find_spec("lz4") is not None


def has_numba() -> bool:
    return find_spec("numba") is not None


def has_zstd() -> bool:
    return find_spec("zstandard") is not None

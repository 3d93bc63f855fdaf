"""Which libraries are there. Only isal is optional here."""

from importlib.util import find_spec

from puffer_ext.codec import has_isal


def has_igzip() -> bool:
    """Return whether the `igzip` methods have their fast library, isal."""
    return has_isal()


def has_lz4() -> bool:
    """Return whether lz4 is installed, as it is with every install of puffer-ext."""
    return find_spec("lz4") is not None


def has_numba() -> bool:
    """Return whether numba is installed, as it is with every install of puffer-ext."""
    return find_spec("numba") is not None


def has_zstd() -> bool:
    """Return whether zstandard is installed, as it is with every install of puffer-ext."""
    return find_spec("zstandard") is not None

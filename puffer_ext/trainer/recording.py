"""`--record`. The wrapper lives with the files that it writes, where it needs no PufferLib."""

from puffer_ext.files.vecenv import record

__all__ = ["record"]

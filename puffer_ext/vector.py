"""Stands in for `pufferlib.vector`: `make` takes plain factories, and its workers cannot hang."""

from puffer_ext.trainer.vec.factory import Serial, make
from puffer_ext.trainer.vec.workers import Multiprocessing, WorkerError

__all__ = ["Multiprocessing", "Serial", "WorkerError", "make"]

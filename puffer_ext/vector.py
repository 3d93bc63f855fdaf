"""Stands in for `pufferlib.vector`: `make` takes plain factories, and its workers cannot hang."""

from puffer_ext.trainer.vec import Serial, make
from puffer_ext.trainer.vec_workers import Multiprocessing, WorkerError

__all__ = ["Multiprocessing", "Serial", "WorkerError", "make"]

"""Watches what a ring is given, and keeps it in the storage that suits it.

Now and then a write is looked at before it is stored. Under every coded method that is how a frame
stack is found. `auto` also turns zstd on and off, and moves between coded and dense storage. A
change of stack or of storage codes the filled rows again. It comes within the first few writes
unless the data itself changes, and each one doubles the wait for the next.
"""

import numpy as np

from puffer_ext.codec import Method
from puffer_ext.codec.delta.records import LINE
from puffer_ext.store import auto
from puffer_ext.store.ring import groups as g
from puffer_ext.store.ring.coded import CodedFrames, DenseFrames
from puffer_ext.store.ring.stacks import FLAT, Stack, find_stack
from puffer_ext.store.rows import RowType

Storage = CodedFrames | DenseFrames

_LONGEST_WAIT = 2048  # writes between two looks
_SAMPLED_ENVS = 4
_EVIDENCE_BYTES = 8192  # an env's dense bytes before the index and slack stop dominating
_COPY_BYTES = 1 << 20


class Planner:
    def __init__(self, method: Method, row: RowType, rows: int, columns: int, envs: int) -> None:
        self._method, self._row = method, row
        self._rows, self._columns, self._envs = rows, columns, envs
        # A ring too small to judge its data before it is half full stays dense under `auto`.
        roomy = row.size >= LINE and rows >= 5 and rows * columns * row.size >= 3 * _EVIDENCE_BYTES
        self._adapts = method.name == "auto" and roomy
        coded = self._adapts or (method.name not in ("auto", "none") and row.size > 0)
        self.storage: Storage = self._coded(FLAT) if coded else DenseFrames(row.size)
        self.peak_bytes = 0
        self._writes = 0
        self._next_look = 1 if coded else -1  # -1: never
        self._next_change = 0
        self._next_slot = 0

    def resume(self, storage: Storage) -> None:
        self.storage = storage
        self._writes = storage.used_slots // self._envs
        if self._next_look >= 0:
            self._schedule()

    def write(self, slot: int, rows: np.ndarray) -> None:
        """Store (writes * envs, size) bytes."""
        while len(rows):
            if self._writes == self._next_look:
                self._look(rows[: self._envs])
            count = len(rows)
            if count > self._envs and self._next_look >= 0:
                count = min(count, (self._next_look - self._writes) * self._envs)
            self.storage.write(slot, rows[:count])
            self.count(slot, count // self._envs)
            slot, rows = slot + count, rows[count:]

    def unwatched(self, writes: int) -> CodedFrames | None:
        """The storage, if that many writes may go straight to its kernel. `count` them after."""
        storage = self.storage
        direct = self._row.size >= LINE and self._writes + writes <= self._next_look
        return storage if direct and isinstance(storage, CodedFrames) else None

    def count(self, slot: int, writes: int) -> None:
        self._writes += writes
        self._next_slot = slot + writes * self._envs

    def clear(self) -> None:
        self.peak_bytes = max(self.peak_bytes, self.storage.held_bytes)
        if self._adapts and isinstance(self.storage, CodedFrames) and self._wasteful(self.storage):
            self.storage = DenseFrames(self._row.size)
        self.storage.clear()
        self._next_slot = 0

    def _coded(self, stack: Stack) -> CodedFrames:
        return CodedFrames(self._envs, self._row.size, stack, self._method.stage)

    def _schedule(self) -> None:
        # An odd wait, so that looks fall on obs and next_obs alike.
        self._next_look = self._writes + (min(self._writes // 4, _LONGEST_WAIT) | 1)

    def _look(self, incoming: np.ndarray) -> None:
        self._schedule()
        storage = self.storage
        if isinstance(storage, DenseFrames):
            if self._adapts and self._writes >= self._next_change:
                self._try_coding(storage)
            return
        stack = self._better_stack(storage, incoming)
        if stack and self._writes >= self._next_change:
            self._move_to(self._coded(stack))
        elif self._adapts:
            self._choose_stage(storage, incoming)
            # For a moment both are held, which must still fit in what dense storage may take.
            both = storage.held_bytes + storage.used_slots * self._row.size
            dense = self._rows * self._columns * self._envs * self._row.size
            if both <= dense and self._wasteful(storage):
                self._move_to(DenseFrames(self._row.size))

    def _better_stack(self, storage: CodedFrames, incoming: np.ndarray) -> Stack | None:
        slides, breaks = storage.counters[[g.SLIDES, g.BREAKS]].tolist()
        enough = slides + breaks >= 16
        if enough:
            storage.counters[[g.SLIDES, g.BREAKS]] = 0
        if slides > breaks or self._row.size < 2 * LINE:
            return None
        sampled = min(self._envs, _SAMPLED_ENVS)
        for before, after in zip(storage.latest_rows(sampled), incoming, strict=False):
            if stack := find_stack(self._row.shape, before, after):
                return stack if stack != storage.stack else None
        return FLAT if enough and slides < breaks / 8 and storage.stack != FLAT else None

    def _choose_stage(self, storage: CodedFrames, incoming: np.ndarray) -> None:
        deltas, delta_bytes = storage.counters[[g.DELTAS, g.DELTA_BYTES]].tolist()
        if deltas < 2 * self._envs:
            return
        storage.counters[[g.DELTAS, g.DELTA_BYTES]] = 0
        frames = storage.stack.split(incoming[:_SAMPLED_ENVS])[:, -storage.width :]
        storage.sealing = auto.wants_stage(frames, delta_bytes / deltas)
        if storage.sealing:
            storage.stage = auto.STAGE

    def _wasteful(self, storage: CodedFrames) -> bool:
        dense = storage.used_slots * self._row.size
        writes = min(6, self._rows * self._columns * 2 // 5)
        seen = dense >= self._envs * max(_EVIDENCE_BYTES, writes * self._row.size)
        return seen and not storage.sealing and storage.used_bytes > 0.95 * dense

    def _try_coding(self, storage: DenseFrames) -> None:
        """Code the first env's latest writes on the side, and follow suit if that pays."""
        size = self._row.size
        writes = max(16, _EVIDENCE_BYTES // size)
        if self._next_slot < writes * self._envs:
            self._next_look = min(self._next_look, self._writes + writes)
            return
        sample = storage.read(self._next_slot - self._envs * np.arange(writes, 0, -1))
        trial = Planner(self._method, self._row, 4 * writes, 1, 1)
        trial.write(0, sample)
        found = trial.storage
        if isinstance(found, CodedFrames) and (
            found.sealing or found.used_bytes < 0.7 * sample.size
        ):
            coded = self._coded(found.stack)
            coded.stage, coded.sealing = found.stage, found.sealing
            self._move_to(coded)

    def _move_to(self, target: Storage) -> None:
        """Copy every slot, the oldest first. Should memory run out, the old storage stays."""
        source = self.storage
        step = self._envs * max(1, _COPY_BYTES // (self._envs * self._row.size))
        split = min(self._next_slot, source.used_slots)
        for first, end in ((split, source.used_slots), (0, split)):
            for slot in range(first, end, step):
                target.write(slot, source.read(np.arange(slot, min(slot + step, end))))
        self.peak_bytes = max(self.peak_bytes, source.held_bytes + target.held_bytes)
        self.storage = target
        self._next_change = 2 * self._writes

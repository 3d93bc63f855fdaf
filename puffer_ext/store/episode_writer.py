"""Making the bytes of an `EpisodeStore`, a few megabytes of rows at a time."""

import io
import json
from array import array
from typing import Any

import numpy as np
import xxhash

from puffer_ext.auto.episodes import Aim, Plan, aim_for, plan_for, stage_for
from puffer_ext.auto.narrower import Narrower
from puffer_ext.auto.survey import stack_in
from puffer_ext.codec import Method
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.planes import PLANAR, to_planes
from puffer_ext.engines.checks import describe_dtype
from puffer_ext.engines.episode import Form
from puffer_ext.engines.framing import framing_for, is_image
from puffer_ext.engines.rows import RowType, as_matrix, narrowed
from puffer_ext.engines.stacks import FLAT, Stack, possible_stacks
from puffer_ext.memory.limits import require_memory
from puffer_ext.store import state_narrowings
from puffer_ext.store.episodes import MAGIC, SIZE, VERSION, form_of

_PIECE_BYTES, _LARGEST_PIECE_BYTES, _LEAST_PIECE_ROWS = 1 << 22, 1 << 23, 4
_PIECES_A_PLAN, _CHANGED = 32, 1.5
_STACK_SAMPLE = 13


class EpisodeWriter:
    def __init__(self, row: RowType, steps: int, method: Method, is_for_file: bool = False) -> None:
        self._row, self._method, self._aim = row, method, aim_for(method, steps, is_for_file)
        size = max(1, row.size)
        large = min(_LEAST_PIECE_ROWS, _LARGEST_PIECE_BYTES // size)
        self.piece_rows = max(1, _PIECE_BYTES // size, large)  # the most that `add` should get
        self._narrower = Narrower(row, steps, method.name != "none")
        self._file, self._checksum = io.BytesIO(), xxhash.xxh3_64()
        self._described: list[Any] = []
        self._part: _Part | None = None
        self._append(MAGIC + bytes([VERSION]))

    def add(self, observations: np.ndarray) -> None:
        count, part, narrower = len(observations), self._part, self._narrower
        require_memory(count * self._row.size, is_routine=True)
        rows, narrowing = self._row.rows([observations], count), part.narrowing if part else None
        own = narrowed(rows, narrowing)
        narrower.writes += 1
        if own is None or narrower.writes >= narrower.next_look:
            narrowing = narrower.choose(
                rows, narrowing, own is not None, [narrowing] if narrowing else []
            )
            own = narrowed(rows, narrowing)
        assert own
        row, matrix = self._row.under(narrowing), as_matrix(own, count)
        is_alike = part and part.narrowing is narrowing
        stack = part.stack if part and is_alike else FLAT
        if stack == FLAT and self._method.name != "none":
            stack = _stack_in(matrix, row)
        if not (part and is_alike and stack == part.stack):
            self._close_part()
            coding = _coding(row, stack, self._method)
            form = form_of(row.shape, row.dtype, json.dumps(coding))
            self._part = part = _Part(narrowing, stack, coding, form, is_image(row, stack))
        for chunk in part.chunks_of(matrix, self._method, self._aim, self._file.tell()):
            self._append(chunk)

    def finish(self) -> bytes:
        self._close_part()
        dtype = describe_dtype(self._row.dtype)
        described = self._row.shape, dtype, str(self._method), self._described
        text = json.dumps(described, separators=(",", ":")).encode()
        self._append(text + SIZE.pack(len(text)))
        self._file.write(self._checksum.digest())
        return self._file.getvalue()

    def _append(self, data: bytes) -> int:
        """Returns where they end."""
        self._file.write(data)
        self._checksum.update(data)
        return self._file.tell()

    def _close_part(self) -> None:
        if (part := self._part) is None:
            return
        start = self._file.tell()
        part.chunks.extend((part.frames, start))
        ends = [self._append(table.tobytes()) for table in (part.chunks, part.breaks)]
        described, arrays = state_narrowings.export([part.narrowing] if part.narrowing else [])
        for values in arrays.values():
            self._append(np.asarray(values).tobytes())
        narrowing = described[0] if described else None
        self._described.append([part.rows, [start, *ends], part.coding, narrowing])


class _Part:
    """Rows that have one narrowing and one stack."""

    def __init__(
        self, narrowing: Narrowing | None, stack: Stack, coding: list[Any], form: Form, image: bool
    ) -> None:
        self.narrowing, self.stack, self.coding = narrowing, stack, coding
        self._form, self._is_image = form, image
        self.rows = self.frames = 0
        self.chunks, self.breaks = array("q"), array("q", [0, 0])
        self._latest: np.ndarray | None = None  # the frames of the last row
        self._plan: Plan | None = None
        self._pieces = 0

    def chunks_of(self, matrix: np.ndarray, method: Method, aim: Aim, at: int) -> list[bytes]:
        """Note those rows, whose chunks will start at byte `at`."""
        frames, series, made = self._new_frames(matrix), self._form.series, list[bytes]()
        self.rows += len(matrix)
        if not frames.size:
            return made
        plan = self._plan or plan_for(frames, self._form.depth, series, method, self._is_image, aim)
        count, start = -(-len(frames) // plan.length), at
        for number in range(count):
            own = frames[number * len(frames) // count : (number + 1) * len(frames) // count]
            made.append(series.chunk(plan.kind, series.body(plan.kind, own), plan.seals))
            self.chunks.extend((self.frames, at))
            self.frames, at = self.frames + len(own), at + len(made[-1])
        self._pieces += 1
        is_as_planned = 1 / _CHANGED < (at - start) / len(frames) / plan.frame_bytes < _CHANGED
        self._plan = plan if is_as_planned and self._pieces % _PIECES_A_PLAN else None
        return made

    def _new_frames(self, matrix: np.ndarray) -> np.ndarray:
        depth = self._form.depth
        if depth == 1:
            return matrix
        stacks = to_planes(matrix, self._form.order).reshape(len(matrix), depth, -1)
        follows = np.empty(len(stacks), bool)
        follows[0] = self._latest is not None and np.array_equal(self._latest[1:], stacks[0, :-1])
        follows[1:] = (stacks[:-1, 1:] == stacks[1:, :-1]).all(axis=(1, 2))
        is_new = np.repeat(~follows[:, None], depth, axis=1)
        is_new[:, -1] = True
        oldest = self.frames + np.cumsum(is_new.sum(axis=1), dtype=np.int64) - depth
        for row in np.flatnonzero(~follows).tolist():
            if self.rows + row:
                self.breaks.extend((self.rows + row, oldest.item(row)))
        self._latest = stacks[-1].copy()
        return stacks[is_new]


def _stack_in(matrix: np.ndarray, row: RowType) -> Stack:
    """It looks in three places, since nothing may move in one."""
    if len(matrix) < 2 or not possible_stacks(row.shape, row.size):
        return FLAT
    stops = {max(2, len(matrix) * thirds // 3) for thirds in (3, 2, 1)}
    samples = (matrix[max(0, stop - _STACK_SAMPLE) : stop, None] for stop in sorted(stops))
    return next(filter(None, (stack_in(sample, row, 1) for sample in samples)), FLAT)


def _coding(row: RowType, stack: Stack, method: Method) -> list[Any]:
    """As the description has it."""
    order, geometry = framing_for(row, stack)[1:] if row.size else (PLANAR, (0, 1, 1, 0))
    if stack.pixels > 1:  # the frames are apart already, and only their own channels are not
        is_undone = order == stack.order(row.size)
        order = PLANAR if is_undone else order._replace(channels=order.channels // stack.frames)
    if not min(order) or geometry[0] % (order.pixels * order.channels * order.cell):
        order = PLANAR
    stage = stage_for(method)
    name = stage and str(Method.of(stage))
    return [[stack.frames, stack.pixels], order, geometry[1:], name]

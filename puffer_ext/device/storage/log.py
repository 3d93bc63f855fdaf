"""Compressed rows on a device: a log of the records of `kernels.tiles`, cut into extents.

No record names one in another extent, so an extent is freed as soon as all its slots have been
overwritten. The host knows when that is, as it is told the slots of every write.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import numpy as np
import torch

from puffer_ext.device.launch import is_interpreted, launch, power_of_two
from puffer_ext.device.storage.extent import Extent
from puffer_ext.device.storage.rows import DeviceEngine
from puffer_ext.device.uploads import ALIGNMENT
from puffer_ext.engines.base import Grid
from puffer_ext.engines.encoding import Encoding
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import Stack
from puffer_ext.memory.slots import Slots, end_of, runs

_LEAST_TILE, _LARGEST_TILE = 512, 2048
_MOST_EXTENTS = 256
# An extent starts with a whole observation of each stream, so it is given many times their size.
_EXTENTS_A_LAP, _LEAST_STEPS = 16, 8
_LARGEST_EXTENT, _LARGEST_WRITE = 1 << 30, 1 << 28  # words. Records are numbered by int32.
_MOST_LAPS = 3  # that the extents may have been given, before the emptiest is moved
_MEMBERS = 8  # neighbours in a batch that one task decodes
_LEAST_STRAND_STEPS, _ENOUGH_PROGRAMS = 64, 2048

State = tuple[torch.Tensor, ...]  # `latest` and `chains`, as the encoder takes them


@cache
def kernel_options(size: int, stack: Stack, interpreted: bool) -> dict[str, int]:
    width = size // stack.frames
    tile = min(max(power_of_two(width), _LEAST_TILE), _LARGEST_TILE)
    return {
        "WIDTH": width,
        "DEPTH": stack.frames,
        "RUN": width // stack.pixels,
        "TILE": tile,
        "TILES": -(-width // tile),
        "TASKS": 8 if interpreted else 1,
        "num_warps": tile // _LEAST_TILE,
    }


class TileLog(DeviceEngine):
    """Slot s belongs to stream s % streams, and is compared with that stream's last write."""

    def __init__(self, grid: Grid, row: RowType, encoding: Encoding, device: torch.device) -> None:
        super().__init__(grid, row, encoding, device)
        slots, streams, size, stack = grid.slots, grid.envs, row.size, encoding.stack
        self._streams, self._options = streams, kernel_options(size, stack, is_interpreted())
        self._tiles = self._options["TILES"]
        self._row_words = stack.frames * (-(-self._options["WIDTH"] // 4) + 2 * self._tiles)
        # For each slot, its tiles' newest records and their extent. Neither table ever moves, so
        # a read that was captured in a CUDA graph stays right.
        self._table = torch.zeros((slots, self._tiles + 1), dtype=torch.int32, device=device)
        self._addresses = torch.zeros(_MOST_EXTENTS, dtype=torch.int64, device=device)
        self._owners = np.zeros(slots, np.uint8)  # the same extents on the host; 0 is none
        self._extents: dict[int, Extent] = {}
        self._open = 0
        self._streams_state: State = ()  # while an extent is open
        self._reserved = range(0)

    def tensors(self) -> Iterator[torch.Tensor]:
        yield from (*super().tensors(), self._table, self._addresses, *self._streams_state)
        yield from (extent.words for extent in self._extents.values())

    @property
    def held_bytes(self) -> int:
        return super().held_bytes + self._owners.nbytes

    def reserve(self, slots: Slots) -> None:
        super().reserve(slots)
        self._extents[self._open or self._open_extent()].reserve(len(slots) * self._row_words)
        self._reserved = range(int(slots[0]), end_of(slots))

    def scatter(self, slots: range, rows: torch.Tensor) -> None:
        was_open, at_once = self._open, max(1, _LARGEST_WRITE // self._row_words)
        for at in range(0, len(slots), at_once):
            self._append(slots[at : at + at_once], rows[at : at + at_once])
        if not ((was_open and was_open == self._open) or slots.stop in self._reserved[1:]):
            with suppress(torch.OutOfMemoryError):  # the rows are stored, and this can wait
                self._compact()

    def _append(self, slots: range, rows: torch.Tensor) -> None:
        number = self._open or self._open_extent()
        extent, count = self._extents[number], len(slots)
        rows = rows.clone() if rows.data_ptr() % ALIGNMENT else rows
        extent.take(count * self._row_words)
        # In this order a Ctrl-C can leave too many users, but never too few.
        extent.written, extent.users = extent.written + count, extent.users + count
        done = 0
        with suppress(torch.OutOfMemoryError):
            done = self._encode_in_strands(slots, rows, number)
        if done < count:
            self._encode(rows[done:], self._table, self._streams_state, slots.start + done, number)
        self._hand_over(slots, number)
        if slots.stop in self._reserved[1:]:  # the rest of that step must find its room
            return
        self._reserved = range(0)

        lap, step_words = len(self._owners), self._streams * self._row_words
        ripe = _EXTENTS_A_LAP * extent.written >= lap and extent.seen >= _LEAST_STEPS * step_words
        if ripe or extent.written >= lap or extent.bound >= _LARGEST_EXTENT:
            self._open, self._streams_state = 0, ()
            extent.close()
        else:
            extent.follow()

    def _encode(
        self, rows: torch.Tensor, table: torch.Tensor, state: State, first: int, number: int
    ) -> None:
        streams, words = len(state[0]), self._extents[number].words
        tasks, sizes = min(len(rows), streams) * self._tiles, (first, len(rows), streams, number)
        launch("encode_tiles", tasks, self._options, rows, words, table, *state, *sizes)

    def _encode_in_strands(self, slots: range, rows: torch.Tensor, number: int) -> int:
        """A program codes one stream's rows in turn. So a long write to few streams is cut into
        strands of consecutive steps, which pass for streams of their own. Returns the rows done.
        """
        streams, steps = self._streams, len(slots) // self._streams
        strands = min(steps // _LEAST_STRAND_STEPS, _ENOUGH_PROGRAMS // (streams * self._tiles))
        if strands < 2:
            return 0
        length = steps // strands // ALIGNMENT * ALIGNMENT  # so that the rest stays aligned
        count, turn = strands * length * streams, slots.start % streams
        taking_turns = rows[:count].view(strands, length, -1).transpose(0, 1).contiguous()
        state = tuple(torch.cat([own.roll(-turn, 0)] * strands) for own in self._streams_state)
        table = self._table.new_empty((count, self._tiles + 1))
        last = [own.new_empty((streams, *own.shape[1:])) for own in state]
        self._encode(taking_turns.view(count, -1), table, state, 0, number)
        target = self._table[slots.start : slots.start + count].view(strands, length, -1)
        target.copy_(table.view(length, strands, -1).transpose(0, 1))
        for kept, own in zip(last, state, strict=True):  # the streams go on from the last strand
            kept[turn:], kept[:turn] = own[-streams:].split([streams - turn, turn])
        self._streams_state = tuple(last)
        return count

    def _open_extent(self) -> int:
        number = min({*range(1, _MOST_EXTENTS)} - self._extents.keys())
        latest = torch.zeros((self._streams, self.size), dtype=torch.uint8, device=self.device)
        self._streams_state = latest, self._table.new_zeros((self._streams, self._tiles, 3))
        self._extents[number] = Extent(self._addresses[number])
        self._open = number
        return number

    def _hand_over(self, slots: range, number: int) -> None:
        owners = self._owners[slots.start : slots.stop]
        losses = np.bincount(owners).tolist()
        owners[:] = number
        for old, lost in enumerate(losses):
            if old and lost:
                self._extents[old].users -= lost
                if not self._extents[old].users and old != self._open:
                    del self._extents[old]

    def _compact(self) -> None:
        """Rows that are rewritten in any order would otherwise keep ever more extents alive."""
        extents = self._extents
        for _ in range(len(extents)):
            closed = [number for number in extents if number != self._open]
            if sum(extents[number].written for number in closed) <= _MOST_LAPS * len(self._owners):
                return
            emptiest = min(closed, key=lambda n: extents[n].users / extents[n].written)
            slots = np.flatnonzero(self._owners == emptiest)
            for piece in self.pieces(len(slots)):
                rows = self.gather(self.uploader.send(slots[piece].astype(np.int64)))
                for run, places in runs(slots[piece].astype(np.int64)):
                    self._append(run, rows[places])

    def gather(self, slots: torch.Tensor, paired: bool = False) -> torch.Tensor:
        out = torch.empty((*slots.shape, self.size), dtype=torch.uint8, device=self.device)
        if paired:
            walk = slots.shape[1], 2, 1, slots.shape[1]
        else:
            members = math.gcd(slots.shape[-1], _MEMBERS) if slots.ndim > 1 else 1
            walk = slots.numel() // members, members, members, 1
        if slots.numel():
            tables = slots.contiguous(), self._table, self._addresses, out
            launch("decode_tiles", walk[0] * self._tiles, self._options, *tables, *walk)
        return out

    def check(self) -> None:
        table = self._table.numpy(force=True)
        assert np.array_equal(table[:, -1], self._owners), "the host is wrong about an extent"
        assert {*np.unique(self._owners).tolist()} <= {0, *self._extents}, "an extent is gone"
        for number, extent in self._extents.items():
            records, used = table[self._owners == number, :-1], int(extent.words[0])
            assert extent.users == len(records), "users are miscounted"
            assert records.max(initial=0) < used <= extent.bound <= len(extent.words)
            assert self._addresses[number] == extent.words.data_ptr()

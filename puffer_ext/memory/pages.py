"""Byte strings that grow at the front, each in a chain of small pages from one arena.

A chain is the first three columns of a row in its owner's table; all zeros is the empty chain. It
owns its pages until `drop` puts them on the free list, from which `push` takes before it touches
new memory. Threads may push to different chains at once, but nothing may run beside `drop`.
"""

from typing import Any

import numpy as np
from numba import types

from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.records import PADDING, Bytes
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INTS, inline, kernel, table
from puffer_ext.memory.region import Region

HEAD = 0  # the first page
ROOM = 1  # unused bytes at the start of the first page
PAGES = 2
CHAIN_COLUMNS = 3
LINK_BYTES = 4

# The page size is read for every row, so it lies in another cache line than what threads change.
_FREE, _TOP, _PAGE_BYTES = 0, 1, 17
_MOST_PAGES = 2**31 - 1

# The arena as kernels see it: its bytes, the page after each page, and the counters above.
Arena = tuple[Any, Any, Any]
ARENA = types.Tuple([BYTES, types.Array(types.int32, 1, "C"), INTS])
CHAINS = table(types.int32)


class Pages:
    def __init__(self, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._data = Region(np.uint8)
        self._links = Region(np.int32)
        self._counters = np.zeros(_PAGE_BYTES + 1, np.int64)
        self._counters[[_FREE, _PAGE_BYTES]] = -1, page_bytes
        self._room = 0  # in pages
        self._high_water = 0

    @property
    def used_bytes(self) -> int:
        """Bytes in the pages that have been handed out since `clear`."""
        return self._counters.item(_TOP) * (self.page_bytes + LINK_BYTES)

    @property
    def held_bytes(self) -> int:
        return max(self._high_water, self.used_bytes)

    def reserve(self, pushes: int, size: int) -> None:
        """Make room for that many pushes of `size` bytes in all."""
        pages = self._counters.item(_TOP) + pushes + size // self.page_bytes
        if pages > self._room:
            if pages > _MOST_PAGES:
                raise MemoryError(f"a store has at most {_MOST_PAGES:,} pages")
            self._data.reserve(pages * self.page_bytes)
            self._links.reserve(pages)
            fitting = len(self._data.array) // self.page_bytes
            self._room = min(fitting, len(self._links.array), _MOST_PAGES)

    def arena(self) -> Arena:
        """For kernels, until the next `reserve`. While it is kept, growth has to copy."""
        return self._data.array, self._links.array, self._counters

    def clear(self) -> None:
        """Take every page back. The owner empties its chains."""
        self._high_water = self.held_bytes
        self._counters[: _TOP + 1] = -1, 0

    def sizes(self, chains: np.ndarray) -> np.ndarray:
        return chains[..., PAGES].astype(np.int64) * self.page_bytes - chains[..., ROOM]

    def read(self, chains: np.ndarray, ids: np.ndarray, sizes: np.ndarray) -> Bytes:
        """The first `sizes` bytes of those chains, end to end, and then padding."""
        out = np.empty(int(sizes.sum()) + PADDING, np.uint8)
        out[-PADDING:] = 0
        _read(self.arena(), chains, ids, sizes, out)
        return out

    def replace(
        self, chains: np.ndarray, ids: np.ndarray, old: np.ndarray, data: Bytes, new: np.ndarray
    ) -> None:
        """Swap the first `old` bytes of those chains for `new` bytes each, end to end in `data`."""
        self.reserve(len(ids), len(data))
        _replace(self.arena(), chains, ids, old, data, new)

    def seal(self, stage: Stage, chains: np.ndarray, ids: np.ndarray, sizes: np.ndarray) -> None:
        """Turn the first `sizes` bytes of each of those chains into a packet."""
        self.replace(chains, ids, sizes, *stage.seal_each(self.read(chains, ids, sizes), sizes))

    def check(self, chains: np.ndarray) -> None:
        """Assert that every page is in exactly one chain, or free."""
        links = self._links.array
        owned = []
        for page, count in chains[:, [HEAD, PAGES]].tolist():
            for _ in range(count):
                owned.append(page)
                page = int(links[page])
        page = int(self._counters[_FREE])
        while page >= 0 and len(owned) <= self._counters[_TOP]:
            owned.append(page)
            page = int(links[page])
        assert sorted(owned) == list(range(self._counters[_TOP])), "a page is lost or shared"


@inline
def size_of(arena: Arena, chains: np.ndarray, chain: int) -> int:
    return chains[chain, PAGES] * arena[2][_PAGE_BYTES] - chains[chain, ROOM]


@inline
def front_of(arena: Arena, chains: np.ndarray, chain: int) -> int:
    """Where the chain's first byte is in the arena."""
    return chains[chain, HEAD] * arena[2][_PAGE_BYTES] + chains[chain, ROOM]


@inline
def front_bytes(arena: Arena, chains: np.ndarray, chain: int) -> int:
    """How many of the chain's bytes lie there, in its first page."""
    return arena[2][_PAGE_BYTES] - chains[chain, ROOM]


@inline
def _take_page(links: np.ndarray, counters: np.ndarray) -> int:
    page = counters[_FREE]
    while page >= 0:
        seen = simd.compare_swap(counters, 8 * _FREE, page, links[page])
        if seen == page:
            return page
        page = seen
    return simd.fetch_add(counters, 8 * _TOP, 1)


@inline
def push(arena: Arena, chains: np.ndarray, chain: int, source: Bytes, at: int, size: int) -> None:
    """Put `size` bytes before the chain's first."""
    data, links, counters = arena
    page_bytes = counters[_PAGE_BYTES]
    page, room = int(chains[chain, HEAD]), int(chains[chain, ROOM])
    while size > room:
        size -= room
        simd.copy(data, page * page_bytes, source, at + size, room)
        fresh = _take_page(links, counters)
        links[fresh] = page
        page, room = fresh, page_bytes
        chains[chain, HEAD] = page
        chains[chain, PAGES] += 1
    simd.copy(data, page * page_bytes + room - size, source, at, size)
    chains[chain, ROOM] = room - size


@inline
def drop(arena: Arena, chains: np.ndarray, chain: int, size: int) -> None:
    """Remove the chain's first `size` bytes."""
    _, links, counters = arena
    page, room = int(chains[chain, HEAD]), chains[chain, ROOM] + size
    while room >= counters[_PAGE_BYTES]:
        following = links[page]
        links[page] = counters[_FREE]
        counters[_FREE] = page
        page, room = following, room - counters[_PAGE_BYTES]
        chains[chain, PAGES] -= 1
    chains[chain, HEAD] = page if chains[chain, PAGES] else 0
    chains[chain, ROOM] = room


@inline
def copy_out(arena: Arena, chains: np.ndarray, chain: int, size: int, out: Bytes, to: int) -> None:
    """Copy the chain's first `size` bytes."""
    data, links, counters = arena
    page_bytes = counters[_PAGE_BYTES]
    page, room = int(chains[chain, HEAD]), int(chains[chain, ROOM])
    while size > 0:
        part = min(size, page_bytes - room)
        following = links[page]
        simd.prefetch(data, following * page_bytes)
        simd.copy(out, to, data, page * page_bytes + room, part)
        page, room = following, 0
        to += part
        size -= part


@kernel(ARENA, CHAINS, INTS, INTS, BYTES)
def _read(arena: Arena, chains: np.ndarray, ids: np.ndarray, sizes: np.ndarray, out: Bytes) -> None:
    to = 0
    for i in range(len(ids)):
        copy_out(arena, chains, ids[i], sizes[i], out, to)
        to += sizes[i]


@kernel(ARENA, CHAINS, INTS, INTS, INPUT, INTS)
def _replace(
    arena: Arena, chains: np.ndarray, ids: np.ndarray, old: np.ndarray, data: Bytes, new: np.ndarray
) -> None:
    at = 0
    for i in range(len(ids)):
        drop(arena, chains, ids[i], old[i])
        push(arena, chains, ids[i], data, at, new[i])
        at += new[i]

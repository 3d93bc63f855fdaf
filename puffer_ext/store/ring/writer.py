"""The kernel that adds observations to the ring's streams, holding each frame once."""

import numpy as np

from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.planes import split_row
from puffer_ext.codec.delta.records import LINE, Bytes
from puffer_ext.codec.delta.workspace import RECORD, ROW, WORK, WORKSPACE
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, INTS, inline, kernel
from puffer_ext.store.memory import pages
from puffer_ext.store.memory.pages import ARENA, CHAINS, Arena
from puffer_ext.store.ring import groups as g

# Longer groups spread the cost of their first record, and make each read decode more.
GROUP_FRAMES = 32
GROUP_BYTES = 4096


@inline
def _blank_frames(batch: Bytes, at: int, width: int, most: int) -> int:
    """How many frames of zeros an observation starts with, up to `most`."""
    for frame in range(most):
        start = at + frame * width
        for offset in range(0, width, 8):
            if simd.load_word(batch, start + min(offset, width - 8)):
                return frame
    return most


@inline
def _has_room(arena: Arena, groups: np.ndarray, group: int, width: int) -> bool:
    small = pages.size_of(arena, groups, group) < max(2 * width, GROUP_BYTES)
    return small and groups[group, g.FRAMES] < GROUP_FRAMES


@inline
def _seal(
    arena: Arena,
    groups: np.ndarray,
    counters: np.ndarray,
    stream: np.ndarray,
    newest: Bytes,
    limit: int,
    frame: Bytes,
    record: Bytes,
    work: Bytes,
) -> None:
    """Put the record for the open group's last frame, `newest`, in front of the others."""
    width = len(newest)
    group, anchor = stream[g.OPEN_GROUP], stream[g.STREAM_ANCHOR]
    frames = groups[group, g.FRAMES]
    # An anchor costs a raw frame, so a new one is made only after the old one has wasted several,
    # and only where frames resemble each other.
    alike = frames > 4 and pages.size_of(arena, groups, group) < frames * width // 4
    if alike and (anchor == 0 or stream[g.REGRET] >= 4 * width):
        if anchor:
            g.release(arena, groups, counters, anchor, 0, 1)
        anchor = g.create(groups, counters, g.RAW_FRAME, 0)
        groups[anchor, g.USERS] = 1
        pages.push(arena, groups, anchor, newest, 0, width)
        stream[g.STREAM_ANCHOR] = anchor
        stream[g.REGRET] = 0
    if anchor:
        pages.copy_out(arena, groups, anchor, width, frame, 0)
    else:
        simd.fill_zeros(frame, 0, width)
    size = records.encode(newest, 0, frame, 0, width, limit, record, work)[0]
    pages.push(arena, groups, group, record, 0, size)
    groups[group, g.KIND] = g.SEALED
    if anchor:
        stream[g.REGRET] = min(4 * width, stream[g.REGRET] + max(0, size - width // 8))
        if size <= width:
            groups[group, g.ANCHOR] = anchor
            groups[anchor, g.USERS] += 1


@kernel(
    ARENA, CHAINS, INTS, g.STREAMS, BYTES, g.SLOTS, *[INT] * 6, INPUT, INPUT, BYTES, WORKSPACE, INTS
)
def add(
    arena: Arena,
    groups: np.ndarray,
    counters: np.ndarray,
    streams: np.ndarray,
    latest: Bytes,
    slots: np.ndarray,
    first_slot: int,
    depth: int,
    width: int,
    limit: int,
    pixels: int,
    channels: int,
    first: Bytes,
    second: Bytes,
    planes: Bytes,
    space: np.ndarray,
    sealed: np.ndarray,
) -> int:
    """Write the observations in `first` and then `second` to the slots from `first_slot` on.

    Unless `pixels` is 1, their channels are interleaved, and each goes through `planes`. `latest`
    is each env's latest observation. Lists the groups that it seals in `sealed`, as far as that has
    room, and returns how many it listed.
    """
    frame, record, work = space[0, ROW], space[0, RECORD], space[0, WORK]
    size = depth * width
    older = size - width
    listed = 0
    env = 0
    for i in range((len(first) + len(second)) // size):
        batch, at = first, i * size
        if at >= len(first):
            batch, at = second, at - len(first)
        if pixels > 1:
            split_row(batch, at, pixels, channels, size, planes)
            batch, at = planes, 0
        stream, own = streams[env], env * size
        newest = latest[own + older : own + size]
        group, frames = stream[g.OPEN_GROUP], stream[g.DEPTH]
        if not records.same(batch, at, latest, own, size):
            old_group, old_place, old_frames = group, groups[group, g.FRAMES] - 1, frames
            if older >= LINE and records.same(batch, at, latest, own + width, older):
                counters[g.SLIDES] += 1
                fresh, frames = 1, min(frames + 1, depth)
            else:
                counters[g.BREAKS] += 1
                fresh = frames = depth - _blank_frames(batch, at, width, depth - 1)

            for start in range(at + size - fresh * width, at + size, width):
                if group and _has_room(arena, groups, group, width):
                    length, delta, changed = records.encode(
                        newest, 0, batch, start, width, limit, record, work
                    )
                    records.adopt(newest, 0, batch, start, width, changed, work)
                    pages.push(arena, groups, group, record, 0, length)
                    groups[group, g.FRAMES] += 1
                    counters[g.DELTAS] += 1
                    counters[g.DELTA_BYTES] += min(delta, width)
                    continue
                if group:
                    _seal(arena, groups, counters, stream, newest, limit, frame, record, work)
                    if listed < len(sealed):
                        sealed[listed] = group
                        listed += 1
                group = g.create(groups, counters, g.OPEN, group)
                stream[g.OPEN_GROUP] = group
                simd.copy(newest, 0, batch, start, width)

            simd.copy(latest, own, batch, at, older)
            stream[g.DEPTH] = frames
            g.retain(groups, group, groups[group, g.FRAMES] - 1, frames)
            g.release(arena, groups, counters, old_group, old_place, old_frames)

        place = groups[group, g.FRAMES] - 1 if group else 0
        g.retain(groups, group, place, frames)
        old_group, old_place, old_frames = g.read_slot(slots, first_slot + i)
        g.release(arena, groups, counters, old_group, old_place, old_frames)
        g.write_slot(slots, first_slot + i, group, place, frames)
        env = env + 1 if env + 1 < len(streams) else 0
    return listed

"""Python threads, for the compressors: they release the GIL, but kernels cannot call them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

from puffer_ext.codec.runtime.teams import thread_count

T = TypeVar("T")
R = TypeVar("R")

# Below these, waking a thread and passing the GIL back and forth cost more than they save.
_BYTES_A_THREAD = 1 << 17
_LEAST_ITEM_BYTES = 1 << 12


def map_on_threads(work: Callable[[T], R], items: Sequence[T], size: int) -> list[R]:
    """`work` of each item, where the items come to `size` bytes."""
    threads = min(thread_count(), len(items), size // _BYTES_A_THREAD)
    if threads < 2 or size < len(items) * _LEAST_ITEM_BYTES:
        return [work(item) for item in items]
    results: list[Any] = [None] * len(items)
    places = iter(range(len(items)))

    def drain() -> None:
        for place in places:
            results[place] = work(items[place])

    helpers = [_pool(os.getpid()).submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        running = [helper for helper in helpers if not helper.cancel()]
        wait(running)
    for helper in running:
        helper.result()
    return results


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """Keyed by process, as a forked child inherits the pool but none of its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="puffer-ext")

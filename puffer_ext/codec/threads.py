"""Spreading one batch over threads."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

# Below this much work for each, waking a thread costs more than it saves.
_BYTES_A_THREAD = 1 << 20


def spread(work: Callable[[int, int], None], items: int, item_bytes: int, most_bytes: int) -> None:
    """Call `work(start, stop)` on ranges that cover `items`, each of about `most_bytes` at most."""
    if items and items * item_bytes < 2 * _BYTES_A_THREAD:
        work(0, items)
        return
    threads = min(_thread_count(), items, items * item_bytes // _BYTES_A_THREAD) or 1
    step = max(1, min(-(-items // threads), most_bytes // max(1, item_bytes)))
    # Threads take ranges as they go, so a core that is busy elsewhere delays only one of them.
    starts = iter(range(0, items, step))

    def drain() -> None:
        for start in starts:
            work(start, min(items, start + step))

    helpers = [_pool(os.getpid()).submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        running = [helper for helper in helpers if not helper.cancel()]
        if running:
            wait(running)
    for helper in running:
        helper.result()


def _thread_count() -> int:
    """torch's setting, which torchrun and users already tune. The core never imports torch."""
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else 1


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """Keyed by process, as a forked child inherits the pool but none of its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="puffer-ext")

"""Compiling kernels side by side, in helper processes that end before the call returns."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np

from puffer_ext.codec import series  # noqa: F401 (it has kernels too)
from puffer_ext.codec.delta import chunks
from puffer_ext.codec.narrowing import casts, value_table
from puffer_ext.codec.pixel import frames
from puffer_ext.codec.runtime import caching
from puffer_ext.codec.runtime.jit import Kernel, announce
from puffer_ext.codec.sprites import encoder
from puffer_ext.cores import usable_cores
from puffer_ext.engines import registry, table  # noqa: F401 (and so have all the engines)
from puffer_ext.engines.chunks import reader, tables, writer
from puffer_ext.engines.encoding import Codec
from puffer_ext.engines.frames import reader as frames_reader
from puffer_ext.engines.frames import writer as frames_writer
from puffer_ext.memory import extents, limits

_HELPER_BYTES = 400 << 20
_MOST_UNASKED_HELPERS = 4


def every_kernel() -> list[Kernel]:
    """The slowest to compile come first, so that no core is left with one at the end."""
    for dtype in map(np.dtype, np.typecodes["AllInteger"] + "efd"):
        casts.casts_for(dtype)
        if value_table.has_tables(dtype):
            value_table.kernels_for(value_table.bits_type(dtype))
    slowest = [writer.add, frames_writer.add_coded, frames_writer.add_sprites]
    slowest += frames_writer.add_uncoded, reader.decode
    own = (kernel for name, kernel in Kernel.by_name.items() if name.startswith("puffer_ext."))
    return [*dict.fromkeys([*slowest, *own])]


def expect(codecs: Set[Codec], is_image: bool, is_colour: bool) -> None:
    """A store will sample rows with those codecs. Once it has to wait for one of the kernels that
    this usually takes, the others are compiled in the same pause.
    """
    if Codec.DELTA in codecs:
        pixels, uncoded = (
            Codec.PIXELS in codecs and is_image,
            Codec.FRAMES in codecs and not is_image,
        )
        _expect(pixels, uncoded, pixels and is_colour and Codec.SPRITES in codecs)


@cache
def _expect(pixels: bool, uncoded: bool, tries_sprites: bool) -> None:
    kernels = [writer.add]
    if pixels:
        kernels += [frames_writer.add_coded, frames_reader.read_coded, frames._encode]
    if tries_sprites:
        kernels.append(encoder._try)
    if uncoded:
        kernels += [frames_writer.add_uncoded, frames_reader.read_uncoded]
    kernels += [reader.decode, reader.make_keys]
    if pixels or uncoded:
        kernels += [chunks._measure, tables.blank_slots, table._retire, extents._release]
    for kernel in kernels:
        kernel.before_compiling = partial(_compile_together, kernels)


def _compile_together(kernels: list[Kernel]) -> None:
    """Whatever this leaves undone is compiled when it is needed."""
    for kernel in kernels:
        kernel.before_compiling = None
    count = min(helper_count(), _MOST_UNASKED_HELPERS)
    if count < 2 or not caching.is_writable(caching.folders()[-1]):
        return
    if len(missing := [kernel for kernel in kernels if not kernel.is_cached]) > 1:
        announce(f"{len(missing)} that store and sample observations")
        # Processes that start together must not each start helpers.
        with caching.KernelFile("helpers").turn():
            compile_in_helpers([kernel for kernel in missing if not kernel.is_cached], count)


def helper_count() -> int:
    """One for each core, as far as there is memory, and none where Python is part of a program."""
    if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
        return 0
    return min(usable_cores(), limits.headroom().size // _HELPER_BYTES)


def compile_in_helpers(
    kernels: Sequence[Kernel], count: int, on_done: Callable[[], object] = lambda: None
) -> None:
    """Into the cache. A helper that fails only leaves its kernel out."""
    waiting: SimpleQueue[str] = SimpleQueue()
    for kernel in kernels:
        waiting.put(kernel.name)

    def feed(helper: subprocess.Popen[bytes]) -> None:
        assert helper.stdin and helper.stdout
        with suppress(Empty, OSError):
            while helper.stdin.write(f"{waiting.get_nowait()}\n".encode()) and helper.stdout.read(
                1
            ):
                on_done()

    count = min(count, len(kernels))
    with suppress(OSError), ExitStack() as started:
        helpers = [started.enter_context(_new_helper()) for _ in range(count)]
        threads = started.enter_context(ThreadPoolExecutor(max(1, count)))
        for helper in helpers:
            started.callback(helper.kill)
        list(threads.map(feed, helpers))


def _new_helper() -> subprocess.Popen[bytes]:
    """It finds the same packages as this process. Should that die, its input ends."""
    return subprocess.Popen(
        [sys.executable, "-c", _HELPER, str(Path(__file__).parents[2]), *sys.path],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"NUMBA_CACHE_DIR": caching.chosen_folder(), "OPENBLAS_NUM_THREADS": "1"},
    )


_HELPER = (
    f"import sys; sys.path[:] = sys.argv[2:] + sys.argv[1:2]; import {__name__} as m; m.serve()"
)


def serve() -> None:
    """What a helper does: compile each kernel whose name it reads."""
    every_kernel()
    for line in sys.stdin:
        Kernel.by_name[line.strip()].compile()
        print(end=".", flush=True)

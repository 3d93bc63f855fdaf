"""Check and time decoding on a GPU. Needs only torch, triton, numba, NumPy and a captured file."""

import argparse
import statistics
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

from benchmarks import capture
from benchmarks.gpu_loop import Loop
from puffer_ext.device import TensorReader, TensorSegments
from puffer_ext.device.decoder import CHECKED_BATCHES
from puffer_ext.store import FrameRing

OCEAN = ("breakout", "tetris", "pacman", "nmmo3", "moba", "go")
ATARI = ("MsPacman", "Pong")
TARGETS = {"device GB/s": 100, "device / host": 5, "loop speed / dense": 0.97}

Figures = dict[str, float]


class WrongResult(Exception):
    pass


def capture_file(path: Path, agents: int, horizon: int, transitions: int) -> None:
    arrays = {f"ocean-{env}": capture.ocean(env, agents, horizon) for env in OCEAN}
    arrays |= {f"atari-{game}": np.stack(capture.atari(game, transitions)) for game in ATARI}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The mean time of a call, with the host's share and all that it queued on the device."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    began = perf_counter()
    for _ in range(repeats):
        work()
    synchronize(device)
    return (perf_counter() - began) / repeats


def compare_reads(
    reads: dict[str, Callable[[], torch.Tensor]], device: torch.device, repeats: int
) -> Figures:
    """Check every way to read against "dense", past the library's own checks, then time it."""
    expected = reads["dense"]()
    figures = {}
    for name, read in reads.items():
        for _ in range(CHECKED_BATCHES + 1):
            batch = read()
            if not torch.equal(batch.view(torch.uint8), expected.view(torch.uint8)):
                raise WrongResult(f"the {name} read differs from dense storage")
        figures[f"{name} GB/s"] = expected.nbytes / seconds(read, device, repeats) / 1e9
    return figures | {"device / host": figures["device GB/s"] / figures["host GB/s"]}


def new_segments(steps: np.ndarray, device: torch.device, **options: object) -> TensorSegments:
    horizon, agents, *shape = steps.shape
    return TensorSegments(
        agents, horizon, shape, steps.dtype, "delta", device, agents=agents, **options
    )


def measure_segments(
    steps: np.ndarray, minibatch: int, device: torch.device, repeats: int
) -> Figures:
    agents = steps.shape[1]
    stores = {
        "dense": torch.from_numpy(steps).to(device).transpose(0, 1).contiguous(),
        "device": new_segments(steps, device, decode="device"),
        "offload": new_segments(steps, device, decode="device", offload=True),
        "host": new_segments(steps, device, decode="host"),
    }
    for name in ("device", "offload", "host"):
        for step, observations in enumerate(steps):
            stores[name][0:agents, step] = observations
    index = torch.from_numpy(np.random.default_rng(0).integers(agents, size=minibatch)).to(device)
    reads = {name: partial(store.__getitem__, index) for name, store in stores.items()}
    return compare_reads(reads, device, repeats)


def measure_loop(steps: np.ndarray, minibatch: int, device: torch.device, repeats: int) -> Figures:
    horizon, agents, *shape = steps.shape
    dtype = torch.from_numpy(steps).dtype
    # Ours goes first, so that workspaces which torch allocates once count against it.
    makers = {
        "device": lambda: new_segments(steps, device, decode="device"),
        "dense": lambda: torch.zeros((agents, horizon, *shape), dtype=dtype, device=device),
    }
    figures, loops = {}, {}
    for name, make in makers.items():
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
        loops[name] = Loop(steps, make(), minibatch)
        for _ in range(-(-CHECKED_BATCHES // (agents // minibatch))):
            loops[name].epoch()
        if device.type == "cuda":
            figures[f"{name} peak MB"] = (torch.cuda.max_memory_allocated(device) - before) / 1e6
    # Taking turns spreads any drift in the machine's speed over both.
    ratios = [
        seconds(loops["dense"].epoch, device, 1) / seconds(loops["device"].epoch, device, 1)
        for _ in range(repeats)
    ]
    return figures | {"loop speed / dense": statistics.median(ratios)}


def measure_replay(columns: np.ndarray, batch: int, device: torch.device, repeats: int) -> Figures:
    """`columns` is obs and next_obs, as (2, transitions, *obs)."""
    ring = FrameRing(columns.shape[1], 1, columns.shape[2:], columns.dtype, "delta", columns=2)
    ring.write_rows(0, *columns[:, :, None])
    rows = np.random.default_rng(0).integers(ring.rows, size=batch)
    dense, dense_rows = torch.from_numpy(columns[1]).to(device), torch.from_numpy(rows).to(device)
    reads = {"dense": partial(dense.__getitem__, dense_rows)}
    for decode in ("device", "host"):
        reads[decode] = partial(TensorReader(decode).read, ring, 2 * rows + 1, device)
    return compare_reads(reads, device, repeats)


def run(args: argparse.Namespace) -> None:
    device = torch.device(args.device)
    on_gpu = device.type == "cuda"
    print(torch.cuda.get_device_name(device) if on_gpu else "Interpreter: no figure is a GPU's.")
    rollouts = []
    with np.load(args.file) as data:
        for name in data:
            array = data[name]
            if name.startswith("ocean"):
                steps = array.take(np.arange(args.segments), axis=1, mode="wrap")
                figures = measure_segments(steps, args.minibatch, device, args.repeats)
                figures |= measure_loop(steps, args.minibatch, device, args.repeats)
                rollouts.append(figures)
            else:
                figures = measure_replay(array, args.minibatch, device, args.repeats)
            print(
                f"{name}: exact",
                *(f"{key} {value:.4g}" for key, value in figures.items()),
                sep=", ",
            )
    for key, target in TARGETS.items() if rollouts else ():
        values = [figures[key] for figures in rollouts]
        mean = statistics.geometric_mean(values)
        verdict = "not judged" if not on_gpu else "met" if mean >= target else "MISSED"
        print(
            f"{key}: geometric mean {mean:.3g}, least {min(values):.3g}, target {target}: {verdict}"
        )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("file", nargs="?", type=Path, default=Path("build/gpu-data.npz"), help="captured data")
    add("--capture", action="store_true", help="write the file; needs PufferLib and Atari, no GPU")
    add("--device", default="cuda", help="cpu runs the kernels under TRITON_INTERPRET=1")
    sizes = {
        "agents": (1024, "Ocean agents to capture"),
        "horizon": (64, "Ocean steps to capture"),
        "transitions": (2048, "Atari steps to capture"),
        "segments": (8192, "segments in a rollout; captured agents repeat to fill it"),
        "minibatch": (512, "segments, or Atari stacks, in a batch"),
        "repeats": (20, "timed calls for each figure"),
    }
    for name, (default, text) in sizes.items():
        add(f"--{name}", type=int, default=default, help=text)
    args = parser.parse_args(argv)
    for name in sizes:
        if getattr(args, name) < 1:
            parser.error(f"--{name} is {getattr(args, name)}. Use at least 1.")
    if args.capture:
        capture_file(args.file, args.agents, args.horizon, args.transitions)
        return 0
    if args.minibatch > args.segments:
        parser.error(f"--minibatch {args.minibatch} is more than --segments {args.segments}.")
    if not args.file.is_file():
        parser.error(f"{args.file} does not exist. Make it with --capture, on any machine.")
    if args.device != "cpu" and not (args.device.startswith("cuda") and torch.cuda.is_available()):
        parser.error(f"torch has no {args.device} device. Use a GPU machine, or --device cpu.")
    with warnings.catch_warnings():
        # Falling back is right for a user, but here it would time the host as the device.
        warnings.filterwarnings("error", "puffer-ext cannot decode", UserWarning)
        try:
            run(args)
        except (UserWarning, WrongResult) as error:
            print(f"FAILED: {error}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Check and time the stores, SB3's buffers and whole training runs on a GPU."""

import argparse
import sys
import warnings
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu import reads
from benchmarks.gpu.measure import Setup, WrongResult
from benchmarks.tables import markdown

# Each is imported only if it is wanted, as the later ones need SB3, Atari and PufferLib.
SECTIONS = "reads", "buffers", "training"
_SIZES = {
    "agents": (1024, "Ocean agents to capture"),
    "horizon": (64, "Ocean steps to capture"),
    "transitions": (4096, "Atari steps to capture"),
    "segments": (8192, "segments in a rollout; captured agents repeat to fill it"),
    "minibatch": (512, "segments in a batch"),
    "repeats": (20, "timed calls in each round"),
}


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("file", nargs="?", type=Path, default=Path("build/gpu-data.npz"), help="captured data")
    add("--capture", action="store_true", help="write the file; needs PufferLib and Atari, no GPU")
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the sections to run")
    add("--device", default="cuda", help="cpu runs the kernels under TRITON_INTERPRET=1")
    add("--quick", action="store_true", help="tiny batches and runs, whose timings mean nothing")
    for name, (default, text) in _SIZES.items():
        add(f"--{name}", type=int, default=default, help=text)
    args = parser.parse_args(argv)
    for name in _SIZES:
        if getattr(args, name) < 1:
            parser.error(f"--{name} is {getattr(args, name)}. Use at least 1.")
    if args.capture:
        return args
    if args.minibatch > args.segments:
        parser.error(f"--minibatch {args.minibatch} is more than --segments {args.segments}.")
    if not args.file.is_file():
        parser.error(f"{args.file} does not exist. Make it with --capture, on any machine.")
    if args.device != "cpu" and not (args.device.startswith("cuda") and torch.cuda.is_available()):
        parser.error(f"torch has no {args.device} device. Use a GPU machine, or --device cpu.")
    return args


def main(argv: list[str] | None = None) -> int:
    args = _arguments(argv)
    if args.capture:
        reads.capture_file(args.file, args.agents, args.horizon, args.transitions)
        return 0
    device = torch.device(args.device)
    setup = Setup(device, args.segments, args.minibatch, args.repeats, args.quick)
    on_gpu = device.type == "cuda"
    print(torch.cuda.get_device_name(device) if on_gpu else "Interpreter: no figure is a GPU's.")
    with warnings.catch_warnings(), np.load(args.file) as data:
        # Falling back is right for a user, but here it would time the host as the device.
        warnings.filterwarnings("error", "puffer-ext cannot", UserWarning)
        try:
            for name in args.only:
                for title, rows in import_module(f"benchmarks.gpu.{name}").run(data, setup).items():
                    print(markdown(title, rows), flush=True)
        except (UserWarning, WrongResult) as error:
            print(f"FAILED: {error}", file=sys.stderr)
            return 1
    print("Every batch was exact.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""`python -m benchmarks`: the figures in docs/performance.md. It needs Linux."""

import argparse
import json
import platform
from importlib.metadata import version
from pathlib import Path

import torch
from llvmlite import binding

from benchmarks import contenders, datasets, report
from benchmarks.measure import FULL, QUICK, Tables
from benchmarks.sections import SECTIONS, run_section
from benchmarks.tables import markdown
from puffer_ext.codec.runtime.jit import WIDE


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--quick", action="store_true", help="small sizes and no other libraries")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--out", type=Path, default=datasets.ROOT / "build/bench")
    args = parser.parse_args()
    size = QUICK if args.quick else FULL
    args.out.mkdir(parents=True, exist_ok=True)

    machine = {
        "cpu": binding.get_host_cpu_name(),
        "threads": args.threads,
        "vector path": "wide" if WIDE else "portable",
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "numpy", "numba", "stable-baselines3")},
        "not installed": ", ".join(contenders.missing_peers()),
    }
    tables: Tables = {"Machine": [machine]}
    print(markdown("Machine", [machine]), flush=True)
    datasets.ensure([data for name in args.only for data in SECTIONS[name].data_sets(size)])
    for name in args.only:
        for title, rows in run_section(name, size, args.threads).items():
            if rows:
                tables[title] = rows
                print(markdown(title, rows), flush=True)
        (args.out / "results.json").write_text(json.dumps(tables, indent=1, ensure_ascii=False))
    if not args.quick and {"rollouts", "replay"} <= set(args.only):
        report.chart(tables, args.out / "memory-and-speed.png")
    print(f"Results are in {args.out}")


if __name__ == "__main__":
    main()

"""Captured data, kept on disk between runs. Run as a module, it captures one set.

Each set is captured in a process of its own, as Ocean's envs share C's random state.
"""

import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zstandard

from benchmarks import capture
from benchmarks.capture import Play

ROOT = Path(__file__).parent.parent
BLOCK_STEPS = 20_000


def folder() -> Path:
    return Path(os.environ.get("PUFFER_EXT_BENCH_DATA", ROOT / "build/bench-data"))


def _path(name: str) -> Path:
    return folder() / f"{name}.zst"


def ocean_name(env: str, agents: int, steps: int, training_epochs: int = 0) -> str:
    return f"ocean-{env}-{agents}-{steps}-{training_epochs}"


def play_name(game: str, steps: int, seed: int = 0, training_steps: int = 0) -> str:
    if game == "ViZDoom":
        return f"vizdoom-defend_the_center-{steps}"
    return f"atari-{game}-{steps}-{seed}-{training_steps}"


def long_play_names(steps: int) -> list[str]:
    """MsPacman in blocks, each played with its own seed."""
    return [play_name("MsPacman", BLOCK_STEPS, seed) for seed in range(steps // BLOCK_STEPS)]


def ensure(names: list[str]) -> None:
    def run(name: str) -> None:
        print(f"capturing {name}", file=sys.stderr, flush=True)
        command = [sys.executable, "-m", "benchmarks.datasets", name]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"Capturing {name} failed:\n{done.stderr}")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, [name for name in dict.fromkeys(names) if not _path(name).exists()]))


def _arrays(name: str) -> dict[str, np.ndarray]:
    ensure([name])
    return dict(np.load(io.BytesIO(zstandard.decompress(_path(name).read_bytes()))))


def load_ocean(name: str) -> np.ndarray:
    return _arrays(name)["observations"]


def load_play(name: str) -> Play:
    return Play(**_arrays(name))


def _capture(name: str) -> None:
    kind, env, *numbers = name.split("-")
    sizes = [int(number) for number in numbers]
    if kind == "ocean":
        arrays = {"observations": capture.ocean(env, *sizes)}
    else:
        arrays = vars(
            (capture.atari_play if kind == "atari" else capture.vizdoom_play)(env, *sizes)
        )
    packed = io.BytesIO()
    np.savez(packed, **arrays)
    path = _path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".partial").write_bytes(zstandard.compress(packed.getbuffer()))
    path.with_suffix(".partial").replace(path)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        _capture(argument)

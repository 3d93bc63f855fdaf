"""`zeros_segments` as a fork uses it, beside our trainer's store and a dense tensor."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

import puffer_ext
from benchmarks import datasets
from benchmarks.measure import Row, Size, Tables, interleaved, seconds, speedup
from benchmarks.rollouts import HORIZON, MINIBATCH_SEGMENTS, TYPICAL

_ENVS = (*TYPICAL, "drone", "terraform")
_MINIBATCHES, _RANGE = 8, slice(16, 48)
_IMAGE_ENVS = 32


def data_sets(size: Size) -> list[str]:
    oceans = [datasets.ocean_name(env, size.agents, HORIZON) for env in _ENVS]
    return [] if size.quick else [*oceans, datasets.play_name("MsPacman", size.transitions)]


def _zeros(steps: torch.Tensor) -> Any:
    return puffer_ext.zeros_segments(steps.shape[1::-1], steps.shape[2:], steps.dtype)


def _write(tensor: Any, steps: torch.Tensor, clears: bool = False) -> Any:
    if clears:
        tensor.clear()
    rows = slice(0, steps.shape[1])
    for step, batch in enumerate(steps):
        tensor[rows, step] = batch
    return tensor


def _read(tensor: Any, batches: Any, *steps: slice) -> None:
    for batch in batches:
        tensor[(batch, *steps) if steps else batch]


def _compare(env: str, size: Size) -> Row:
    steps = torch.from_numpy(datasets.load_ocean(datasets.ocean_name(env, size.agents, HORIZON)))
    dense, fork, own = steps.transpose(0, 1).contiguous(), _zeros(steps), _zeros(steps)
    generator = torch.Generator().manual_seed(0)
    segments = torch.randperm(len(dense), generator=generator).split(MINIBATCH_SEGMENTS)
    singles = torch.randperm(len(dense) * HORIZON, generator=generator).chunk(_MINIBATCHES)

    def ratio(baseline: Callable[[], object], work: Callable[[], object]) -> float:
        works = {"baseline": partial(seconds, baseline), "work": partial(seconds, work)}
        return speedup(*interleaved(works, size.rounds, warm=2).values())

    speed = ratio(
        lambda: _read(_write(own, steps, clears=True), segments),
        lambda: _read(_write(fork, steps), segments),
    )
    flat, dense_flat = (tensor.reshape(-1, *steps.shape[2:]) for tensor in (fork, dense))
    if not torch.equal(flat[singles[0]], dense_flat[singles[0]]):
        raise AssertionError("zeros_segments changed the observations")
    held = own.stats()["held_bytes"]
    return {
        "env": env,
        "held, of our trainer's": fork.stats()["held_bytes"] / held,
        "peak, of that": fork.stats()["peak_bytes"] / held,
        "speed beside our trainer's": speed,
        "single steps": ratio(partial(_read, dense_flat, singles), partial(_read, flat, singles)),
        "32 steps of chosen segments": ratio(
            partial(_read, dense, segments, _RANGE), partial(_read, fork, segments, _RANGE)
        ),
    }


def _images(size: Size) -> list[Row]:
    stacks = datasets.load_play(datasets.play_name("MsPacman", size.transitions)).stacks()[0]
    by_env = torch.from_numpy(stacks[: _IMAGE_ENVS * HORIZON]).unflatten(0, (_IMAGE_ENVS, HORIZON))
    steps = by_env.transpose(0, 1).contiguous()
    forms = {"uint8": steps, "x / 255": steps / 255, "x / 127.5 - 1": steps / 127.5 - 1}
    held = {
        name: _write(_write(_zeros(own), own), own).stats()["held_bytes"]
        for name, own in forms.items()
    }
    return [{"form": name, "held, of uint8's": own / held["uint8"]} for name, own in held.items()]


def _saving(env: str) -> Row:
    """As `puffer-ext probe` captures it, under the env's own config."""
    from puffer_ext.cli.probing.pufferlib_envs import capture

    steps = torch.from_numpy(capture(env, [], None).observations)
    stats = _write(_write(_zeros(steps), steps), steps).stats()
    return {"env": env, "bytes an obs": steps[0, 0].nbytes, "memory": stats["ratio"]}


def _every_ocean_env() -> list[Row]:
    from puffer_ext.trainer import catalog

    ocean = [family for family in catalog.families() if family.package == "ocean"]
    envs = [env for env, obstacle in catalog.obstacles(ocean) if obstacle is None]
    # Each in a process of its own, as Ocean's envs share C's random state.
    with ProcessPoolExecutor(
        2, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        return sorted(pool.map(_saving, envs), key=lambda row: -row["memory"])


def run(size: Size) -> Tables:
    if size.quick:
        return {}
    return {
        "A fork's rollout, with reads beside dense": [_compare(env, size) for env in _ENVS],
        "A fork's float images": _images(size),
        "Every Ocean env": _every_ocean_env(),
    }

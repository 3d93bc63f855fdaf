"""Captures play from envs that cannot be installed beside PufferLib.

`make bench-data` runs this file in an environment of its own, so it imports nothing of the project.
Each data set is one .npz: `observations` (steps + 1), `dones` (steps), and `finals`, which holds
the last observation of each episode that ended. A run of 8 Procgen envs has only `observations`.
"""

import argparse
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

STEPS = 2000
PROCGEN_GAMES = [
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot"),
    *("heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
]

# Each observation, with the final one of the episode before it if it begins another.
Stream = Iterator[tuple[np.ndarray, np.ndarray | None]]


def _gymnasium(env: Any, act: Callable[[Any], Any] | None = None) -> Stream:
    env.action_space.seed(0)
    obs, final = env.reset(seed=0)[0], None
    while True:
        yield obs, final
        obs, _, ended, cut, _ = env.step(act(env) if act else env.action_space.sample())
        obs, final = (env.reset()[0], np.array(obs)) if ended or cut else (obs, None)


def minigrid(name: str, pixels: bool = True) -> Stream:
    import gymnasium
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    env = gymnasium.make(f"MiniGrid-{name}-v0")
    return _gymnasium(ImgObsWrapper(RGBImgPartialObsWrapper(env) if pixels else env))


def mujoco(name: str, history: int = 0) -> Stream:
    import gymnasium

    env: Any = gymnasium.make(f"{name}-v5")
    wrappers: Any = gymnasium.wrappers
    return _gymnasium(wrappers.FrameStackObservation(env, history) if history else env)


def car_racing() -> Stream:
    """A random driver never leaves the start, so this one steers for the track ahead."""
    import gymnasium

    def drive(env: Any) -> np.ndarray:
        hull, track = env.unwrapped.car.hull, np.array(env.unwrapped.track)[:, 2:]
        nearest = np.linalg.norm(track - hull.position, axis=1).argmin()
        ahead = track[(nearest + 5) % len(track)] - hull.position
        turn = (np.arctan2(-ahead[0], ahead[1]) - hull.angle + np.pi) % (2 * np.pi) - np.pi
        gas = 0.3 * (np.linalg.norm(hull.linearVelocity) < 40)
        return np.array([np.clip(-turn, -1, 1), gas, 0], np.float32)

    return _gymnasium(gymnasium.make("CarRacing-v3"), drive)


def highway() -> Stream:
    import gymnasium

    observation = {
        "type": "GrayscaleObservation",
        "observation_shape": (128, 64),
        "stack_size": 4,
        "weights": [0.2989, 0.5870, 0.1140],
        "scaling": 1.75,
    }
    config = {"observation": observation}
    return _gymnasium(gymnasium.make("highway_env:highway-fast-v0", config=config))


def crafter() -> Stream:
    from crafter import Env

    env, random = Env(seed=0), np.random.default_rng(0)
    obs, final = env.reset(), None
    while True:
        yield obs, final
        obs, _, done, _ = env.step(random.integers(env.action_space.n))
        obs, final = (env.reset(), obs) if done else (obs, None)


def procgen(name: str) -> Stream:
    from procgen import ProcgenGym3Env

    env = ProcgenGym3Env(1, name, distribution_mode="easy", rand_seed=0)
    random, before = np.random.default_rng(0), None
    while True:
        _, obs, first = env.observe()
        yield obs["rgb"][0], before if first[0] else None  # Procgen draws no final frame
        before = obs["rgb"][0].copy()
        env.act(random.integers(env.ac_space.eltype.n, size=1))


def procgen_run(name: str, steps: int = 1500, envs: int = 8) -> np.ndarray:
    from procgen import ProcgenGym3Env

    env = ProcgenGym3Env(envs, name, distribution_mode="easy", num_levels=200, rand_seed=0)
    random, frames = np.random.default_rng(0), []
    for _ in range(steps):
        frames.append(env.observe()[1]["rgb"].copy())
        env.act(random.integers(env.ac_space.eltype.n, size=envs))
    return np.stack(frames)


def dm_control(domain: str, task: str) -> Stream:
    """As DrQ sees it: three RGB frames of 84 by 84, channel-first, with each action twice."""
    from dm_control import suite

    env, random = suite.load(domain, task, task_kwargs={"random": 0}), np.random.default_rng(0)
    final = None

    def look() -> np.ndarray:
        return env.physics.render(84, 84, camera_id=0).transpose(2, 0, 1)

    while True:
        step, frames = env.reset(), deque([look()] * 3, 3)
        while not step.last():
            yield np.concatenate(frames), final
            action, final = random.uniform(-1, 1, env.action_spec().shape), None
            step = [env.step(action) for _ in range(2)][-1]
            frames.append(look())
        final = np.concatenate(frames)


def vizdoom(scenario: str, depth: bool = False) -> Stream:
    import cv2
    import vizdoom as doom

    game, random = doom.DoomGame(), np.random.default_rng(0)
    game.load_config(str(Path(doom.scenarios_path, f"{scenario}.cfg")))
    game.set_window_visible(False)
    game.set_screen_format(doom.ScreenFormat.RGB24)
    game.set_screen_resolution(doom.ScreenResolution.RES_160X120)
    game.set_depth_buffer_enabled(depth)
    game.set_seed(0)
    buttons = np.eye(game.get_available_buttons_size(), dtype=int).tolist()

    def look() -> np.ndarray:
        if depth:
            return game.get_state().depth_buffer[..., None].copy()
        return cv2.resize(game.get_state().screen_buffer, (84, 84), interpolation=cv2.INTER_AREA)

    game.init()
    try:
        final = None
        while True:
            obs = look()
            yield obs, final
            game.make_action(buttons[random.integers(len(buttons))], 4)
            final = obs if game.is_episode_finished() else None  # it draws no final frame
            if final is not None:
                game.new_episode()
    finally:
        game.close()


def nethack(key: str) -> Stream:
    """Random moves and commands. A game ends at a death, or after 1,000 steps."""
    from nle import nethack

    random, final = np.random.default_rng(0), None
    actions = [*nethack.CompassDirection, nethack.MiscAction.MORE, nethack.Command.KICK]
    actions += nethack.Command.SEARCH, nethack.Command.EAT, nethack.MiscDirection.DOWN
    game = nethack.Nethack(observation_keys=[key], ttyrec=None, copy=True)
    while True:
        game.set_initial_seeds(*random.integers(1 << 30, size=2).tolist(), False)
        (obs,), ended, steps = game.reset(), False, 0
        while not ended and steps < 1000:
            yield obs, final
            ((obs,), ended), final = game.step(actions[random.integers(len(actions))]), None
            steps += 1
        final = obs


class Source(NamedTuple):
    group: str
    play: Callable[[], Stream]
    frames: int = 1  # in one observation


PIXELS, VECTORS, MORE_PIXELS, SYMBOLS = "pixels", "vectors", "more pixels", "symbols"
SOURCES = {
    "minigrid": Source(PIXELS, partial(minigrid, "DoorKey-8x8")),
    "crafter": Source(PIXELS, crafter),
    "car-racing": Source(PIXELS, car_racing),
    "bigfish": Source(PIXELS, partial(procgen, "bigfish")),
    "starpilot": Source(PIXELS, partial(procgen, "starpilot")),
    "vizdoom": Source(PIXELS, partial(vizdoom, "defend_the_center")),
    "vizdoom-depth": Source(PIXELS, partial(vizdoom, "defend_the_center", depth=True)),
    "cheetah": Source(PIXELS, partial(dm_control, "cheetah", "run"), 3),
    "highway": Source(PIXELS, highway, 4),
    "minigrid-symbolic": Source(VECTORS, partial(minigrid, "DoorKey-8x8", pixels=False)),
    "half-cheetah": Source(VECTORS, partial(mujoco, "HalfCheetah")),
    "half-cheetah-history": Source(VECTORS, partial(mujoco, "HalfCheetah", 8), 8),
    "humanoid": Source(VECTORS, partial(mujoco, "Humanoid")),
    "ant": Source(VECTORS, partial(mujoco, "Ant")),
    "nethack-tty": Source(SYMBOLS, partial(nethack, "tty_chars")),
    "nethack-glyphs": Source(SYMBOLS, partial(nethack, "glyphs")),
    # Others of the same kinds, which show whether the codec fits more than the sets above.
    "coinrun": Source(MORE_PIXELS, partial(procgen, "coinrun")),
    "fruitbot": Source(MORE_PIXELS, partial(procgen, "fruitbot")),
    "lava-crossing": Source(MORE_PIXELS, partial(minigrid, "LavaCrossingS9N2")),
    "my-way-home": Source(MORE_PIXELS, partial(vizdoom, "my_way_home")),
    "health-depth": Source(MORE_PIXELS, partial(vizdoom, "health_gathering", depth=True)),
    "walker": Source(MORE_PIXELS, partial(dm_control, "walker", "walk"), 3),
}


_NAMES = [*SOURCES, *(f"procgen-{game}" for game in PROCGEN_GAMES)]


def _arrays(name: str) -> dict[str, Any]:
    if name not in SOURCES:
        return {"observations": procgen_run(name.removeprefix("procgen-"))}
    played = [(np.array(obs), final) for obs, final in islice(SOURCES[name].play(), STEPS + 1)]
    observations = np.stack([obs for obs, _ in played])
    finals = [final for _, final in played[1:] if final is not None]
    return {
        "observations": observations,
        "dones": np.array([final is not None for _, final in played[1:]]),
        "finals": np.array(finals, observations.dtype).reshape(-1, *observations.shape[1:]),
    }


def _capture(name: str, path: Path) -> None:
    with path.with_suffix(".partial").open("wb") as file:
        np.savez_compressed(file, **_arrays(name))
    path.with_suffix(".partial").replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=_NAMES)
    args = parser.parse_args()
    folder = args.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if args.only:
        _capture(args.only, folder / f"{args.only}.npz")
        return
    # Each in a process of its own, as their renderers clash, and in a folder for ViZDoom's files.
    environment = {"SDL_VIDEODRIVER": "offscreen", "MUJOCO_GL": "osmesa", **os.environ}
    for name in _NAMES:
        if not (folder / f"{name}.npz").exists():
            command = [sys.executable, str(Path(__file__).resolve()), str(folder), "--only", name]
            with TemporaryDirectory() as scratch:
                done = subprocess.run(
                    command, cwd=scratch, env=environment, capture_output=True, text=True
                )
            reason = done.stderr.strip().rpartition("\n")[2]
            print(f"{name}: {f'missing ({reason})' if done.returncode else 'captured'}", flush=True)


if __name__ == "__main__":
    main()

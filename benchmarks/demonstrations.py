"""Captures scripted demonstrations from PushT and from a MuJoCo arm with two cameras.

`make bench-data` runs this file in an environment of its own, so it imports nothing of the project.
Each data set is one .npz: `observations`, and `episode_ends`, as diffusion_policy has them.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

STEPS, SIDE = 3000, 96

# Each step's picture from every camera, and whether the episode ends there.
Play = Iterator[tuple[list[np.ndarray], bool]]


def pusht() -> Play:
    """A clumsy agent tries to get behind the block, and pushes it about."""
    import gymnasium

    env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels", max_episode_steps=125)
    random = np.random.default_rng(0)
    obs, info = env.reset(seed=0)
    while True:
        body = env.unwrapped.block
        agent, block = info["pos_agent"], np.array(body.local_to_world(body.center_of_gravity))
        way = info["goal_pose"][:2] - block
        is_there = np.linalg.norm(way) < 20
        behind = block - 70 * way / (np.linalg.norm(way) + 1e-6)
        is_behind = np.dot(block - agent, way) > 0.8 * np.linalg.norm(
            block - agent
        ) * np.linalg.norm(way)
        move = (block + way / 4 if is_behind else behind) - agent + random.normal(0, 25, 2)
        action = agent + move * min(1, 25 / np.linalg.norm(move))
        following, _, ended, cut, info = env.step(np.clip(action, 0, 512).astype(np.float32))
        ended = ended or cut or is_there or not 50 < block.min() <= block.max() < 462
        yield [obs], ended
        obs, info = env.reset() if ended else (following, info)


def arm() -> Play:
    """Fetch picks up a block and carries it to the goal."""
    import gymnasium
    import mujoco

    env = gymnasium.make("gymnasium_robotics:FetchPickAndPlace-v4")
    model, data, random = env.unwrapped.model, env.unwrapped.data, np.random.default_rng(0)
    renderer, fixed = mujoco.Renderer(model, SIDE, SIDE), mujoco.MjvCamera()
    fixed.lookat[:], fixed.distance, fixed.azimuth, fixed.elevation = (
        (1.3, 0.75, 0.55),
        1.2,
        150,
        -25,
    )

    # Fetch's own wrist camera sits between its fingers, and sees little. This one is mounted beside
    # the hand with a wide lens, as robosuite's is.
    wrist = model.camera("gripper_camera_rgb")
    wrist.pos[:], wrist.fovy[:] = (0, -0.1, -0.04), 75
    wrist.quat[:] = np.cos(1.25), np.sin(1.25), 0, 0  # tilted towards the fingers
    model.geom_rgba[model.body_mocapid[model.geom_bodyid] >= 0] = 0  # the controller's markers
    atexit.register(renderer.close)  # before EGL itself is unloaded

    def look(camera: object) -> np.ndarray:
        renderer.update_scene(data, camera)
        return renderer.render()

    env.reset(seed=0)
    while True:
        obs = env.reset()[0]
        for step in range(50):
            yield [look(fixed), look("gripper_camera_rgb")], step == 49
            hand, block = obs["observation"][:3], obs["achieved_goal"]
            above = block + np.array([0, 0, 0.08 if step < 14 else 0])
            move = 5 * ((above if step < 28 else obs["desired_goal"]) - hand)
            action = [*(move + random.normal(0, 0.05, 3)), 1 if step < 24 else -1]
            obs = env.step(np.clip(action, -1, 1))[0]


SOURCES: dict[tuple[str, ...], Callable[[], Play]] = {
    ("pusht",): pusht,
    ("arm-fixed", "arm-wrist"): arm,
}


def main(folder: Path) -> None:
    os.environ.setdefault("MUJOCO_GL", "egl")
    folder.mkdir(parents=True, exist_ok=True)
    for names, play in SOURCES.items():
        paths = [folder / f"{name}.npz" for name in names]
        if all(path.exists() for path in paths):
            continue
        pictures, ends = zip(*islice(play(), STEPS), strict=True)
        stops = np.union1d(np.flatnonzero(ends) + 1, [STEPS])
        for path, camera in zip(paths, zip(*pictures, strict=True), strict=True):
            with path.with_suffix(".partial").open("wb") as file:
                np.savez_compressed(file, observations=np.stack(camera), episode_ends=stops)
            path.with_suffix(".partial").replace(path)
            print(f"{path.stem}: captured", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

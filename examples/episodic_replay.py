"""A replay of whole episodes in DataLoader workers, in the manner of DrQ-v2.

The loop saves each episode to a folder. Each worker loads its share of the new files, keeps them
compressed, and draws sequences from them.

Usage: python examples/episodic_replay.py
"""

import tempfile
from pathlib import Path

import ale_py  # noqa: F401 (it registers the games)
import numpy as np
from stable_baselines3.common.env_util import make_atari_env
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import puffer_ext

LENGTH, WORKERS = 8, 2


class Sequences(IterableDataset):
    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        worker, episodes = get_worker_info(), []
        random = np.random.default_rng(worker.seed)
        while True:
            while (path := self.folder / f"{worker.id + WORKERS * len(episodes)}.arrays").exists():
                episodes.append(puffer_ext.load(path))  # a file appears only once it is whole
            for _ in range(64):
                episode = episodes[random.integers(len(episodes))]
                start = random.integers(len(episode["rewards"]) - LENGTH + 1)
                yield {key: array[start : start + LENGTH] for key, array in episode.items()}


def play(env):
    frames, rewards, done = [env.reset()[0]], [], False
    while not done:
        obs, (reward,), (done,), _ = env.step([env.action_space.sample()])
        frames.append(obs[0])
        rewards.append(reward)
    observations = puffer_ext.compress(np.stack(frames[:-1]))  # was: np.stack(frames[:-1])
    return {"observations": observations, "rewards": np.array(rewards)}


if __name__ == "__main__":
    env = make_atari_env("MsPacmanNoFrameskip-v4", seed=0)
    with tempfile.TemporaryDirectory() as name:
        loader = DataLoader(Sequences(Path(name)), 16, num_workers=WORKERS)
        for number in range(6):
            episode = play(env)
            puffer_ext.save(Path(name, f"{number}.arrays"), episode)
            if number == WORKERS - 1:  # now each worker has one
                batches = iter(loader)
            if number >= WORKERS - 1:
                batch = next(batches)  # an update would go here
                ratio, shape = episode["observations"].stats()["ratio"], batch["observations"].shape
                print(f"An episode takes {ratio:.0f} times less, and a batch is {tuple(shape)}.")
        del batches

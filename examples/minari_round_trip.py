"""A recording's episodes as a Minari dataset, and that as compressed arrays in one file.

It needs `pip install 'minari>=0.5.4' h5py pillow`, and so NumPy 2.
Minari keeps its datasets under MINARI_DATASETS_PATH.

Usage: python examples/minari_round_trip.py RECORDING DATASET-v0 FILE
"""

import sys

import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

import puffer_ext
from puffer_ext.files import Recording


def to_minari(recording, name):
    spaces = {key: getattr(recording, key) for key in ("observation_space", "action_space")}
    # Minari would store images as JPEG, which changes them.
    dataset = minari.create_dataset_from_buffers(name, [], jpeg_encoding=False, **spaces)
    for episode in recording.episodes():
        truncations = episode.truncations.copy()
        truncations[-1] |= not episode.terminals[-1]  # an Ocean env's truncated step is left out
        buffer = EpisodeBuffer(
            observations=np.concatenate([episode.observations, episode.next_observations[-1:]]),
            actions=episode.actions,
            rewards=episode.rewards,
            terminations=episode.terminals,
            truncations=truncations,
        )
        dataset.update_dataset_from_buffer([buffer])


def from_minari(name):
    arrays = {}
    for episode in minari.load_dataset(name):
        arrays[f"{episode.id}/observations"] = puffer_ext.compress(episode.observations)
        for key in ("actions", "rewards", "terminations", "truncations"):
            arrays[f"{episode.id}/{key}"] = getattr(episode, key)
    return arrays


if __name__ == "__main__":
    folder, dataset_name, path = sys.argv[1:]
    to_minari(Recording(folder), dataset_name)
    puffer_ext.save(path, from_minari(dataset_name))

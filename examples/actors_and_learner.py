"""Actor ranks play Pong and send whole episodes, from which rank 0 learns Q-values.

Usage: torchrun --standalone --nproc-per-node=2 examples/actors_and_learner.py [--dense]

Each round, the actors get the newest weights and send one episode each.
"""

import argparse
import pickle
import time
from collections import deque

import numpy as np
import torch
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage
from torch import distributed, nn

import puffer_ext

parser = argparse.ArgumentParser()
parser.add_argument("--dense", action="store_true", help="send the observations as they are")
parser.add_argument("--rounds", type=int, default=10)
args = parser.parse_args()


def play(env, network):
    frames, actions, rewards, done = [env.reset()[0]], [], [], False
    while not done:
        with torch.no_grad():
            best = network(torch.from_numpy(frames[-1][None]) / 255).argmax().item()
        actions.append(best if random.random() > 0.3 else random.integers(6))
        obs, (reward,), (done,), _ = env.step(actions[-1:])
        frames.append(obs[0])  # the last one is the next episode's, and never counts
        rewards.append(reward)
    observations = np.stack(frames) if args.dense else puffer_ext.compress(np.stack(frames))
    return observations, torch.tensor(actions), torch.tensor(rewards)


def update(network, observations, actions, rewards):
    steps = random.integers(len(actions), size=32)
    now, following = torch.from_numpy(observations[np.stack([steps, steps + 1])]) / 255
    goes_on = torch.from_numpy(steps + 1 < len(actions))
    target = rewards[steps] + 0.99 * goes_on * network(following).amax(1).detach()
    loss = nn.functional.huber_loss(network(now)[range(len(steps)), actions[steps]], target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def actor(network):
    import ale_py  # noqa: F401 (it registers the games)

    env = VecTransposeImage(VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=rank), 4))
    for _ in range(args.rounds):
        share_weights(network)
        distributed.send_object_list([pickle.dumps(play(env, network))], dst=0)


def learner(network):
    replay, steps, sent, began = deque(maxlen=1000), 0, 0, time.perf_counter()
    for _ in range(args.rounds):
        share_weights(network)
        for _ in range(20 if replay else 0):  # while the actors play
            update(network, *replay[random.integers(len(replay))])
        for source in range(1, distributed.get_world_size()):
            distributed.recv_object_list(message := [None], src=source)
            replay.append(pickle.loads(message[0]))
            steps, sent = steps + len(replay[-1][1]), sent + len(message[0])
    speed = steps / (time.perf_counter() - began)
    print(f"{steps} steps came as {sent} bytes, at {speed:.0f} steps a second.")
    print(f"The weights sum to {sum(weight.sum() for weight in network.parameters()):.9f}.")


def share_weights(network):
    for weight in network.parameters():
        distributed.broadcast(weight.data, src=0)


distributed.init_process_group("gloo")
rank = distributed.get_rank()
random = np.random.default_rng(rank)
torch.manual_seed(0)
layers = nn.Conv2d(4, 8, 8, 4), nn.ReLU(), nn.Conv2d(8, 16, 4, 2), nn.ReLU(), nn.Flatten()
q_network = nn.Sequential(*layers, nn.Linear(1296, 6))
optimizer = torch.optim.Adam(q_network.parameters(), 1e-4)
(actor if rank else learner)(q_network)
distributed.destroy_process_group()

"""PPO on Breakout as one plain loop, in the manner of CleanRL. One line compresses its rollout.

Usage: python examples/loop_ppo.py [UPDATES [STEPS]]
"""

import sys

import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

import puffer_ext
from sb3_bridge.training_utils.atari import make_env

UPDATES, STEPS = [*map(int, sys.argv[1:]), *(100, 128)[len(sys.argv) - 1 :]]
ENVS, EPOCHS, MINIBATCHES, GAMMA, LAMBDA, CLIP = 4, 2, 4, 0.99, 0.95, 0.1

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
envs = make_env("BreakoutNoFrameskip-v4", ENVS, DummyVecEnv, seed=0)
shape = envs.observation_space.shape
network = nn.Sequential(
    *(nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()),
    *(nn.Linear(32 * 9 * 9, 256), nn.ReLU(), nn.Linear(256, 1 + envs.action_space.n)),
).to(device)
optimizer = torch.optim.Adam(network.parameters(), 2.5e-4)

# was: obs = torch.zeros((STEPS, ENVS, *shape), device=device)
obs = puffer_ext.zeros((STEPS, ENVS), shape, torch.float32, device=device)
actions, log_probs, rewards, dones, advantages = torch.zeros((5, STEPS, ENVS), device=device)
values = torch.zeros((STEPS + 1, ENVS), device=device)


def tensor(array):
    return torch.tensor(array, dtype=torch.float32, device=device).contiguous()


def judge(images):
    outputs = network(images / 255)
    return torch.distributions.Categorical(logits=outputs[:, 1:]), outputs[:, 0]


@torch.no_grad()
def collect(current):
    for step in range(STEPS):
        obs[step] = current
        policy, values[step] = judge(current)
        action = policy.sample()
        actions[step], log_probs[step] = action, policy.log_prob(action)
        current, rewards[step], dones[step] = map(tensor, envs.step(action.cpu().numpy())[:3])
    values[STEPS], later = judge(current)[1], 0
    for step in reversed(range(STEPS)):
        discount = GAMMA * (1 - dones[step])
        surprise = rewards[step] + discount * values[step + 1] - values[step]
        advantages[step] = later = surprise + discount * LAMBDA * later
    return current


def learn():
    flat_obs, returns = obs.reshape((-1, *shape)), (advantages + values[:STEPS]).ravel()
    for _ in range(EPOCHS):
        for rows in torch.randperm(STEPS * ENVS, device=device).chunk(MINIBATCHES):
            policy, value = judge(flat_obs[rows])
            gain = advantages.ravel()[rows]
            gain = (gain - gain.mean()) / (gain.std() + 1e-8)
            ratio = (policy.log_prob(actions.ravel()[rows]) - log_probs.ravel()[rows]).exp()
            clipped = torch.min(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
            loss = 0.25 * (value - returns[rows]).square() - clipped - 0.01 * policy.entropy()
            optimizer.zero_grad()
            loss.mean().backward()
            optimizer.step()


current = tensor(envs.reset())
for update in range(UPDATES):
    current = collect(current)
    learn()
    print(f"update {update}: {rewards.mean():.3f} reward a step")

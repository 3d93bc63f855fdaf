"""Record CartPole while PufferLib trains on it, then teach SB3's DQN from the recording alone.

From the command line, the first half is `puffer-ext train ENV --record DIR`.
"""

import tempfile
from pathlib import Path

import gymnasium
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger

from puffer_ext import pufferl, vector
from sb3_bridge import CompressedReplayBuffer, with_compression


def make_env() -> gymnasium.Env:
    return gymnasium.make("CartPole-v1")


def record_with_pufferlib(folder: Path) -> None:
    args = pufferl.load_config("default", argv=[])
    args["record"] = str(folder / "recording")
    args["train"].update(
        device="cpu",
        optimizer="adam",
        learning_rate=0.003,
        total_timesteps=16_384,
        minibatch_size=512,
        final_eval_epochs=0,
        data_dir=str(folder / "experiments"),
    )
    pufferl.train("cartpole", args, vector.make(make_env, num_envs=32))


def train_dqn(recording: Path) -> None:
    model = with_compression(DQN)("MlpPolicy", make_env(), learning_rate=0.003, seed=0)
    model.replay_buffer = CompressedReplayBuffer.from_recording(recording, device=model.device)
    model.set_logger(Logger(folder=None, output_formats=[]))
    print(f"Untrained, DQN scores {evaluate_policy(model, model.get_env())[0]:.0f}")

    # `learn` would play the env as well. This is its update step by itself.
    for _ in range(30):
        model.train(gradient_steps=50, batch_size=128)
        model.q_net_target.load_state_dict(model.q_net.state_dict())
    score, _ = evaluate_policy(model, model.get_env())
    print(f"From {model.replay_buffer.size():,} recorded transitions, DQN scores {score:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        record_with_pufferlib(Path(name))
        train_dqn(Path(name, "recording"))

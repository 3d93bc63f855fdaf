"""A trainer of your own, with an auxiliary loss that reads the compressed observations.

It asks a feed-forward policy with discrete actions to answer alike on consecutive steps.

python puffer_aux_loss.py
puffer-ext train CartPole-v1 --trainer-class puffer_aux_loss:Smooth --train.smooth-coef 0.1
"""

import torch
from torch.nn.functional import mse_loss

from puffer_ext import pufferl


class Smooth(pufferl.PuffeRL):
    def train(self):
        picked = torch.randperm(self.segments, device=self.config["device"])
        picked = picked[: self.minibatch_segments]
        segments = self.observations[picked]  # (segments, horizon, *obs); only these are decoded
        logits, values = self.policy(segments.flatten(0, 1), {})
        answers = torch.cat([logits.softmax(-1), values.view(-1, 1)], dim=1)
        answers = answers.unflatten(0, segments.shape[:2])
        same_episode = self.terminals[picked, 1:] == 0
        roughness = mse_loss(answers[:, 1:][same_episode], answers[:, :-1][same_episode])

        # The gradient joins that of the first minibatch.
        (self.config.get("smooth_coef", 0.1) * roughness).backward()
        self.stats["roughness"].append(roughness.item())
        return super().train()


if __name__ == "__main__":
    args = pufferl.load_config("CartPole-v1", ["--vec.num-envs", "16"])
    args["train"].update(
        total_timesteps=8192, minibatch_size=256, optimizer="adam", final_eval_epochs=2
    )
    logs = pufferl.train("CartPole-v1", args, trainer_class=Smooth)
    print(f"Episode return: {logs[-1]['environment/episode_return']:.1f}")

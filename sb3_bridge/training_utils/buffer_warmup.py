"""Fill replay buffers with a trained model's play before learning starts."""

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from puffer_ext.errors import UsageError
from sb3_bridge.training_utils.eval_model import Buffers, eval_model, listed

__all__ = ["eval_model", "warm_up"]

_FILLED_SHARE = 0.9


def warm_up(
    buffer: Buffers,
    n_envs: int,
    warmup_env: VecEnv,
    warmup_model: BaseAlgorithm,
    warmup_episodes: int | None = None,
    mean_ep_len: float | None = None,
) -> tuple[list[float], list[float]]:
    """Fill buffers by `eval_model`, and close the envs.

    Args:
        buffer: A replay buffer, or a list of them.
        n_envs: The first buffer's number of envs.
        warmup_env: The envs to play in.
        warmup_model: The model.
        warmup_episodes: The episodes to play.
        mean_ep_len: Or their mean length, to play as many as fill nine tenths of the first buffer.

    Returns:
        What `eval_model` does.

    Raises:
        UsageError: Neither says how long to play.
    """
    buffers = listed(buffer)
    if not warmup_episodes or warmup_episodes < 1:
        if not (buffers and mean_ep_len and mean_ep_len > 0):
            raise UsageError(
                f"warmup_episodes={warmup_episodes!r} and mean_ep_len={mean_ep_len!r} do not say "
                "how long to play. Give a buffer, and one of the two as a positive number."
            )
        warmup_episodes = round(_FILLED_SHARE * buffers[0].buffer_size * n_envs / mean_ep_len)
    return eval_model(max(1, warmup_episodes), warmup_env, warmup_model, buffer=buffers)

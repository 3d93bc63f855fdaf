"""`puffer-ext train ENV [flags]`: train with compressed experience storage."""

from puffer_ext.trainer.config.loading import load_command
from puffer_ext.trainer.run import train


def main(argv: list[str]) -> int:
    env_name, args = load_command("train", argv)
    train(env_name, args)
    return 0

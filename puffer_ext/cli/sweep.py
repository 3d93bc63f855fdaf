"""`puffer-ext sweep ENV [flags]`: search hyperparameters."""

from puffer_ext.trainer.config.loading import load_command
from puffer_ext.trainer.sweep.command import sweep


def main(argv: list[str]) -> int:
    env_name, args = load_command("sweep", argv)
    sweep(args, env_name)
    return 0

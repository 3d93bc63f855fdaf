"""`puffer-ext eval ENV [flags]`: score a policy."""

from puffer_ext.trainer.config.loading import load_command
from puffer_ext.trainer.evaluation.command import eval


def main(argv: list[str]) -> int:
    env_name, args = load_command("eval", argv)
    eval(env_name, args)
    return 0

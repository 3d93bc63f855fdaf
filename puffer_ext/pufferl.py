"""`pufferlib.pufferl`'s public names, with observations held in compressed storage.

`python -m puffer_ext.pufferl train ENV` is `puffer-ext train ENV`, in the form that torchrun takes.
"""

import sys

if __name__ == "__main__":
    # Before the imports below, so that the command reports a missing PufferLib as one message.
    from puffer_ext.cli.main import main

    sys.exit(main())

from puffer_ext.trainer.compressed import PuffeRL
from puffer_ext.trainer.config.loading import load_config
from puffer_ext.trainer.envs import load_env
from puffer_ext.trainer.evaluation.command import eval
from puffer_ext.trainer.loggers import WandbLogger
from puffer_ext.trainer.policies import load_policy
from puffer_ext.trainer.run import train
from puffer_ext.trainer.sweep.command import sweep
from puffer_ext.trainer.upstream.library import stock

NoLogger = stock.NoLogger
compute_puff_advantage = stock.compute_puff_advantage
downsample = stock.downsample

__all__ = [
    "NoLogger",
    "PuffeRL",
    "WandbLogger",
    "compute_puff_advantage",
    "downsample",
    "eval",
    "load_config",
    "load_env",
    "load_policy",
    "sweep",
    "train",
]

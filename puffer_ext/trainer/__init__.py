"""Training, evaluation and sweeps on PufferLib."""

# First, so that no module here imports torch or pufferlib before their notices are silenced.
from puffer_ext.trainer.upstream import library as library

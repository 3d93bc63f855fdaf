"""Subclasses of the trainer. Some have copies of upstream's loops, which never call ours."""

import numpy as np
import torch

from puffer_ext import pufferl
from puffer_ext.trainer.upstream.library import stock


class Copied(pufferl.PuffeRL):
    evaluate = stock.PuffeRL.evaluate
    train = stock.PuffeRL.train


class CopiedForStock(stock.PuffeRL):
    evaluate = stock.PuffeRL.evaluate
    train = stock.PuffeRL.train


class Counting(stock.PuffeRL):
    """Has state of its own, which differs by rank, and writes down what it has at the end."""

    def __init__(self, *args):
        super().__init__(*args)
        self.rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self.own = {"updates": 0, "mean": np.zeros(2, np.float32), "more": [torch.ones(1), "a"]}

    def train(self):
        logs = super().train()
        self.own["updates"] += 1 + self.rank
        self.own["mean"] += np.float32([0.1, 0.2])
        self.own["last"] = np.float16(self.epoch)
        return logs

    def get_extra_state(self):
        return self.own

    def set_extra_state(self, state):
        self.own = state

    def close(self):
        torch.save(self.own, f"own_{self.rank}.pt")
        return super().close()


class Unsavable(pufferl.PuffeRL):
    def get_extra_state(self):
        return {"clock": self.profile}

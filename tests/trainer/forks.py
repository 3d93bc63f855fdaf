"""Trainers whose loops are copies of upstream's, as people's forks are, and never call ours."""

from puffer_ext import pufferl
from puffer_ext.trainer.upstream.library import stock


class Copied(pufferl.PuffeRL):
    evaluate = stock.PuffeRL.evaluate
    train = stock.PuffeRL.train


class CopiedForStock(stock.PuffeRL):
    evaluate = stock.PuffeRL.evaluate
    train = stock.PuffeRL.train

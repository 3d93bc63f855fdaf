"""What the subclass relies on in PufferLib's trainer. A failure here says what has changed."""

import inspect
import pickle
import threading

import pytest
import torch

from puffer_ext import pufferl
from puffer_ext.trainer.upstream.library import stock
from tests.trainer import toys
from tests.trainer.support import WORKERS, advance, load, toy_args


class Spy:
    def __init__(self, tensor):
        self.tensor, self.writes, self.reads = tensor, [], []

    def __setitem__(self, index, value):
        self.writes.append((index, value.data_ptr()))
        self.tensor[index] = value

    def __getitem__(self, index):
        self.reads.append(index)
        return self.tensor[index]


@pytest.fixture
def stock_trainer(no_stock_dashboard):
    made = []

    def make(*groups):
        args = toy_args(*groups)
        vecenv = pufferl.load_env("tally", args)
        made.append(stock.PuffeRL(args["train"], vecenv, toys.Policy(None)))
        made[-1].observations = Spy(made[-1].observations)
        return made[-1]

    yield make
    for trainer in made:
        trainer.utilization.stop()
        trainer.vecenv.close()


def test_blocks_write_in_turn_and_take_fresh_rows(stock_trainer):
    trainer = stock_trainer(WORKERS, {"train.batch-size": 128})
    trainer.evaluate()
    assert [index for index, _ in trainer.observations.writes] == [
        (slice(first + block, first + block + 4), t)
        for first in (0, 8)
        for t in range(8)
        for block in (0, 4)
    ]
    assert not trainer.observations.reads


def test_train_reads_whole_segments_and_writes_none(stock_trainer):
    trainer = stock_trainer()
    advance(trainer, 1)
    assert [(index.shape, index.dtype) for index in trainer.observations.reads] == 2 * [
        ((4,), torch.int64)
    ]
    assert len(trainer.observations.writes) == 8


def test_cpu_offload_writes_the_envs_own_buffer_and_does_nothing_else(stock_trainer):
    trainer = stock_trainer({"train.cpu-offload": True})
    trainer.evaluate()
    addresses = {address for _, address in trainer.observations.writes}
    assert addresses == {trainer.vecenv.observations.ctypes.data}
    assert inspect.getsource(stock.PuffeRL.evaluate).count("cpu_offload") == 1
    assert "cpu_offload" not in inspect.getsource(stock.PuffeRL.train)


def test_rows_run_out_when_agents_do_not_divide_segments(stock_trainer):
    with pytest.raises(RuntimeError, match="size"):
        stock_trainer({"train.batch-size": 96}).evaluate()


def test_the_monitor_thread_would_block_exit(stock_trainer):
    monitor = stock_trainer().utilization
    assert isinstance(monitor, threading.Thread) and not monitor.daemon


def test_only_reports_and_saves_know_of_ranks():
    def aware(method):
        return any(word in inspect.getsource(method) for word in ("dist_", "distributed"))

    methods = inspect.getmembers(stock.PuffeRL, inspect.isfunction)
    assert {name for name, method in methods if aware(method)} == {
        "mean_and_log",
        "print_dashboard",
        "save_checkpoint",
    }


def test_stock_muon_state_needs_pickle(stock_trainer):
    trainer = stock_trainer({"train.optimizer": "muon"})
    advance(trainer, 1)
    path = trainer.save_checkpoint().replace("model_000001", "trainer_state")
    with pytest.raises(pickle.UnpicklingError):
        load(path)

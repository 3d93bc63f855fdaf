import pytest
import torch

from puffer_ext.trainer.upstream.library import stock
from tests.trainer.support import (
    TOY,
    advance,
    build,
    flags,
    fork_command,
    fork_ranks,
    spawn_python,
    toy_args,
)


@pytest.fixture(scope="package", autouse=True)
def warm(tmp_path_factory):
    """Load the kernels and optimizers once, so that forks need not."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    data_dir = tmp_path_factory.mktemp("warm")
    for method in ("auto", "none", "rle"):
        settings = {"train.optimizer": "muon", "train.compression": method}
        trainer = build(toy_args(settings, {"train.data-dir": data_dir}))
        advance(trainer, 2)
        trainer.release()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def in_temp_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_stock_dashboard(monkeypatch):
    """Stock draws it when its clock says so, and then takes the toy env's "[/odd]" for markup."""
    monkeypatch.setattr(stock.PuffeRL, "print_dashboard", lambda *args, **kwargs: None)


@pytest.fixture
def jobs():
    started = []
    yield started
    for job in started:
        job.kill()


@pytest.fixture
def train_command(jobs, tmp_path):
    """Start `puffer-ext train` on the toy env, in a fork."""

    def start(*groups, env="tally", before=None):
        argv = ["train", env, *flags(TOY, *groups)]
        jobs.append(fork_command(argv, tmp_path / f"job_{len(jobs)}.log", before))
        return jobs[-1]

    return start


@pytest.fixture
def ranks(jobs, tmp_path):
    """Start `puffer-ext train` on two forked ranks. `second` replaces rank 1's arguments."""

    def start(*argv, second=None, **environment):
        argvs = [["train", *map(str, own)] for own in (argv, second or argv)]
        jobs.extend(fork_ranks(argvs, tmp_path, **environment))
        return jobs[-2:]

    return start


@pytest.fixture
def python(jobs, tmp_path):
    """Start a fresh interpreter."""

    def start(*argv, **environment):
        jobs.append(spawn_python(argv, tmp_path / f"job_{len(jobs)}.log", environment))
        return jobs[-1]

    return start

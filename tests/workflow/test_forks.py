"""Forks of PufferLib, made here by copying the installed one's files and changing them."""

import inspect
from pathlib import Path

import pytest
import torch

import puffer_ext
from puffer_ext import pufferl
from puffer_ext.errors import UsageError
from puffer_ext.trainer import envs
from puffer_ext.trainer.config import files
from puffer_ext.trainer.upstream import library
from puffer_ext.trainer.upstream.library import stock
from tests.trainer.support import TOY, flags, toy_args


@pytest.fixture
def copied():
    names = vars(stock) | {"__name__": "their_pufferl"}
    exec(inspect.getsource(stock.PuffeRL), names)
    return names["PuffeRL"]


def test_a_copy_of_the_trainer_is_refused_with_the_line_to_change(copied):
    derived = type("Derived", (copied,), {})
    for bases in [(pufferl.PuffeRL, copied), (copied, pufferl.PuffeRL), (pufferl.PuffeRL, derived)]:
        with pytest.raises(UsageError, match=r"their_pufferl.PuffeRL .* puffer_ext.zeros_segments"):
            type("Mine", bases, {})
    with pytest.raises(UsageError, match="zeros_segments"):
        pufferl.train("tally", toy_args(), trainer_class=copied)


def test_a_mixin_that_calls_its_bases_is_no_fork():
    class Mixin:
        def __init__(self, *args):
            super().__init__(*args)
            self.size = len(self.observations)

        def train(self):
            return super().train()

    assert issubclass(type("Mine", (Mixin, pufferl.PuffeRL), {}), Mixin)


@pytest.mark.parametrize("marks", [[], ["pufferlib/resources/shared", "setup.py"]])
def test_a_forks_env_finds_its_relative_paths(marks, monkeypatch):
    assert not library._is_fork()
    for folder in ["pufferlib/resources/drive", *marks]:
        Path("fork", folder).mkdir(parents=True)
    Path("fork/pufferlib/resources/drive/map").write_text("roads")
    Path("drive.ini").write_text("settings")
    monkeypatch.setattr(library, "PACKAGE_DIR", Path("fork/pufferlib").absolute())
    monkeypatch.setattr(library, "_IS_FORK", library._is_fork())
    paths = Path("drive.ini"), Path("resources/drive/map")
    assert envs._ocean_env(lambda: [path.read_text() for path in paths]) == ["settings", "roads"]
    Path("resources").unlink()


@pytest.fixture
def forks_config(monkeypatch):
    released = files._read_upstream
    own = {"eval.interval": 5, "eval.replay.games": 1, "env.conditioning.kind": "none"}

    def install(*names):
        added = {name: own[name] for name in own if name.startswith(names)}
        monkeypatch.setattr(files, "_read_upstream", lambda path: released(path) | added)

    return install


def test_a_dotted_section_is_a_nested_dict(forks_config):
    def env_of(text, *argv):
        Path("my.ini").write_text(text)
        return pufferl.load_config("default", ["--config", "my.ini", *argv])["env"]

    text = "[env.conditioning]\nkind = all\nLOW = -3.0\n[env.a.b]\nc = [1]"
    assert env_of(text) == {"conditioning": {"kind": "all", "low": -3.0}, "a": {"b": {"c": [1]}}}
    forks_config("env")
    assert env_of("") == {"conditioning": {"kind": "none"}}
    whole = "[env]\nconditioning = {'kind': 'all', 'low': 1}"  # as a run stores it
    assert env_of(whole) == {"conditioning": {"kind": "all", "low": 1}}
    changed = env_of(whole, "--env.conditioning.kind", "reward")
    assert changed == {"conditioning": {"kind": "reward", "low": 1}}


@pytest.mark.slow
def test_a_forks_trainer_gets_its_own_sections(forks_config, command, monkeypatch):
    forks_config("eval")
    seen, released = [], stock.PuffeRL.train
    monkeypatch.setattr(
        stock.PuffeRL, "train", lambda self: seen.append(self.config["eval"]) or released(self)
    )
    first = ["tally", *flags(TOY), "--eval.interval", "0", "--run-name", "first"]
    again = ["--config", "experiments/first/config.ini"]
    longer = ["--resume", "first", "--train.total-timesteps", 2 * TOY["train.total-timesteps"]]
    for argv in (first, again, longer):
        seen.clear()
        status, _, errors = command("train", *argv)
        assert status == 0, errors
        assert seen[-1] == {"interval": 0, "replay": {"games": 1}}


def test_the_indexing_of_pufferlib_4s_pytorch_trainer():
    ours, dense = (
        puffer_ext.zeros((8, 6), (300,), torch.uint8, device="cpu"),
        torch.zeros(8, 6, 300, dtype=torch.uint8),
    )
    segments = torch.tensor([4, 0, 4])
    for _ in range(2):
        for step in range(8):
            ours[step] = dense[step] = (torch.rand(6, 300) < 0.01).byte()
        assert torch.equal(
            ours.transpose(0, 1)[segments], dense.transpose(0, 1).contiguous()[segments]
        )

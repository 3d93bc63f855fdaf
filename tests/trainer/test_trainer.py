"""`pufferl.PuffeRL` and `pufferl.train`, used from Python."""

import copy
import io
import json
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from puffer_ext import pufferl
from puffer_ext.errors import UsageError
from puffer_ext.trainer.upstream.library import pufferlib, stock
from tests.trainer import toys
from tests.trainer.support import (
    BATCH,
    ROOT,
    advance,
    bits,
    build,
    in_fork,
    load,
    metrics,
    toy_args,
)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class ListLogger:
    run_id = "mine"

    def __init__(self):
        self.entries, self.closed_with = [], None

    def log(self, logs, step):
        self.entries.append((step, logs))

    def close(self, model_path):
        self.closed_with = model_path


def test_the_documented_loop():
    def loop():
        args = pufferl.load_config("puffer_breakout")
        args["vec"]["num_envs"], args["env"]["num_envs"] = 2, 8
        args["train"].update(total_timesteps=3 * 1024, minibatch_size=512, device="cpu")
        args["train"]["compression"] = "auto"
        vecenv = pufferl.load_env("puffer_breakout", args)
        policy = pufferl.load_policy(args, vecenv, "puffer_breakout")
        trainer = pufferl.PuffeRL(args["train"], vecenv, policy)
        while trainer.epoch < trainer.total_epochs:
            trainer.evaluate()
            logs = trainer.train()
        stats = trainer.observations.stats()
        trainer.print_dashboard()
        assert isinstance(trainer, stock.PuffeRL)
        assert trainer.vecenv is vecenv
        assert bits(load(trainer.close())) == bits(policy.state_dict())
        return stats, logs

    stats, logs = in_fork(loop)
    assert stats["raw_bytes"] == 1024 * 472
    assert stats["held_bytes"] <= stats["peak_bytes"] < stats["raw_bytes"] / 2
    assert {f"memory/{name}": value for name, value in stats.items()}.items() <= logs.items()
    assert logs["memory/codec_seconds"] > 0


class LargestTensor(torch.overrides.TorchFunctionMode):
    nbytes = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


def test_the_dense_tensor_never_exists():
    args = toy_args({"env.num-agents": 64, "train.bptt-horizon": 32, "train.total-timesteps": 9999})
    with LargestTensor() as largest:
        trainer = build(args)
        trainer.evaluate()
    stats = trainer.observations.stats()
    assert largest.nbytes == stats["raw_bytes"] / 32  # one step's observations
    assert stats["peak_bytes"] < stats["raw_bytes"] / 4


def test_observations_can_be_written_and_read_from_outside():
    trainer = build(toy_args())
    dense = torch.rand(8, 8, toys.WIDTH)
    for t in range(8):
        trainer.observations[0:8, t] = dense[:, t]
    index = torch.tensor([3, 0, 3])
    assert torch.equal(trainer.observations[index], dense[[3, 0, 3]])
    assert index.tolist() == [3, 0, 3]


def test_the_store_may_work_on_a_batch_until_the_env_steps(monkeypatch):
    trainer, calls = build(toy_args()), []

    def watch(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: (calls.append(name), method(*a))[1])

    for name in ("recv", "send"):
        watch(trainer.vecenv, name)
    for name in ("prefetch", "wait"):
        watch(trainer.observations, name)
    trainer.evaluate()
    assert calls[calls.index("recv") :][:32] == ["recv", "prefetch", "wait", "send"] * 8


def test_the_config_is_the_users_dict_with_stocks_sizes(no_stock_dashboard):
    def resolved(trainer_class):
        args = toy_args()
        trainer = trainer_class(args["train"], toys.Tally(8), toys.Policy(None))
        advance(trainer, 1)
        trainer.utilization.stop()
        assert trainer.config is args["train"]
        return json.dumps(trainer.config)

    assert resolved(pufferl.PuffeRL) == resolved(stock.PuffeRL)


def test_train_and_a_refusal_leave_the_users_config_alone():
    args = toy_args()
    before = copy.deepcopy(args)
    pufferl.train("tally", args)
    with pytest.raises(UsageError):
        pufferl.PuffeRL(args["train"], toys.Tally(1), toys.Policy(None))
    assert args == before


def test_a_bare_puffer_env_trains_with_an_lstm():
    env = toys.Tally(num_agents=8)
    policy = pufferlib.models.LSTMWrapper(env, pufferlib.models.Default(env))
    trainer = pufferl.PuffeRL({**toy_args()["train"], "use_rnn": True}, env, policy)
    advance(trainer, 1)
    assert trainer.global_step == BATCH


def test_closing_twice_closes_the_envs_once(monkeypatch):
    closes = []
    monkeypatch.setattr(toys.Tally, "close", lambda self: closes.append(self))
    trainer = pufferl.PuffeRL(toy_args()["train"], toys.Tally(8), toys.Policy(None))
    assert trainer.close() == trainer.close()
    assert len(closes) == 1


@pytest.mark.parametrize("change", [{"minibatch_size": 7}, {"compression": "zip"}, {}])
def test_train_closes_the_envs_however_it_ends(monkeypatch, change):
    closes = []
    monkeypatch.setattr(toys.Tally, "close", lambda self: closes.append(self))
    monkeypatch.setenv("TOY_FAIL_AFTER", "1")
    args = toy_args()
    args["train"].update(change)
    with pytest.raises(UsageError if change else ArithmeticError):
        pufferl.train("tally", args, toys.Tally(8))
    assert len(closes) == 1
    assert not list(Path().glob("experiments/*"))


def test_a_logger_gets_memory_figures_and_names_the_run_folder():
    logger = ListLogger()
    logs = pufferl.train("tally", toy_args(), logger=logger)
    step, last = logger.entries[-1]
    assert last is logs[-1]
    assert step == 7 * BATCH
    assert last["memory/ratio"] == last["memory/raw_bytes"] / last["memory/held_bytes"]
    assert logger.closed_with == "experiments/mine.pt"
    assert Path("experiments/mine/model_000006.pt").exists()


def test_epochs_that_are_trained_again_after_a_kill_are_logged_once():
    def log(trainer, epochs):
        for _ in range(epochs):
            trainer.last_log_time = 0
            advance(trainer, 1)

    killed, resumed = build(toy_args()), build(toy_args())
    log(killed, 3)
    killed.save_checkpoint()
    log(killed, 2)
    killed.release()
    resumed.resume(killed.run_dir)
    log(resumed, 3)
    assert [line["epoch"] for line in metrics(killed.run_dir)] == [1, 2, 3, 4, 5, 6]


def test_metrics_has_a_line_for_each_log_with_that_epochs_losses():
    trainer, losses = build(toy_args()), []
    for _ in range(3):
        trainer.last_log_time = 0
        advance(trainer, 1)
        losses.append(trainer.losses["value_loss"])
        with open(trainer.run_dir / "metrics.jsonl", "a") as file:
            file.write('{"cut off')
    trainer.stats["broken"].append(float("nan"))
    trainer.mean_and_log()
    lines = metrics(trainer.run_dir)
    assert [line["losses/value_loss"] for line in lines] == [*losses, losses[-1]]
    assert [line["agent_steps"] for line in lines] == [64, 128, 192, 192]
    assert lines[-1]["environment/broken"] is None
    frozen = json.loads((ROOT / "tests/fixtures/metrics_v1.jsonl").read_text())
    assert {name: type(lines[0][name]) for name in frozen} == {
        n: type(v) for n, v in frozen.items()
    }


def test_with_no_final_evaluation_the_last_line_comes_once(capsys):
    logs = pufferl.train("tally", toy_args({"train.final-eval-epochs": 0}))
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "epoch 6 " in line]
    assert "SPS 0 " not in line and "value_loss" in line
    assert [entry["epoch"] for entry in logs].count(6) == 1


@pytest.mark.parametrize(
    ("epochs", "silent", "rollouts"), [(0, False, 0), (3, False, 3), (3, True, 6), (0, True, 0)]
)
def test_final_evaluation_is_bounded(capsys, epochs, silent, rollouts):
    args = toy_args({"train.final-eval-epochs": epochs, "env.silent": silent})
    assert pufferl.train("tally", args)[-1]["agent_steps"] == (6 + rollouts) * BATCH
    assert ("no stats" in capsys.readouterr().err) == (rollouts > epochs)


def test_train_runs_outside_the_main_thread():
    logs = []
    thread = threading.Thread(target=lambda: logs.extend(pufferl.train("tally", toy_args())))
    thread.start()
    thread.join()
    assert logs[-1]["epoch"] == 6


def test_a_terminal_gets_the_dashboard_with_memory_and_names_as_text(monkeypatch):
    monkeypatch.setattr(sys, "stdout", Terminal())
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("TERM", "dumb")
    args = toy_args()
    args["train"]["env"] = "[/mine]"
    trainer = build(args)
    advance(trainer, 1)
    trainer.evaluate()
    sys.stdout.truncate(0)
    trainer.print_dashboard()
    screen = sys.stdout.getvalue()
    for text in (
        "PufferLib",
        "[/mine]",
        "[/odd]",
        "score",
        "51.2 kB dense",
        "held",
        "ratio",
        "codec",
    ):
        assert text in screen


def test_a_file_gets_plain_lines_and_not_one_for_every_log(capsys):
    trainer = build(toy_args())
    for _ in range(6):
        trainer.last_log_time = 0
        advance(trainer, 1)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(" | ")[0] for line in lines] == ["epoch 1", "epoch 6"]
    assert "steps 384 (100%) | " in lines[-1]
    assert "| score 0." in lines[-1]
    assert "observations 51.2 kB dense" in lines[-1]
    assert lines[-1].isascii() and lines[-1].isprintable()


def test_numpy_numbers_from_a_sweep_train_and_save():
    args = toy_args()
    args["train"].update(learning_rate=np.float64(0.01), bptt_horizon=np.int64(8))
    trainer = build(args)
    advance(trainer, 1)
    trainer.close()
    assert load(trainer.run_dir / "trainer_state.pt")["settings"]["train.learning_rate"] == 0.01

import sys
from pathlib import Path

import pytest
import torch

from puffer_ext import pufferl, vector
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.trainer.upstream.library import pufferlib, stock
from tests.workflow.toys import Counter, Leavers, Plain, Spy, toy_flags

PLAIN = ("--policy-class", "tests.workflow.toys:Plain")


def toy_args(*flags, env="toy", factory="Counter"):
    return pufferl.load_config(env, toy_flags(factory, *flags))


def toy_policy(*flags, env="toy"):
    args = toy_args(*flags, env=env)
    return pufferl.load_policy(args, pufferl.load_env(env, args))


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def trained(command, env, *flags, factory="Counter"):
    status, output, errors = command("train", env, *toy_flags(factory, *flags))
    assert status == 0, errors
    return torch.load(output.split("Saved the weights to ")[1].strip())


def test_the_seed_decides_a_whole_run_on_an_env_that_uses_global_generators(command):
    def weights(seed):
        flags = ("--train.seed", seed, "--vec.backend", "Multiprocessing")
        return trained(command, "toy", *flags, factory="GlobalNoise")

    first = weights(1)
    assert same(first, weights(1))
    assert not same(first, weights(2))


def test_upstreams_own_config_gives_upstreams_env_and_policy(monkeypatch, closing):
    flags = "--train.device cpu --vec.backend Serial --vec.num-envs 4 --env.num-envs 2"
    monkeypatch.setattr(sys, "argv", ["puffer", *flags.split()])
    args = stock.load_config("puffer_breakout")
    ours, theirs = (closing(side.load_env("puffer_breakout", args)) for side in (pufferl, stock))
    assert ours.reset()[0].tobytes() == theirs.reset()[0].tobytes()
    torch.manual_seed(args["train"]["seed"])
    expected = stock.load_policy(args, theirs).state_dict()
    assert same(pufferl.load_policy(args, ours).state_dict(), expected)


def test_moba_finds_its_map_with_no_resources_link(closing, tmp_path):
    args = pufferl.load_config("puffer_moba", ["--vec.num-envs", "1", "--env.num-envs", "1"])
    assert closing(pufferl.load_env("puffer_moba", args)).reset()[0].any()
    assert (Path.cwd(), list(tmp_path.iterdir())) == (tmp_path, [])


def test_latest_is_the_newest_model_of_the_same_env(command):
    first = trained(command, "a", "--train.seed", 1)
    second = trained(command, "b", "--train.seed", 2)
    assert not same(first, second)
    assert same(toy_policy("--load-model-path", "latest", env="a").state_dict(), first)
    with pytest.raises(UsageError, match=r"\bc\b"):
        toy_policy("--load-model-path", "latest", env="c")


def test_weights_saved_under_ddp_load():
    weights = toy_policy("--train.seed", 5).state_dict()
    torch.save({f"module.{key}": value for key, value in weights.items()}, "ddp.pt")
    assert same(toy_policy("--load-model-path", "ddp.pt").state_dict(), weights)


def test_a_model_file_that_cannot_serve_is_named():
    torch.save(toy_policy(*PLAIN).state_dict(), "other.pt")
    torch.save({"epoch": 3}, "state.pt")
    Path("cut.pt").write_bytes(Path("other.pt").read_bytes()[:200])
    for name, error, message in [
        ("other.pt", UsageError, "is for another policy"),
        ("state.pt", UsageError, "does not hold a policy's weights"),
        ("cut.pt", DamagedDataError, "is damaged"),
        ("absent.pt", UsageError, "is not a file"),
    ]:
        with pytest.raises(error, match=f"{name} {message}"):
            toy_policy("--load-model-path", name)


def test_a_policy_beside_the_config_is_found_and_gets_its_section(tmp_path):
    (tmp_path / "project").mkdir()
    Path("project/nearby_policy.py").write_text(
        "from tests.workflow.toys import Plain\ndef build(env, N=1): return Plain(env, N)"
    )
    Path("project/my.ini").write_text("[base]\npolicy_class = nearby_policy:build\n[policy]\nn = 9")
    assert toy_policy("--config", "project/my.ini").body.out_features == 9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((*PLAIN, "--rnn-name", "Recurrent"), "Plain has no encode_observations.*--rnn-name None"),
        ((*PLAIN, "--train.use-rnn"), "Plain is not a recurrent policy"),
        (("--train.use-rnn",), "Default is not a recurrent policy"),
        (("--rnn-name", "Recurrent", "--train.use-rnn", "no"), "use_rnn is false"),
        (("--rnn-name", "Recurrent", "--policy.hidden-size", 8), "hidden_size 8.*input_size 128"),
        ((*PLAIN, "--policy.widht", 8), "Did you mean 'width'"),
        (("--policy-name", "Polcy"), "Did you mean 'Policy'"),
        (("--policy-class", "tests.workflow.toys:Stateless"), "must take .observations, state"),
    ],
)
def test_a_policy_that_does_not_suit_its_config_is_named_at_the_start(flags, message):
    with pytest.raises(UsageError, match=message):
        pufferl.train("toy", toy_args(*flags))
    assert not Path("experiments").exists()


def test_an_own_policy_trains_to_stocks_weights_and_sees_stocks_state(monkeypatch):
    monkeypatch.setattr(stock.PuffeRL, "print_dashboard", lambda *args, **kwargs: None)

    def run(trainer_class):
        vecenv = vector.make(Leavers, num_envs=2)
        torch.manual_seed(0)
        policy = Spy(vecenv)
        trainer = trainer_class(toy_args("--train.total-timesteps", 999)["train"], vecenv, policy)
        try:
            for _ in range(2):
                trainer.evaluate()
                trainer.train()
        finally:
            trainer.close()
        return policy

    ours, theirs = run(pufferl.PuffeRL), run(stock.PuffeRL)
    assert ours.seen == theirs.seen
    assert ours.seen[2] == ([False, True, True] * 2, [True, True, False] * 2, slice(0, 6))
    assert same(ours.state_dict(), theirs.state_dict())


def test_python_callers_may_put_the_factory_and_class_themselves_in_the_config():
    args = toy_args() | {"env_factory": lambda: Counter(pay=2), "policy_class": Plain}
    assert pufferl.train("toy", args)[-1]["environment/episode_return"] == 10


@pytest.mark.parametrize("rnn", ["Recurrent", "None"])
def test_atari_trains_with_and_without_its_lstm(rnn, command):
    small = "--vec.num-envs 1 --train.bptt-horizon 4 --train.minibatch-size 4"
    short = "--train.total-timesteps 4 --train.final-eval-epochs 0 --train.update-epochs 1"
    flags = f"--config atari --vec.backend Serial --rnn-name {rnn} {small} {short}".split()
    status, _, errors = command("train", "pong", *flags)
    assert status == 0, errors
    assert not hasattr(pufferlib.models.Convolutional, "forward_eval")
    (path,) = Path("experiments").glob("*.pt")
    assert any("lstm" in key for key in torch.load(path)) == (rnn == "Recurrent")

import configparser
import sys
from pathlib import Path

import pytest
import torch

from puffer_ext.errors import UsageError
from puffer_ext.pufferl import load_config
from puffer_ext.runs.ini import literal
from puffer_ext.trainer.config import files
from puffer_ext.trainer.config import loading as config
from puffer_ext.trainer.config.files import upstream_envs
from puffer_ext.trainer.upstream.library import pufferlib, stock

CLEAN = """\
[base]
tag = "café 100% #1"
[env]
frameskip = 2
[train]
total_timesteps = 1000000
learning_rate = 0.5
compile = False
optimizer = adam
"""


def breakout(*flags):
    return load_config("puffer_breakout", flags)


def from_file(content, *flags):
    Path("my.ini").write_bytes(content.encode() if isinstance(content, str) else content)
    return breakout("--config", "my.ini", *flags)


def flat(args):
    return dict(pufferlib.unroll_nested_dict(args))


@pytest.fixture
def big_machine(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(config, "cores_per_rank", lambda: 64)


@pytest.mark.parametrize("env", ["default", "puffer_breakout", "puffer_nmmo3", "pong", "nethack"])
def test_on_a_big_machine_every_default_is_upstreams(env, big_machine, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["puffer"])
    theirs, ours = flat(stock.load_config(env)), flat(load_config(env))
    del theirs["neptune_name"], theirs["neptune_project"]
    assert {name: ours[name] for name in theirs} == theirs


def test_one_env_of_every_upstream_file_loads():
    one_each = {path: env for env, path in upstream_envs().items()}
    assert len(one_each) > 50
    for env in one_each.values():
        assert load_config(env, [])["train"]["env"] == env


def test_defaults_fit_a_small_machine_and_given_values_stay(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(config, "cores_per_rank", lambda: 2)
    fitted = load_config("pong", [])
    assert (fitted["train"]["device"], fitted["vec"]["num_workers"]) == ("cpu", "auto")
    given = load_config("pong", ["--train.device", "cuda", "--vec.num-workers", "16"])
    assert (given["train"]["device"], given["vec"]["num_workers"]) == ("cuda", 16)


def test_default_vec_sizes_follow_a_given_env_count(big_machine):
    vec = load_config("pong", ["--vec.num-envs", "6"])["vec"]
    assert (vec["num_envs"], vec["num_workers"], vec["batch_size"]) == (6, "auto", "auto")


@pytest.mark.parametrize("word", ["False", "false", "0", "no", "OFF"])
def test_false_is_false(word):
    assert breakout("--train.anneal-lr", word)["train"]["anneal_lr"] is False
    assert breakout("--train.compile", word)["train"]["compile"] is False


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--train.compile", "train/compile", True),
        ("--wandb --tag a", "wandb", True),
        ("--train.total_timesteps=1e6", "train/total_timesteps", 1_000_000),
        ("--train.batch-size 16_384", "train/batch_size", 16384),
        ("--train.ent-coef -1e-3", "train/ent_coef", -0.001),
        ("--train.update-epochs 0.5", "train/update_epochs", 0.5),
        ("--train.compression zstd-3", "train/compression", "zstd-3"),
        ("--vec.backend serial", "vec/backend", "Serial"),
        ("--rnn-name None", "train/use_rnn", False),
        ("--rnn-name none --train.use-rnn yes", "train/use_rnn", True),
        ("--env.continuous false", "env/continuous", False),
        ("--env.sizes [1,2]", "env/sizes", [1, 2]),
        ("--env.frameskip 2.0", "env/frameskip", 2),
        ("--tag 007", "tag", "007"),
        ("--train.seed 1 --train.seed 0", "train/seed", 0),
    ],
)
def test_flags(flags, name, value):
    found = flat(breakout(*flags.split()))[name]
    assert (found, type(found)) == (value, type(value))


def test_a_host_programs_arguments_are_its_own(monkeypatch):
    plain = breakout()
    host = "kernel.py -f x.json --help --config theirs.yaml --resume --wandb --log.level 3 -q"
    monkeypatch.setattr(sys, "argv", host.split())
    assert load_config("puffer_breakout") == plain
    sys.argv += ["--train.seed", "7"]
    assert load_config("puffer_breakout")["train"]["seed"] == 7


def test_defaults_then_file_then_flags():
    train = from_file("[train]\nseed = 1\ngamma = 0.5", "--train.seed", "2")["train"]
    assert (train["minibatch_size"], train["gamma"], train["seed"]) == (32768, 0.5, 2)


SAVED_FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "case": CLEAN.replace("[train]", "[ Train ]").replace("frames", "FRAMES").replace("ad", "Ad"),
    "colons": CLEAN.replace(" = ", ": "),
    "dashes": CLEAN.replace("learning_rate", "learning-rate"),
    "hash comments": CLEAN.replace("\n", "  # it's why\n"),
    "semicolon comments": CLEAN.replace("\n", " ; why\n; more\n\n"),
    "indents": CLEAN.replace("\nlearning", "\n\t  learning"),
    "no-break spaces": CLEAN.replace(" = ", "\u00a0=\u00a0"),
    "exponent": CLEAN.replace("1000000", "1e6"),
    "underscores": CLEAN.replace("1000000", "1_000_000"),
    "quotes": CLEAN.replace("adam", "'adam'").replace("0.5", '"0.5"'),
    "a section twice": CLEAN.replace("compile", "[env]\n[train]\ncompile"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(form):
    clean = from_file(CLEAN)
    assert (clean["tag"], clean["train"]["total_timesteps"]) == ("café 100% #1", 1_000_000)
    assert repr(from_file(SAVED_FORMS[form])) == repr(clean)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("", "my.ini holds no settings"),
        ("[vec]\nseed = 1", "vec.seed has no effect"),
        ("[vec]\nbackend = Serial\nnum_envs = 6", "here 3. For all 6, set vec.batch_size"),
    ],
)
def test_a_config_that_does_less_than_it_seems_to_gets_a_note(content, note, capsys):
    from_file(content)
    assert note in capsys.readouterr().err


def test_a_list_may_span_lines():
    assert from_file("[env]\nsizes = [\n  1, # one\n  2,\n]\nx = 3")["env"]["sizes"] == [1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[train]\nlearning_rat = 1", r"my.ini, line 2: .*Did you mean 'train.learning_rate'"),
        ("[trian]\nseed = 1", r"unknown section \[trian\]. Did you mean 'train'"),
        ("[vec]\ngamma = 1", "Did you mean 'train.gamma'"),
        ("[train]\ngamma = 0,99", "line 2: train.gamma cannot be '0,99'"),
        ("[train]\ngamma = nan", "expected a number"),
        ("[train]\ngamma =", "expected a number"),
        ("[env]\nspeed = 0,5", "write a number like 0.5"),
        ("[train]\nseed = 1\nSEED = 2", "line 3: train.seed is already 1"),
        ("seed = 1", "under a section"),
        ("[train]\nseed 1", "line 2: expected"),
        ("[env]\nsizes = [1,\n", "never closed"),
        ("[sweep.train.gama]\nmin = 0", "Did you mean 'train.gamma'"),
        ("[base]\nenv_name = puffer_pong", "is for puffer_pong, not 'puffer_breakout'"),
        ("[train]\ndata_dir = опыты".encode("cp1251"), "Save the config as UTF-8"),
        *((CLEAN.encode(name), "as UTF-8") for name in ("cp1252", "utf-16", "utf-16-le")),
        (b"PK\x03\x04\0\0", "not a text file"),
        pytest.param(b"#" * 2**21, "too large", id="huge"),
    ],
)
def test_mistakes_in_a_file_are_named(content, message):
    with pytest.raises(UsageError, match=message):
        from_file(content)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("puffer_brekout", "Did you mean 'puffer_breakout'?"),
        ("puffer_breakout --train.learning-rat 1", "Did you mean '--train.learning-rate'?"),
        ("puffer_breakout --seed 1", "Did you mean '--train.seed'?"),
        ("puffer_breakout --train.compile maybe", "expected true or false"),
        ("puffer_breakout --train.seed", "--train.seed needs a value"),
        ("puffer_breakout --train.seed 4294967296", "train.seed must be"),
        ("puffer_breakout --train.total-timesteps 1.5", "whole number"),
        ("puffer_breakout --vec.num-envs 0", "from 1 up"),
        ("puffer_breakout --train.compression zstd99", "22"),
        ("puffer_breakout --train.optimizer moun", "Did you mean 'muon'?"),
        ("puffer_breakout --train.device cuda:99", "--train.device cpu"),
        ("puffer_breakout --train.device gpu", "is no device"),
        ("puffer_breakout --config quikstart", "Did you mean 'quickstart'?"),
        ("puffer_breakout --env.frame-skip 2", "Did you mean 'frameskip'?"),
        ("puffer_breakout --resume latest", "--load-model-path"),
        ("puffer_breakout extra", "unrecognized arguments: extra"),
        ("puffer_bandit", "PufferLib 3.0.0 ships 'puffer_bandit' broken: it has a config"),
        ("puffer_tactical", "ships 'puffer_tactical' broken: undefined symbol: c_close."),
        ("cartpole", "ships 'cartpole' broken: No module named 'pufferlib.postprocess'"),
        ("nethack", "No module named 'nle'. Install"),
        ("combat", "ale-py cannot play this game"),
        ("CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("no_such_module:Mine-v0", "Gymnasium cannot make"),
        ("experiments/123", "no checkpoint to resume in experiments/123"),
        ("mine --env-factory my_env.py", "module:attribute"),
        ("mine --env-factory no_such_module:make", "no module 'no_such_module'"),
        ("mine --env-factory tests.workflow.toys:Countr", "Did you mean 'Counter'?"),
        ("mine --env-factory gymnasium:make", "needs 'id'"),
        ("mine --package atar", "Did you mean 'atari'?"),
        ("--episodes 3", "Name an env first"),
    ],
)
def test_mistakes_in_a_command_give_one_message(argv, message, command):
    status, _, errors = command("eval", *argv.split())
    assert status == 2
    assert message in errors


@pytest.fixture
def help_of(command, capsys):
    def show(*argv):
        with pytest.raises(SystemExit, match="0"):
            command(*argv)
        return capsys.readouterr().out

    return show


@pytest.mark.parametrize(
    ("name", "own", "foreign"),
    [
        ("train", "--record", "--episodes"),
        ("eval", "--json", "--wandb"),
        ("sweep", "--max-runs", "--fps"),
    ],
)
def test_help_fits_a_screen_and_shows_the_commands_own_flags(name, own, foreign, help_of):
    for argv in (["--help"], ["puffer_breakout", "-h"]):
        text = help_of(name, *argv)
        assert own in text and foreign not in text and "--help-all" in text
        assert len(text.splitlines()) <= 32 and max(map(len, text.splitlines())) <= 100


def test_help_all_has_every_setting(help_of):
    text = help_of("train", "puffer_breakout", "--help-all")
    flags = {"--" + name.replace("/", ".").replace("_", "-") for name in flat(breakout())}
    assert flags - set(text.split()) == {"--train.env", "--neptune"}


def test_a_switch_does_not_swallow_the_envs_name():
    name, args = config.load_command("eval", ["--json", "puffer_squared", "--wandb", "no"])
    assert (name, args["json"], args["wandb"]) == ("puffer_squared", True, False)


def test_a_gymnasium_id_is_an_env_unless_pufferlib_has_that_name():
    args = load_config("CartPole-v1", [])
    assert (args["env_factory"], args["env"]) == ("gymnasium:make", {"id": "CartPole-v1"})
    assert load_config("Hopper-v4", [])["package"] == "mujoco"


def test_only_a_trainer_of_ones_own_has_settings_of_its_own(capsys):
    subclassed = [
        "--trainer-class",
        "mine:Trainer",
        "--train.aux-coef",
        "0.5",
        "--train.ent-coeff",
        "1",
    ]
    assert breakout(*subclassed)["train"]["aux_coef"] == 0.5
    assert "ent_coeff is left to your trainer. Did you mean" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"Unknown flag --train\.aux-coef"):
        breakout(*subclassed[2:])


def test_a_file_wins_over_the_shipped_config_of_that_name():
    assert breakout("--config", "quickstart")["env"]["num_envs"] == 256
    assert breakout("--config", "configs/quickstart.ini")["env"]["num_envs"] == 256
    Path("quickstart.ini").write_text("[env]\nnum_envs = 3")
    assert breakout("--config", "quickstart.ini")["env"]["num_envs"] == 3


def test_an_own_env_takes_nothing_from_its_namesake():
    args = load_config("pong", ["--env-factory", "mine:make"])
    assert (args["env"], args["package"], args["rnn_name"]) == ({}, None, None)


def test_a_given_value_is_swept_only_if_its_range_is_given_too():
    assert "gamma" in breakout()["sweep"]["train"]
    assert "gamma" not in breakout("--train.gamma", "0.9")["sweep"]["train"]
    both = breakout("--train.gamma", "0.9", "--sweep.train.gamma.min", "0.5")
    assert both["sweep"]["train"]["gamma"]["min"] == 0.5


def test_pufferlibs_files_read_as_configparser_reads_them():
    Path("wrapped.ini").write_text("[base]\nenv_name = one\n    two\n[env]\nSize: 3")
    assert files._read_upstream(Path("wrapped.ini")) == {"env_name": "one two", "env.size": 3}
    for path in {*upstream_envs().values()}:
        parser = configparser.ConfigParser()
        parser.read(path)
        assert files._read_upstream(path) == {
            f"{section}.{key}".removeprefix("base."): literal(text)
            for section in parser.sections()
            for key, text in parser[section].items()
        }

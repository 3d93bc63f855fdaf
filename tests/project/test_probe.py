"""`puffer-ext probe` on real envs. Speeds are only checked to be there."""

import json
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from puffer_ext.cli.main import main
from puffer_ext.cli.probing import gymnasium_envs, pufferlib_envs
from puffer_ext.cli.probing.report import build
from puffer_ext.cli.probing.samples import Replay, Result
from puffer_ext.codec import parse_method
from puffer_ext.store import HostStore, SegmentStore


class Counter(gymnasium.Env):
    """Every value of an observation is the step's number. Episodes have three steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(self.observation_space), {}

    def step(self, action):
        self.time += 1
        print("chatter")
        return self.observe(self.observation_space), 0.0, self.time == 3, False, {}

    def observe(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.observe(part) for key, part in space.items()}
        return np.full(space.shape, self.time, space.dtype)


IMAGE = spaces.Box(0, 255, (16, 20, 3), np.uint8)
MIXED = spaces.Dict(view=IMAGE, count=spaces.Discrete(4))


@pytest.fixture(autouse=True)
def small_samples_at_any_speed(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(gymnasium_envs, "_STEPS", 200)
    monkeypatch.setattr(pufferlib_envs, "_SEGMENTS", 64)
    for module in (gymnasium_envs, pufferlib_envs):
        monkeypatch.setattr(module, "MOST_SECONDS", 600)
    for name, space in {"Mixed-v0": MIXED, "Nested-v0": spaces.Dict(inner=MIXED)}.items():
        spec = gymnasium.envs.registration.EnvSpec(name, Counter, kwargs={"space": space})
        monkeypatch.setitem(gymnasium.registry, name, spec)


@pytest.fixture
def probe(capsys):
    def run(*arguments):
        assert main(["probe", *arguments, "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        for result in report["methods"]:
            assert result["exact"]
            assert result["writes_per_second"] > 0 and result["reads_per_second"] > 0
        return report, {result["method"]: result for result in report["methods"]}

    return run


SMALL = ("--env.num-envs", "32", "--vec.num-envs", "2")


def test_an_ocean_env_is_predicted_for_its_configured_batch(probe):
    report, methods = probe("puffer_breakout", *SMALL)
    assert (report["version"], report["storage"]) == (1, "rollout")
    assert report["size"] == 2 * 32 * 64
    assert report["dense_bytes"] == report["size"] * 472
    assert list(methods) == ["none", "auto", "delta", "lz4-block", "zstd1"]
    assert methods["auto"]["predicted_bytes"] < report["dense_bytes"] / 10
    assert report["helps"]


def test_an_ocean_env_can_be_predicted_for_replay(probe):
    report, methods = probe("puffer_breakout", *SMALL, "--replay-size", "1e5", "--methods", "auto")
    assert (report["storage"], report["dense_bytes"]) == ("replay", 100_000 * 2 * 472)
    assert methods["auto"]["ratio"] > 5


def test_an_env_with_dict_actions_gets_a_report_after_a_word_of_progress(capsys):
    assert main(["probe", "puffer_spaces", "--methods", "auto"]) == 0
    output, errors = capsys.readouterr()
    assert "from a random policy" in output and "Building and playing puffer_spaces" in errors


def test_atari_is_stacked_as_sb3_stacks_it(probe):
    report, methods = probe("ALE/Pong-v5", "--methods", "auto")
    assert report["dense_bytes"] == 1_000_000 * 56_448
    assert methods["auto"]["ratio"] > 100


@pytest.mark.parametrize("name", ["CartPole", "Blackjack-v1"])
def test_it_says_when_compression_will_not_help(capsys, name):
    assert main(["probe", name, "--methods", "auto"]) == 0
    assert "Compression will not help here" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("auto", "zstd1", "parts"),
    [
        ((2, 900), (2.2, 20), ["helps: `auto`", "reading at 0.90"]),
        (
            (1, 1000),
            (2.2, 20),
            ["costs more time than it saves memory: `zstd1`", "adds 49,000.0 micro"],
        ),
        ((20, 500), (30, 100), ["helps: `auto`", "If memory comes first, `zstd1`", "at 0.10"]),
    ],
)
def test_the_verdict_weighs_memory_and_speed(auto, zstd1, parts):
    results = [
        Result(
            method=method,
            ratio=ratio,
            writes_per_second=1000,
            reads_per_second=reads,
            exact=True,
            predicted_bytes=round(2e9 / ratio),
        )
        for method, (ratio, reads) in {"none": (1, 1000), "auto": auto, "zstd1": zstd1}.items()
    ]
    sample = Replay([(np.zeros((2, 1, 1000), np.uint8),) * 2], 1_000_000)
    verdict = build("env", sample, results)["verdict"]
    assert [part for part in parts if part not in verdict] == []


def test_dict_keys_keep_their_types_and_episodes_their_final_observation(probe):
    report, _ = probe("Mixed-v0", "--replay-size", "1_000", "--methods", "auto")
    assert report["dense_bytes"] == 1000 * 2 * (8 + 16 * 20 * 3)
    (count, next_count), (view, next_view) = gymnasium_envs.capture("Mixed-v0", None, 10).parts
    assert (count.dtype, view.dtype, view.shape) == (np.int64, np.uint8, (200, 1, 3, 16, 20))
    assert count[:6, 0].tolist() == view[:6, 0, 0, 0, 0].tolist() == [0, 1, 2, 0, 1, 2]
    assert next_count[:6, 0].tolist() == next_view[:6, 0, 0, 0, 0].tolist() == [1, 2, 3, 1, 2, 3]


def test_the_replay_prediction_matches_a_store_that_is_really_filled():
    rng = np.random.default_rng(0)
    frames = np.cumsum(rng.random((10_001, 1, 2048)) < 0.01, axis=0, dtype=np.uint8)
    sample = Replay([(frames[:500], frames[1:501])], 10_000)
    store = HostStore(10_000, 1, (2048,), np.uint8, columns=2)
    store.write_steps(0, frames[:-1], frames[1:])
    predicted = sample.measure(parse_method("auto"))["predicted_bytes"]
    assert predicted == pytest.approx(store.stats()["held_bytes"], rel=0.15)


def test_changed_bytes_are_reported_and_fail_the_command(monkeypatch, capsys):
    read = SegmentStore.read_segments
    monkeypatch.setattr(SegmentStore, "read_segments", lambda store, index: -read(store, index))
    assert main(["probe", "puffer_breakout", *SMALL, "--methods", "delta"]) == 1
    assert "the bytes came back changed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPol-v1"], "Did you mean 'CartPole-v1'?"),
        (["puffer_breakot"], "Did you mean 'puffer_breakout'?"),
        (["no_such_module:Env-v0"], "Cannot import 'no_such_module'"),
        (["CartPole-v1", "--methods", "zsdt"], "Did you mean 'zstd'?"),
        (["CartPole-v1", "--methods", "none"], "needs a method to compare"),
        (["CartPole-v1", "--train.seed", "1"], "does not apply to a Gymnasium id"),
        (["Nested-v0"], "one Dict or Tuple"),
        (["Mixed-v0", "--frame-stack", "2"], "Only Box observations can be stacked"),
        (["puffer_breakout", "--frame-stack", "2"], "is for Gymnasium ids"),
    ],
)
def test_mistakes_are_named(capsys, arguments, message):
    assert main(["probe", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("size", ["0", "1.5", "nan", "1e30", "many"])
def test_a_replay_size_that_is_no_count_is_refused(capsys, size):
    with pytest.raises(SystemExit, match="2"):
        main(["probe", "CartPole-v1", "--replay-size", size])
    assert f"{size!r} is not a whole number" in capsys.readouterr().err


WITHOUT_PUFFERLIB = """
import sys
sys.modules["pufferlib"] = None
from puffer_ext.cli.main import main
from puffer_ext.cli.probing import samples
samples.MOST_BYTES = 10_000
sys.exit(main(["probe", "my_envs:Mine-v0", "--frame-stack", "2", "--methods", "auto", "--json"]))
"""


def test_a_users_own_gymnasium_id_works_quietly_without_pufferlib(tmp_path):
    (tmp_path / "my_envs.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Mine-v0', 'gymnasium.envs.classic_control:PendulumEnv')\n"
    )
    child = subprocess.run(
        [sys.executable, "-P", "-c", WITHOUT_PUFFERLIB], capture_output=True, text=True, timeout=240
    )
    assert (child.returncode, child.stderr) == (0, "")
    assert json.loads(child.stdout)["dense_bytes"] == 1_000_000 * 2 * 2 * 12


def test_an_env_class_needs_no_id_and_is_not_taken_for_one(tmp_path, capsys):
    (tmp_path / "plain_envs.py").write_text(
        "from gymnasium.envs.classic_control import PendulumEnv as Taxi\n"
        "def other(): return 7\n"
        "def sized(size): ...\n"
    )
    try:
        assert main(["probe", "plain_envs:Taxi", "--methods", "auto", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["dense_bytes"] == 1_000_000 * 2 * 12
        for name, message in {"other": "--env-factory", "sized": "argument: 'size'"}.items():
            assert main(["probe", f"plain_envs:{name}"]) == 2
            assert message in capsys.readouterr().err
    finally:
        for name in ("Taxi", "other", "sized"):
            gymnasium.registry.pop(f"plain_envs/{name}", None)

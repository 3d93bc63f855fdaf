"""What people do with Stable-Baselines3 every day works, and gives what it gives without us."""

import csv
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import (
    CallbackList,
    CheckpointCallback,
    EvalCallback,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecNormalize,
    VecVideoRecorder,
)

from sb3_bridge import (
    CompressedReplayBuffer,
    CompressedRolloutBuffer,
    CompressionStatsCallback,
    with_compression,
)
from tests.sb3.envs import Chase
from tests.sb3.models import assert_same_weights, buffer_of, build, stock_and_compressed
from tests.sb3.support import assert_same_samples

CompressedDQN = with_compression(DQN, compression_method="delta")
CompressedSAC = with_compression(SAC, compression_method="delta")


def test_a_custom_env_that_passes_check_env():
    check_env(Chase("dict"))
    stock, ours = stock_and_compressed(PPO, "dict", lambda: Chase("dict"))
    assert_same_weights(ours, stock)


@pytest.mark.parametrize(
    ("cls", "kwargs"), [(DummyVecEnv, {}), (SubprocVecEnv, {"start_method": "fork"})]
)
@pytest.mark.linux
def test_vectorised_envs_with_a_gradient_step_for_each_transition(cls, kwargs):
    def env():
        return make_vec_env(Chase, 2, seed=0, vec_env_cls=cls, vec_env_kwargs=kwargs)

    stock, ours = stock_and_compressed(DQN, "vector", env, gradient_steps=-1)
    stock.env.close()
    ours.env.close()
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_frame_stacking(algorithm):
    def env():
        return VecFrameStack(make_vec_env(lambda: Chase("image"), 2), 4)

    stock, ours = stock_and_compressed(algorithm, "image", env)
    assert_same_weights(ours, stock)


def test_vec_normalize_with_its_statistics_saved_and_loaded():
    def run(cls):
        games = [make_vec_env(lambda: Chase(continuous=True), 2) for _ in range(2)]
        model = build(cls, "vector", VecNormalize(games[0])).learn(48)
        model.save("model")
        model.save_replay_buffer("buffer")
        model.get_vec_normalize_env().save("statistics")
        model = cls.load("model", VecNormalize.load("statistics", games[1]), device="cpu")
        model.load_replay_buffer("buffer")
        return model.learn(32, reset_num_timesteps=False)

    assert_same_weights(run(CompressedSAC), run(SAC))


def test_evaluation_checkpoints_and_early_stopping_in_a_callback_list():
    def run(cls, folder):
        evaluation = EvalCallback(
            make_vec_env(Chase, seed=1),
            callback_on_new_best=StopTrainingOnRewardThreshold(-10),
            eval_freq=30,
            best_model_save_path=folder,
            verbose=0,
        )
        checkpoints = CheckpointCallback(12, folder, save_replay_buffer=True)
        model = build(cls, "vector").learn(1000, CallbackList([checkpoints, evaluation]))
        assert model.num_timesteps == 60
        best = cls.load(f"{folder}/best_model", device="cpu")
        best.load_replay_buffer(f"{folder}/rl_model_replay_buffer_48_steps")
        return best

    ours, stock = run(CompressedDQN, "ours"), run(DQN, "stock")
    assert_same_weights(ours, stock)
    assert_same_samples(ours.replay_buffer, stock.replay_buffer)


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_learning_rate_schedule_and_evaluate_policy(algorithm):
    stock, ours = stock_and_compressed(algorithm, "vector", learning_rate=lambda left: left / 100)
    assert_same_weights(ours, stock)
    assert ours.policy.optimizer.param_groups[0]["lr"] == 0
    scores = [evaluate_policy(model, make_vec_env(Chase, seed=1), 4) for model in (ours, stock)]
    assert scores[0] == scores[1]


@pytest.mark.slow
def test_recording_a_video_while_learning():
    def env():
        return VecVideoRecorder(make_vec_env(Chase), "videos", lambda step: step == 0, 10)

    ours = build(CompressedDQN, "vector", env()).learn(64)
    ours.env.close()
    assert [video.stat().st_size > 0 for video in Path("videos").glob("*.mp4")] == [True]
    assert_same_weights(ours, build(DQN, "vector", make_vec_env(Chase)).learn(64))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_ratio_and_bytes_reach_tensorboard(algorithm):
    # Imported here: the run on the newest libraries has no TensorBoard, and leaves this test out.
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cls = with_compression(algorithm, compression_method="delta")
    model = build(cls, "image", tensorboard_log="board").learn(64)
    model.dump_logs()
    events = EventAccumulator(f"board/{algorithm.__name__}_1").Reload()
    for name in ("ratio", "raw_bytes", "held_bytes", "peak_bytes"):
        points = events.Scalars(f"buffer/{name}")
        assert len(points) > 1
        assert points[-1].value == np.float32(buffer_of(model).stats()[name])


@pytest.mark.parametrize(
    ("algorithm", "chosen"),
    [
        (DQN, {"replay_buffer_class": CompressedReplayBuffer}),
        (PPO, {"rollout_buffer_class": CompressedRolloutBuffer}),
    ],
)
def test_the_callback_logs_for_a_class_passed_by_hand(algorithm, chosen):
    model = build(algorithm, "image", **chosen)
    model.set_logger(configure("log", ["csv"]))
    model.learn(128, CompressionStatsCallback(), log_interval=1)
    model.logger.close()
    rows = csv.DictReader(Path("log/progress.csv").read_text().splitlines())
    last = [row for row in rows if row["buffer/raw_bytes"]][-1]
    assert int(last["buffer/raw_bytes"]) == buffer_of(model).stats()["raw_bytes"]
    assert float(last["buffer/ratio"]) > 0

"""Real observations from Ocean, Atari and ViZDoom. Nothing here is tiled or made up."""

from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

DEPTH = 4
_WARM_UP_STEPS = 128
_AGENTS_AN_ENV = {"nmmo3": 1024, "moba": 5, "snake": 256}


def ocean_config(name: str, agents: int, *flags: str) -> dict[str, Any]:
    """One Serial env with at least that many agents, and PufferLib's small default policy."""
    from puffer_ext.trainer.config.loading import load_config

    args = load_config(f"puffer_{name}", ["--vec.backend", "Serial", "--vec.num-envs", "1", *flags])
    args["env"]["num_envs"] = -(-agents // _AGENTS_AN_ENV.get(name, 1))
    args.update(policy_name="Policy", rnn_name=None, policy={})
    args["train"].update(use_rnn=False, device="cpu", batch_size="auto", bptt_horizon=64)
    return args


def ocean(name: str, agents: int, steps: int, training_epochs: int = 0) -> np.ndarray:
    """(steps, agents, *obs), under a random policy or one trained for some epochs."""
    import torch

    from puffer_ext import pufferl
    from puffer_ext.trainer.upstream.library import pufferlib

    args = ocean_config(name, agents)
    vecenv = pufferl.load_env(f"puffer_{name}", args)
    vecenv.action_space.seed(0)
    policy = pufferl.load_policy(args, vecenv)
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        trainer = None
        if training_epochs:
            total = training_epochs * 64 * vecenv.num_agents
            args["train"].update(total_timesteps=total, minibatch_size=4096, data_dir=folder)
            trainer = pufferl.PuffeRL(args["train"], vecenv, policy)
            while trainer.epoch < trainer.total_epochs:
                trainer.evaluate()
                trainer.train()
        else:
            vecenv.async_reset(0)
        space = vecenv.single_observation_space
        captured = np.empty((steps, agents, *space.shape), space.dtype)
        for step in range(-_WARM_UP_STEPS, steps):
            observations = vecenv.recv()[0]
            if step >= 0:
                captured[step] = observations[:agents]
            if trainer:
                with torch.no_grad():
                    logits = policy.forward_eval(torch.as_tensor(observations))[0]
                actions = pufferlib.pytorch.sample_logits(logits)[0].numpy()
                if isinstance(logits, torch.distributions.Normal):
                    actions = actions.clip(vecenv.action_space.low, vecenv.action_space.high)
            else:
                actions = vecenv.action_space.sample()
            vecenv.send(actions)
        (trainer or vecenv).close()
    return captured


@dataclass
class Play:
    """One env's grey frames. Stacks are rebuilt from them as `VecFrameStack` builds them."""

    frames: np.ndarray  # (steps, 84, 84): what each step led to, final frames included
    dones: np.ndarray  # (steps,)
    starts: np.ndarray  # (1 + dones, 84, 84): the first frame of each episode

    def transitions(self) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
        """(obs, next_obs, done), each stack a new (4, 84, 84) array."""
        starts = iter(self.starts)
        stack = None
        for frame, done in zip(self.frames, self.dones.tolist(), strict=True):
            if stack is None:
                stack = np.zeros((DEPTH, *frame.shape), np.uint8)
                stack[-1] = next(starts)
            following = np.concatenate([stack[1:], frame[None]])
            yield stack, following, done
            stack = None if done else following

    def stacks(self) -> tuple[np.ndarray, np.ndarray]:
        observations, following, _ = zip(*self.transitions(), strict=True)
        return np.stack(observations), np.stack(following)


def _play(first: np.ndarray, step: Callable[[], tuple[np.ndarray, Any]], steps: int) -> Play:
    """`step` gives the frame that it led to, and the next episode's first if this one ended."""
    frames = np.empty((steps, *first.shape), np.uint8)
    dones = np.zeros(steps, bool)
    starts = [first.copy()]
    for t in range(steps):
        frames[t], start = step()
        if start is not None:
            dones[t] = True
            starts.append(start.copy())
    return Play(frames, dones, np.stack(starts))


def atari_env(game: str, envs: int = 1, seed: int = 0) -> Any:
    """SB3's standard preprocessing, where a lost life ends an episode. Channel-first stacks."""
    from stable_baselines3.common.vec_env import DummyVecEnv

    from sb3_bridge.training_utils.atari import make_env

    return make_env(f"{game}NoFrameskip-v4", envs, DummyVecEnv, DEPTH, seed)


def _lean_atari(game: str) -> Any:
    """The frames that `atari_env` gives, in half the time: it draws only the screens it keeps."""
    import gymnasium
    from stable_baselines3.common.atari_wrappers import AtariWrapper, NoopResetEnv

    class Skip(gymnasium.Wrapper):
        def step(self, action: Any) -> Any:
            ale = self.unwrapped.ale
            for frame in range(4):
                ale.act(actions[action])
                if frame >= 2:
                    ale.getScreenRGB(screens[frame - 2])
                if ale.game_over():
                    break
            return np.maximum(*screens), 0.0, ale.game_over(), False, {}

    env = gymnasium.make(f"ale_py:{game}NoFrameskip-v4")
    actions = env.unwrapped.ale.getMinimalActionSet()
    screens = np.zeros((2, *env.observation_space.shape), np.uint8)
    return AtariWrapper(Skip(NoopResetEnv(env)), noop_max=0, frame_skip=1)


def atari_play(game: str, steps: int, seed: int = 0, training_steps: int = 0) -> Play:
    """Under a random policy, or PPO after that many steps."""
    from stable_baselines3 import PPO

    model = None
    if training_steps:
        settings = {"n_steps": 512, "batch_size": 128, "n_epochs": 2, "seed": seed}
        model = PPO("CnnPolicy", atari_env(game, seed=seed), **settings).learn(training_steps)
    env, random = _lean_atari(game), np.random.default_rng(seed)
    stack = np.zeros((DEPTH, 84, 84), np.uint8)
    stack[-1] = env.reset(seed=seed)[0][..., 0]

    def step() -> tuple[np.ndarray, Any]:
        action = model.predict(stack)[0] if model else random.integers(env.action_space.n)
        frame, _, done, *_ = env.step(action)
        stack[:-1] = 0 if done else stack[1:]
        stack[-1] = (env.reset()[0] if done else frame)[..., 0]
        return frame[..., 0], stack[-1] if done else None

    return _play(stack[-1], step, steps)


def atari(game: str, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """obs and next_obs, each (steps, 4, 84, 84), under a random policy."""
    return atari_play(game, steps).stacks()


def vizdoom_play(scenario: str, steps: int) -> Play:
    """First-person frames under a random policy, made grey and 84 by 84 like Atari's."""
    import cv2
    import vizdoom

    game = vizdoom.DoomGame()
    game.load_config(str(Path(vizdoom.scenarios_path, f"{scenario}.cfg")))
    game.set_window_visible(False)
    game.set_screen_format(vizdoom.ScreenFormat.GRAY8)
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    game.set_seed(0)
    random = np.random.default_rng(0)
    buttons = np.eye(game.get_available_buttons_size(), dtype=int).tolist()

    def look() -> np.ndarray:
        return cv2.resize(game.get_state().screen_buffer, (84, 84), interpolation=cv2.INTER_AREA)

    def step() -> tuple[np.ndarray, Any]:
        before = look()
        game.make_action(buttons[random.integers(len(buttons))], 4)
        if not game.is_episode_finished():
            return look(), None
        game.new_episode()  # ViZDoom draws no final frame
        return before, look()

    with TemporaryDirectory() as folder, chdir(folder):  # the engine writes its settings here
        game.init()
        try:
            return _play(look(), step, steps)
        finally:
            game.close()

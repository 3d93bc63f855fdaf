"""`eval`: play a policy until its score is known."""

import os
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from puffer_ext.errors import UsageError
from puffer_ext.files.progress import progress
from puffer_ext.files.vecenv import record
from puffer_ext.trainer import jsonl
from puffer_ext.trainer.config.loading import load_settings
from puffer_ext.trainer.config.unstored import require_given
from puffer_ext.trainer.config.values import OPTIONS
from puffer_ext.trainer.envs import env_settings, load_env
from puffer_ext.trainer.evaluation.render import Viewer
from puffer_ext.trainer.evaluation.scores import EpisodeTally, LogTally, Score
from puffer_ext.trainer.policies import check_device, load_policy, prepare_policy
from puffer_ext.trainer.upstream.library import pufferlib

_EPISODES_PER_COPY = 4
# A native env may report only now and then. One that gives no score for so long has none.
_SILENT_STEPS = 1024


def eval(
    env_name: str, args: dict[str, Any] | None = None, vecenv: Any = None, policy: Any = None
) -> Score:
    """Print a policy's score over at least `args["episodes"]` episodes.

    Args:
        env_name: The env. With no `args` it may also be a run folder, a model file of one, or
            "latest".
        args: The settings, as from `load_config`. They are not changed.
        vecenv: Serial envs to use in place of the settings'. They are closed at the end.
        policy: A policy to use in place of the settings'.

    Returns:
        The score.

    Raises:
        UsageError: A setting cannot work, or the weights do not fit the policy.
        DamagedDataError: The weights are not what was written.
    """
    with ExitStack() as cleanup, ExitStack() as closing:
        closing.callback(lambda: vecenv is None or vecenv.close())
        if not args:
            args = load_settings("eval", os.fspath(env_name), tuned=False)
            env_name = args["train"]["env"]
        args = _eval_args(args)
        built = {"vecenv": vecenv, "policy": policy}
        require_given(args, [name for name in built if built[name] is not None])
        output = sys.stdout
        if args["json"]:  # whatever the env prints must not spoil it
            cleanup.enter_context(redirect_stdout(sys.stderr))
        if vecenv is None:
            vecenv = load_env(env_name, one_small_env(args))
        if not isinstance(vecenv, pufferlib.vector.Serial | pufferlib.PufferEnv):
            raise UsageError(f"eval needs the Serial backend, not {type(vecenv).__name__}.")
        if policy is None:
            policy = load_policy(args, vecenv, env_name)
            if not (args["load_model_path"] or args["load_id"]):
                _note("The policy is untrained. Give a run folder, or `--load-model-path latest`.")
        prepare_policy(policy, vecenv, args["train"]["use_rnn"])
        if args["record"]:
            method = args["train"].get("compression", "auto")
            vecenv = record(vecenv, args["record"], method=method, settings=env_settings(vecenv))
        viewer, score = _play(vecenv, policy, args)
        print(jsonl.dumps(asdict(score)) if args["json"] else score, file=output)
        viewer.save()
        return score


def _note(text: str) -> None:
    print(text, file=sys.stderr)


def _eval_args(args: dict[str, Any]) -> dict[str, Any]:
    args = {name: default for name, (default, _) in OPTIONS.items() if "." not in name} | args
    if args["resume"]:
        raise UsageError("--resume is for train. Give eval the run folder, or --load-model-path.")
    for name in ("episodes", "max_steps"):
        if args[name] < 1:
            raise UsageError(f"{name} must be at least 1, not {args[name]!r}.")
    check_device(args["train"]["device"])
    return args


def one_small_env(args: dict[str, Any]) -> dict[str, Any]:
    """Use one env, with few enough copies inside it that each plays several episodes."""
    env = dict(args.get("env", {}))
    copies = max(1, args["episodes"] // _EPISODES_PER_COPY)
    if isinstance(env.get("num_envs"), int) and env["num_envs"] > copies:
        _note(f"Using env.num_envs {copies}, not {env['num_envs']}, to suit --episodes.")
        env["num_envs"] = copies
    if args["train"].get("env", args.get("env_name")) == "puffer_connect4":
        # It logs only games that end on the very step that logs.
        env["report_interval"] = 1
    return {**args, "env": env, "vec": {"backend": "Serial", "num_envs": 1}}


def _play(vecenv: Any, policy: Any, args: dict[str, Any]) -> tuple[Viewer, Score]:
    # An emulated env's agents share their episodes. In a native env each agent has its own.
    games = vecenv.envs if vecenv.emulated else None
    episodes = EpisodeTally(len(games) if games else vecenv.num_agents, args["episodes"])
    logs = LogTally(vecenv.num_agents, args["episodes"])
    env = vecenv.driver_env
    actor = Actor(policy, vecenv, args["train"], args["deterministic"])

    vecenv.async_reset(args["train"]["seed"])
    batch = vecenv.recv()
    viewer = Viewer(env, args)
    tally: LogTally | EpisodeTally = logs if hasattr(env, "c_envs") else episodes
    steps, is_silent = 0, not games
    bar = progress("Evaluating", tally.needed, " episodes")
    try:
        while steps < args["max_steps"]:
            if not tally.complete or steps < args["save_frames"]:
                viewer.step()
            elif not (is_silent and steps < _SILENT_STEPS):
                break
            vecenv.send(actor.act(batch))
            batch = _, rewards, terminals, truncations, infos, _, _ = vecenv.recv()
            steps += 1
            if games:
                ended = np.array([game.done for game in games], dtype=bool)
                episodes.add(rewards.reshape(len(games), -1).mean(axis=1), ended, infos)
            else:
                ended = np.logical_or(terminals, truncations)
                episodes.add(rewards, ended, infos)
                logs.add(ended, infos)
                is_silent &= not (logs.started or any("score" in info for info in infos))
                tally = logs if logs.started else tally
            bar.total = tally.needed
            bar.set_postfix_str(f"{steps:,} steps", refresh=False)
            bar.update(tally.seen - bar.n)
    except KeyboardInterrupt:
        print(f"Interrupted. So far:\n{tally.score(steps)}")
        raise
    finally:
        bar.close()
    return viewer, tally.score(steps)


class Actor:
    """Chooses actions, and gives the policy the same `state` that it sees in training."""

    def __init__(
        self, policy: Any, vecenv: Any, config: dict[str, Any], deterministic: bool = False
    ) -> None:
        self._choose = _most_likely if deterministic else _sampled
        self._policy, self._space, self._device = policy, vecenv.action_space, config["device"]
        self._agents = slice(0, vecenv.num_agents)
        self._memory = {
            key: torch.zeros(vecenv.num_agents, policy.hidden_size, device=self._device)
            for key in (("lstm_h", "lstm_c") if config["use_rnn"] else ())
        }

    @torch.no_grad()
    def act(self, batch: tuple[Any, ...]) -> np.ndarray:
        observations, rewards, dones = (torch.as_tensor(a).to(self._device) for a in batch[:3])
        state = {"reward": rewards, "done": dones, "env_id": self._agents, "mask": batch[-1]}
        state |= self._memory
        logits, _ = self._policy.forward_eval(observations, state)
        self._memory = {key: state[key] for key in self._memory}
        actions = self._choose(logits).cpu().numpy().reshape(self._space.shape)
        if isinstance(logits, torch.distributions.Normal):
            return np.clip(actions, self._space.low, self._space.high)
        return actions


def _sampled(logits: Any) -> torch.Tensor:
    return pufferlib.pytorch.sample_logits(logits)[0]


def _most_likely(logits: Any) -> torch.Tensor:
    if isinstance(logits, torch.distributions.Normal):
        return logits.loc
    parts = [logits] if isinstance(logits, torch.Tensor) else logits
    return torch.stack([part.argmax(-1) for part in parts], -1).int()

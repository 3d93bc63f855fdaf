"""`--help`, which shows one command's main flags, and `--help-all`, which shows every setting."""

import textwrap
from itertools import groupby

from puffer_ext.trainer.config.flags import flag
from puffer_ext.trainer.config.values import CHOICES, OPTIONS, Settings

_WIDTH, _FLAG_WIDTH = 100, 30
_OWN_CODE = "config env_factory policy_class"
_COMMANDS = {
    "train": (
        ["ENV [flags]", "--resume RUN_DIR [flags]", "--config RUN_DIR/config.ini [flags]"],
        "Train a policy, with its observations compressed.",
        f"{_OWN_CODE} trainer_class run_name resume load_model_path record tensorboard wandb "
        "train.device train.total_timesteps train.learning_rate "
        "train.minibatch_size train.rewards train.truncations train.seed train.compression "
        "train.final_eval_epochs train.checkpoint_interval train.data_dir vec.num_envs",
    ),
    "eval": (
        ["RUN_DIR|MODEL_FILE|latest [flags]", "ENV --load-model-path FILE [flags]"],
        "Play a policy, and print its score.",
        "episodes deterministic max_steps json load_model_path render_mode save_frames gif_path "
        f"fps record {_OWN_CODE} train.device train.seed",
    ),
    "sweep": (
        ["ENV [flags]", "--resume RESULTS_FILE [flags]"],
        "Search for settings. One that you give is held fixed, unless you give its range too,\n"
        "as in --sweep.train.gamma.min 0.9 --sweep.train.gamma.max 0.999.",
        f"max_runs resume sweep.only sweep.method sweep.metric sweep.goal {_OWN_CODE} "
        "trainer_class wandb train.device train.total_timesteps train.seed train.data_dir",
    ),
}
# What upstream's own settings are for, where `--help` shows them.
_PURPOSES = {name: purpose for name, (_, purpose) in OPTIONS.items()} | {
    "train.device": "cpu, cuda or cuda:N",
    "train.total_timesteps": "The steps that each rank trains for",
    "train.learning_rate": "The learning rate, before it is annealed",
    "train.minibatch_size": "The steps in one gradient update",
    "train.seed": "Seeds the envs, the policy and the sampling",
    "train.checkpoint_interval": "The epochs between checkpoints",
    "train.data_dir": "The folder that holds the runs",
    "vec.num_envs": "The copies of the env",
    "vec.num_workers": "By default they fit the cores. Their number affects the envs' seeds.",
    "vec.seed": "It has no effect, as in PufferLib",
    "sweep.metric": "The env's stat that ranks the trials",
}


def help_text(command: str, settings: Settings, everything: bool) -> str:
    forms, summary, main = _COMMANDS[command]
    lines = [
        "usage: " + "\n       ".join(f"puffer-ext {command} {form}" for form in forms),
        f"\n{summary}\nENV is a name from `puffer-ext envs`, a Gymnasium id, or a label for your "
        "own env.\nEach flag is also a key in a --config file. Values in force are in brackets.",
    ]
    if not everything:
        lines += ["", *(_line(name, settings[name]) for name in main.split())]
        return "\n".join([*lines, "\n--help-all lists every setting, and with an ENV its own too."])
    names = sorted(settings, key=_section)
    for section, group in groupby(names, _section):
        lines += [f"\n[{section}]", *(_line(name, settings[name]) for name in group)]
    return "\n".join(lines)


def _section(name: str) -> str:
    return name.partition(".")[0] if "." in name else "base"


def _line(name: str, value: object) -> str:
    purpose = _PURPOSES.get(name) or ", ".join(CHOICES.get(name, ()))
    shown = "" if value is None or value is False else f"[{str(value)[:60]}]"
    start = f"  {flag(name):<{_FLAG_WIDTH - 3}} "
    text = f"{purpose} {shown}".strip()
    wrapped = textwrap.fill(text, _WIDTH, initial_indent=start, subsequent_indent=" " * _FLAG_WIDTH)
    return wrapped or start.rstrip()

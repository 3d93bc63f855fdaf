"""`puffer-ext envs`: which envs can be trained here, and why the rest cannot."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable

from puffer_ext.cli.parser import Parser
from puffer_ext.tables import say

_WIDTH = 100


def main(argv: list[str]) -> int:
    Parser(
        prog="puffer-ext envs",
        description="List the envs that can be trained here, and say why the rest cannot. They are "
        "really built and stepped, which takes about twenty seconds on two cores.",
    ).parse_args(argv)
    from puffer_ext.trainer import catalog  # after the help, as it takes seconds

    families = catalog.families()
    packages = {name: package for package, names in families for name in names}
    working, broken = defaultdict(list), defaultdict(list)
    for name, obstacle in catalog.obstacles(families):
        if obstacle:
            broken[obstacle].append(name)
        else:
            working[packages[name]].append(name)
    say("These can be trained, as in `puffer-ext train puffer_breakout`:")
    for package, names in working.items():
        say(f"\n{package}\n{_indented(names)}")
    say(
        "\nSo can any registered Gymnasium id, as in `puffer-ext train CartPole-v1`, and your own "
        "env,\nwith `--env-factory module:function`.\n\nThese cannot be trained here:\n"
    )
    for obstacle, names in broken.items():
        say(f"{textwrap.fill(' '.join(names), _WIDTH)}\n{_indented(obstacle.split())}")
    return 0


def _indented(words: Iterable[str]) -> str:
    wrapped = textwrap.fill(" ".join(words), _WIDTH - 2, break_on_hyphens=False)
    return textwrap.indent(wrapped, "  ")

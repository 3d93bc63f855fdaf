"""The manual's Python runs, its commands parse, and its links lead somewhere."""

import argparse
import os
import re
import shlex
import subprocess
import sys
import textwrap
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import pytest

from puffer_ext.cli.main import main
from tests.project.repository import ROOT
from tests.project.test_metadata import PROJECT

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *<!-- not run: .+ -->\n+)? *```(\w*).*\n((?:.*\n)*?) *```$", re.MULTILINE)


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    @property
    def place(self):
        return f"{self.page.name}:{self.line}"


def blocks_of(page):
    """The fenced blocks of a page, less those marked as not run."""
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, found[2], textwrap.dedent(found[3]))
        for found in FENCE.finditer(text)
        if not found[1]
    ]


def each_block(*languages):
    """But for the tutorials', which need those before them."""
    pages = [page for page in PAGES if not page.name.startswith("tutorial")]
    blocks = [block for page in pages for block in blocks_of(page) if block.language in languages]
    return pytest.mark.parametrize("block", blocks, ids=lambda block: block.place)


def test_blocks_are_found_unless_marked(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\na\n```\n<!-- not run: needs a GPU -->\n```python\nb\n```\n"
        "- item\n  ```bash\n  c\n  ```\n"
    )
    assert [block[1:] for block in blocks_of(page)] == [(1, "python", "a\n"), (9, "bash", "c\n")]


@pytest.fixture(scope="module")
def run_script():
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("warm_python.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
    ) as warm:

        def run(text, folder):
            script = folder / "example.py"
            script.write_text(text)
            print(script, file=warm.stdin, flush=True)
            return int(warm.stdout.readline()), (folder / "output.txt").read_text()

        yield run


def test_a_script_that_fails_is_noticed(run_script, tmp_path):
    status, output = run_script("print('before')\n1 / 0", tmp_path)
    assert status == 1
    assert "before" in output and "ZeroDivisionError" in output


@each_block("python", "py")
def test_python_runs(block, run_script, tmp_path):
    status, output = run_script(block.text, tmp_path)
    assert status == 0, output[-4000:]
    assert not (tmp_path / "resources").is_symlink()


def follow(name, folder, run_script):
    """Do what a tutorial says, and return what each of its blocks printed."""
    (folder / "examples").symlink_to(ROOT / "examples")
    outputs = []
    for block in blocks_of(ROOT / "docs" / name):
        script = block.text
        if block.language == "bash":
            script = "from puffer_ext.cli.main import main\n"
            for program, *words in commands_in(block):
                assert program == "puffer-ext"
                script += f"assert main({words}) == 0\n"
        if block.language != "text":
            (folder / "output.txt").unlink(missing_ok=True)
            status, output = run_script(script, folder)
            assert status == 0, output[-4000:]
            outputs.append(output)
    return outputs


def test_the_atari_tutorial(run_script, tmp_path):
    probed, trained, inspected, continued = follow("tutorial-atari.md", tmp_path, run_script)
    assert re.search(r"`auto` takes 2\d\d\.\d MB in place of 56.4 GB", probed)
    assert re.search(r"0\.\d MB in place of 124 MB", trained)
    assert re.search(r"transitions +2,200.*whole +yes", inspected, re.DOTALL)
    assert "2400 transitions" in continued


def test_the_native_tutorial(run_script, tmp_path):
    probed, _, listed, scored = follow("tutorial-native.md", tmp_path, run_script)
    assert "`auto` takes 1.3 MB in place of 67.1 MB" in probed
    (shown,) = (own for own in blocks_of(ROOT / "docs/tutorial-native.md") if own[2] == "text")
    any_score = re.sub(r"4\d\.\d+", "SCORE", shown.text).split()
    assert re.sub(r"4\d\.\d+", "SCORE", listed).split()[-len(any_score) :] == any_score
    assert re.search(r"Mean score: 4\d\S* over 100 episodes", scored)
    assert len(list(tmp_path.glob("experiments/*/events.out.tfevents.*"))) == 2


def test_the_tutorial_of_demonstrations(run_script, tmp_path):
    _, converted, trained = follow("tutorial-demonstrations.md", tmp_path, run_script)
    assert re.search(r"data/demo_\*/obs/image +50 +13\.8 MB .* \d{2,3}\.\dx", converted)
    assert "epoch 2: loss 0.00" in trained and (tmp_path / "policy.pt").exists()


class Parsed(Exception):
    """Stops a command once it has understood its arguments."""


def check_our_command(words, page, monkeypatch):
    if words[0] in ("train", "eval", "sweep"):
        from puffer_ext.trainer.config.loading import load_command

        if "--config" in words:
            config = Path(words[words.index("--config") + 1])
            if config.suffix and not config.exists():  # The reader's own: take the page's.
                shown = (block.text for block in blocks_of(page) if block.language == "ini")
                config.write_text(next(shown, ""))
        command, *argv = ("puffer_breakout" if word == "ENV" else word for word in words)
        if any("experiments/" in word for word in argv):  # The reader's run: take an env.
            argv = [
                "puffer_breakout",
                *(w for w in argv if "experiments/" not in w and w != "--resume"),
            ]
        assert load_command(command, argv)[0] == argv[0]
        return

    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(parser, *args, **kwargs):
        _, unknown = parse(parser, *args, **kwargs)
        if words[0] == "probe" and unknown:  # It hands these to the trainer's config.
            check_our_command(["train", *words[1:2], *unknown], page, monkeypatch)
        else:
            assert not unknown
        raise Parsed

    with monkeypatch.context() as patched, pytest.raises(Parsed):
        patched.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
        main(words)


def commands_in(block):
    for line in block.text.replace("\\\n", " ").splitlines():
        for command in line.removeprefix("$ ").split("&&"):
            words = shlex.split(command, comments=True)
            if words := list(takewhile(lambda word: word not in ("|", ">", "&"), words)):
                yield words


@each_block("bash", "sh", "shell")
def test_commands_parse(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for words in commands_in(block):
        for word in words:
            if word.startswith(("examples/", "configs/", "benchmarks/")):
                assert (ROOT / word).exists(), word
        if words[0] == "make":
            targets = [word for word in words[1:] if "=" not in word]
            subprocess.run(["make", "--dry-run", "-C", ROOT, *targets], check=True)
        elif "pip" in words:
            for extras in re.findall(r"(?:\.|puffer-ext)\[(.*?)\]", " ".join(words)):
                assert set(extras.split(",")) <= PROJECT["optional-dependencies"].keys()
        elif words[0] not in ("cd", "git") and "--help" not in words:
            for position, word in enumerate(words[:-1]):
                if Path(word).name in ("puffer-ext", "puffer", "puffer_ext.pufferl"):
                    check_our_command(words[position + 1 :], block.page, monkeypatch)
                    break


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and target.suffix == ".md":
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]

"""The entry point: help, unknown commands, and failures as one message."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest

from puffer_ext import __version__
from puffer_ext.cli import link
from puffer_ext.cli.main import COMMANDS, main
from puffer_ext.errors import DamagedDataError, UsageError


def test_help_lists_every_command(capsys):
    assert main(["--help"]) == 0
    shown = capsys.readouterr().out
    assert all(f"  {command} " in shown for command in COMMANDS)


def test_no_command_is_a_usage_error(capsys):
    assert main([]) == 2
    assert "usage: puffer-ext" in capsys.readouterr().err


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"puffer-ext {__version__}\n"


def test_an_unknown_command_gets_the_nearest_one(capsys):
    assert main(["trian", "puffer_breakout"]) == 2
    assert "'trian'. Did you mean 'train'?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UsageError("[red]bad[/red]"), 2, "error: [red]bad[/red]"),
        (UsageError("a\x1b[2J\r\x9b\udcff é\nb"), 2, "error: a\\x1b[2J\\r\\x9b\\udcff é\nb"),
        (DamagedDataError("cut off"), 1, "error: cut off"),
        (FileNotFoundError(2, "No such file", "a b"), 1, "error: [Errno 2] No such file: 'a b'"),
        (BrokenPipeError("a worker left"), 1, "error: a worker left"),
        (MemoryError(), 1, "error: out of memory"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_failure_is_one_line_and_a_status(monkeypatch, capsys, error, status, message):
    def fail(argv):
        raise error

    monkeypatch.setattr(link, "main", fail)
    assert main(["link"]) == status
    assert capsys.readouterr().err == f"puffer-ext: {message}\n"


@pytest.mark.parametrize(
    "before", ["inspect", "inspect a", "runs", "link", "envs", "compile", "probe a --methods"]
)
def test_escapes_in_an_argument_stay_text(before, capsys):
    with suppress(SystemExit):
        main([*before.split(), "\x1b]0;title\x07"])
    shown = "".join(capsys.readouterr())
    assert "\\x1b]0;title\\x07" in shown and "\x1b" not in shown


def test_a_reader_that_leaves_causes_no_complaint():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "puffer_ext.cli", "--help"]
    child = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (child.returncode, child.stderr) == (1, b"")


@pytest.mark.slow
def test_numba_that_is_switched_off_is_named_as_the_cause():
    script = "import numpy, puffer_ext; puffer_ext.compress(numpy.ones((99, 999), 'u1'))"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=100
    )
    assert "RuntimeError: NUMBA_DISABLE_JIT is set" in done.stderr.splitlines()[-1]

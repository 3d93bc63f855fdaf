"""`puffer-ext link`, on a console script as pip writes it."""

import shlex
import shutil

import pytest

SCRIPT = """#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys
from pufferlib.pufferl import main
if __name__ == '__main__':
    sys.exit(main())
"""


@pytest.fixture
def script(sandbox):
    files = {
        "pufferlib/pufferl.py": "def main():\n    print('upstream')\n",
        "../../../bin/puffer": SCRIPT.format(python=shlex.quote(str(sandbox.bin / "python"))),
    }
    sandbox.install("pufferlib", "3.0.0", files=files)
    (sandbox.bin / "puffer").chmod(0o750)
    return sandbox.bin / "puffer"


def test_link_swaps_the_command_and_undo_restores_its_bytes(sandbox, script):
    original = script.read_bytes()
    assert "now runs puffer-ext" in sandbox.command("link").stdout
    assert "already runs puffer-ext" in sandbox.command("link").stdout
    assert sandbox.run("puffer", "--version").stdout.startswith("puffer-ext ")
    assert sandbox.run("puffer", "trian").returncode == 2

    assert "now runs upstream" in sandbox.command("link", "--undo").stdout
    assert "already runs upstream" in sandbox.command("link", "--undo").stdout
    assert script.read_bytes() == original
    assert script.stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("leftover", [None, "puffer_ext/codec/__pycache__"])
def test_uninstalling_puffer_ext_undoes_the_link(sandbox, script, leftover):
    sandbox.command("link")
    (sandbox.site / "puffer_ext").unlink()
    if leftover:  # pip leaves numba's cache behind, which makes an importable, empty package.
        (sandbox.site / leftover).mkdir(parents=True)
    assert sandbox.run("puffer", "train", "x").stdout == "upstream\n"


def test_modes_that_only_upstream_has_still_reach_it(monkeypatch):
    from puffer_ext.cli import link
    from puffer_ext.trainer.upstream.library import stock

    monkeypatch.setattr("sys.argv", ["puffer", "export", "puffer_breakout"])
    exported = []
    monkeypatch.setattr(stock, "export", lambda env_name: exported.append(env_name))
    link.puffer()
    assert exported == ["puffer_breakout"]


def test_a_script_that_is_not_upstreams_is_left_alone(sandbox, script):
    script.write_text("#!/bin/sh\necho mine\n")
    result = sandbox.command("link")
    assert result.returncode == 2
    assert "left as it is" in result.stderr
    assert script.read_text() == "#!/bin/sh\necho mine\n"


def test_another_environments_script_on_path_is_left_alone(sandbox, script):
    other = shutil.move(script, sandbox.work)
    result = sandbox.command("link", PATH=str(sandbox.work))
    assert result.returncode == 2
    assert "puffer-ext setup" in result.stderr
    with open(other) as file:
        assert "puffer_ext" not in file.read()

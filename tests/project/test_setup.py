"""`puffer-ext setup` with the real pip, on a tiny offline index. CI runs the real build."""

import hashlib
import re
import sys
import tarfile
from argparse import Namespace
from types import SimpleNamespace

import pytest

from puffer_ext.cli import setup as setup_command
from puffer_ext.cli.installer import host, wheel
from puffer_ext.errors import UsageError

TORCH = {"torch/__init__.py": "class version:\n    cuda = None\n"}
WORKING = {
    "pufferlib/pufferl.py": "class PuffeRL: pass\ndef main(): pass\n",
    "{info}/entry_points.txt": "[console_scripts]\npuffer = pufferlib.pufferl:main\n",
}
# The index's setuptools runs setup.py, as the real one does, then hands over a ready wheel.
BACKEND = """
import runpy, shutil
def build_wheel(folder):
    runpy.run_path("setup.py")
    shutil.copy("pufferlib-3.0.0-py3-none-any.whl", folder)
"""
SETUP_PY = """
import os, shutil
if shutil.which("nvcc"):
    raise SystemExit(f"{os.environ['CUDA_HOME']}: unsupported GNU version")
assert "numpy<2.0" == "numpy"  # setup lifts that bound
assert os.path.isdir("box2d-web") and not os.listdir("pufferlib/ocean/impulse_wars")
if os.environ.get("BREAK_THE_BUILD"):
    raise SystemExit("binding.c:1: error: no good")
"""
# Nothing but the expected hash and the list of requirements differs from the real command.
DRIVER = """
import sys
from puffer_ext.cli.installer import packages, wheel
from puffer_ext.cli.main import main
wheel.SHA256 = sys.argv[1]
packages._PUFFERLIB_NEEDS = ("gymnasium==0.29.1", "heavyball==1.7.2")
sys.exit(main(["setup", *sys.argv[2:]]))
"""


@pytest.fixture
def setup(sandbox):
    """Runs setup for a user with NumPy 2, gymnasium 1, nvcc and a CPU torch."""
    sandbox.install("torch", "2.13.0+cpu", files=TORCH)
    sandbox.install("numpy", "2.3.0")
    sandbox.install("gymnasium", "1.2.0")
    sandbox.publish("numpy", "1.26.4")
    sandbox.publish("gymnasium", "0.29.1", requires=["numpy"])
    sandbox.publish("heavyball", "2.2.0")
    sandbox.publish("heavyball", "1.7.2")
    sandbox.publish("setuptools", "79.0.1", files={"setuptools/build_meta.py": BACKEND})
    (sandbox.bin / "nvcc").touch(0o755)
    sandbox.env["PATH"] = f"{sandbox.bin}:{sandbox.env['PATH']}"

    source = sandbox.root / "pufferlib-3.0.0"
    (source / "pufferlib/ocean/impulse_wars").mkdir(parents=True)
    (source / "pufferlib/ocean/impulse_wars/binding.c").touch()
    (source / "setup.py").write_text(SETUP_PY)
    (source / "PKG-INFO").write_text("Metadata-Version: 2.1\nName: pufferlib\nVersion: 3.0.0\n")
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "setuptools.build_meta"\n'
    )
    sandbox.publish("pufferlib", "3.0.0", files=WORKING, folder=source)
    sdist = sandbox.index / "pufferlib-3.0.0.tar.gz"
    with tarfile.open(sdist, "w:gz") as archive:
        archive.add(source, source.name)
    right_hash = hashlib.sha256(sdist.read_bytes()).hexdigest()

    def run(*arguments, sha256=right_hash, **env):
        return sandbox.run("python", "-c", DRIVER, sha256, *arguments, **env)

    return run


def test_setup_installs_then_does_nothing_then_repairs_from_its_cache(sandbox, setup):
    first = setup()
    assert first.returncode == 0, first.stderr
    assert "without CUDA kernels: this torch has no CUDA" in first.stdout
    assert first.stdout.index("gymnasium 1.2.0 -> 0.29.1") < first.stdout.index("Installing")
    expected = {
        "torch-2.13.0+cpu",
        "numpy-2.3.0",
        "gymnasium-0.29.1",
        "heavyball-1.7.2",
    }
    assert sandbox.installed() == {*expected, "pufferlib-3.0.0"}
    assert list(sandbox.work.iterdir()) == list(sandbox.temp.iterdir()) == []

    assert "Nothing to do" in setup().stdout

    sandbox.command("link")
    (sandbox.site / "pufferlib/pufferl.py").write_text("raise ImportError('undefined symbol')\n")
    repair = setup(CC="no-such-compiler")
    assert repair.returncode == 0, repair.stderr
    assert "does not import (ImportError: undefined symbol)" in repair.stdout
    assert "Using the wheel built earlier" in repair.stdout
    assert "already runs puffer-ext" in sandbox.command("link").stdout


def test_a_dry_run_names_the_changes_and_makes_none_even_without_pip(sandbox, setup):
    (sandbox.site / "pip").unlink()
    sandbox.install("modern", "1.0", requires=["gymnasium>=1"])
    before = sandbox.installed()
    result = setup("--dry-run")
    assert result.returncode == 0, result.stderr
    assert "gymnasium 1.2.0 -> 0.29.1" in result.stdout
    assert "New packages: heavyball 1.7.2, pufferlib 3.0.0" in result.stdout
    assert "modern 1.0 needs gymnasium>=1" in result.stdout
    assert sandbox.installed() == before
    assert not (sandbox.root / ".cache" / "puffer-ext").exists()


@pytest.mark.slow
def test_breaking_an_installed_package_takes_a_flag(sandbox, setup):
    sandbox.install("modern", "1.0", requires=["gymnasium>=1"])
    sandbox.install("unmet", "1.0", requires=["gymnasium>=9"])  # not our doing
    before = sandbox.installed()
    refused = setup()
    assert refused.returncode == 2
    assert "modern 1.0 needs gymnasium>=1" in refused.stderr and "unmet" not in refused.stderr
    assert "--allow-conflicts" in refused.stderr
    assert sandbox.installed() == before
    assert not (sandbox.root / ".cache" / "puffer-ext").exists()
    assert setup("--allow-conflicts").returncode == 0
    assert {"gymnasium-0.29.1", "pufferlib-3.0.0"} <= sandbox.installed()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"BREAK_THE_BUILD": "1"}, "binding.c:1: error: no good"), ({"sha256": "0" * 64}, "HASHES")],
)
def test_a_failure_shows_its_cause_keeps_the_log_and_changes_nothing(sandbox, setup, fault, cause):
    before = sandbox.installed()
    result = setup(**fault)
    assert result.returncode == 1
    assert cause in result.stderr
    with open(re.search(r"The whole log is in (.*)", result.stderr)[1]) as log:
        assert cause in log.read()
    assert sandbox.installed() == before
    assert not list(sandbox.root.glob(".cache/puffer-ext/*/*"))


def test_a_working_pufferlib_with_a_bad_optimizer_is_not_rebuilt(sandbox, setup):
    sandbox.install("pufferlib", "3.0.0", files=WORKING)
    sandbox.install("heavyball", "2.0.0")
    result = setup()
    assert result.returncode == 0, result.stderr
    assert "heavyball 2.0.0 -> 1.7.2" in result.stdout
    assert "Compiling" not in result.stdout
    assert {"heavyball-1.7.2", "numpy-2.3.0"} <= sandbox.installed()


@pytest.mark.parametrize(("has", "said"), [("2.2.0", "Nothing to do"), ("1.7.2", "1.7.2 -> 2.2.0")])
def test_the_later_branch_keeps_the_optimizer_that_it_needs(sandbox, setup, has, said):
    trainer = "class PuffeRL:\n    muon = dict(heavyball_momentum=True)\n"
    sandbox.install("pufferlib", "3.0.0", files={"pufferlib/pufferl.py": trainer})
    sandbox.install("heavyball", has)
    assert said in setup().stdout
    assert "heavyball-2.2.0" in sandbox.installed()
    assert (sandbox.site / "pufferlib/pufferl.py").read_text() == trainer


def test_pufferlib_4_is_replaced_with_the_reason(sandbox, setup):
    sandbox.install("pufferlib", "4.0.0", files={"pufferlib/pufferl.py": ""})
    result = setup()
    assert "no PuffeRL class" in result.stdout and "pufferlib 4.0.0 -> 3.0.0" in result.stdout
    assert "pufferlib-3.0.0" in sandbox.installed()


def test_a_failed_cuda_build_is_made_again_without_cuda(sandbox, setup):
    cuda = "class version: cuda = '13.0'\nclass cuda: device_count = int\n"
    (sandbox.site / "torch/__init__.py").write_text(cuda)
    write_nvcc(sandbox.bin, "13.0")
    result = setup(TORCH_CUDA_ARCH_LIST="9.0")
    assert result.returncode == 0, result.stderr
    assert f"{sandbox.bin.parent}: unsupported GNU version" in result.stdout
    assert "Building without CUDA kernels instead" in result.stdout
    assert "pufferlib-3.0.0" in sandbox.installed()


@pytest.mark.parametrize(("variable", "language"), [("CC", "C"), ("CXX", "C++")])
def test_a_missing_compiler_is_named_before_any_download(sandbox, setup, variable, language):
    result = setup(**{variable: "no-such-compiler -O2"})
    assert result.returncode == 2
    assert f"a {language} compiler, and 'no-such-compiler' was not found" in result.stderr
    assert list(sandbox.temp.iterdir()) == []


def test_a_clone_in_the_working_directory_does_not_get_the_kernels(tmp_path, monkeypatch, capfd):
    (tmp_path / "puffer_ext").mkdir()
    (tmp_path / "puffer_ext/__init__.py").write_text("raise SystemExit('this is the clone')")
    monkeypatch.chdir(tmp_path)
    only_help = setup_command._COMPILE.replace("'compile'", "'compile', '--help'")
    monkeypatch.setattr(setup_command, "_COMPILE", only_help)
    setup_command._compile(Namespace(dry_run=False))
    printed = capfd.readouterr()
    assert "usage: puffer-ext compile" in printed.out
    assert "the clone" not in printed.err


def test_an_unsupported_platform_is_named(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(UsageError, match="this is Linux aarch64"):
        host.check_platform()


def test_a_damaged_cached_wheel_is_not_used(sandbox):
    path = sandbox.publish("pufferlib", "3.0.0", files=WORKING)
    assert wheel.cached(sandbox.index) == path
    whole = path.read_bytes()
    for damaged in (whole[:-30], whole.replace(b"def main", b"dEf main")):
        path.write_bytes(damaged)
        assert wheel.cached(sandbox.index) is None


def test_each_torch_and_gpu_has_its_own_cached_wheel(monkeypatch):
    folders = {wheel.cache_folder(""), wheel.cache_folder("9.0+PTX")}
    monkeypatch.setattr(wheel, "installed_version", lambda name: "2.14.0")
    assert len({*folders, wheel.cache_folder("")}) == 3


def write_nvcc(folder, release):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nvcc").write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release},")
    (folder / "nvcc").chmod(0o755)


@pytest.mark.parametrize(
    ("releases", "gpus", "requested", "expected"),
    [
        ({"path": "13.1"}, 2, "", ("9.0+PTX", "path")),
        ({"path": "13.1"}, 0, "8.0", ("8.0", "path")),
        ({"path": "13.1", "home": "12.8"}, 1, "", ("9.0+PTX", "path")),
        ({"path": "12.8", "home": "13.1"}, 1, "", ("9.0+PTX", "home")),
        ({"path": "13.1"}, 0, "", ("", "")),
        ({"path": "12.8"}, 1, "", ("", "")),
        ({}, 1, "", ("", "")),
    ],
)
def test_cuda_code_is_built_only_where_it_can_be(
    monkeypatch, tmp_path, releases, gpus, requested, expected
):
    cuda = SimpleNamespace(device_count=lambda: gpus, get_device_capability=lambda index: (9, 0))
    torch = SimpleNamespace(version=SimpleNamespace(cuda="13.0"), cuda=cuda)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    for place, release in releases.items():
        write_nvcc(tmp_path / place / "bin", release)
    found = host.find_cuda()
    assert (found.architectures, found.home.rpartition("/")[2]) == expected

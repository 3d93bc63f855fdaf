"""Pack all that the GPU checks need on a host with no network.

That host must have Linux on x86-64, a C++ compiler, and a Python with torch, Triton, numba, pandas,
matplotlib, scipy, OpenCV, imageio, psutil, rich, tqdm, pytest and hypothesis. There, unpack the
kit and run `source activate.sh`.
"""

import argparse
import shutil
import subprocess
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.datasets import ROOT
from puffer_ext.cli.installer import wheel
from puffer_ext.cli.installer.packages import pip
from puffer_ext.cli.installer.steps import Steps

_WHEELS = """
    ale-py farama-notifications gym-notices gymnasium heavyball importlib-resources lz4 opt-einsum
    pettingzoo pynvml pyro-api pyro-ppl rich-argparse sb3-contrib shimmy stable-baselines3 xxhash
    zstandard
""".split()  # noqa: SIM905
_PLATFORMS = "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36))
_ART_BYTES = 200_000  # Ocean's envs read their maps from `resources`, and those are smaller
_ACTIVATE = """\
# `source activate.sh` builds PufferLib against this Python's torch and NumPy, the first time.
kit=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export PYTHONPATH="$kit/project:$kit/pufferlib:$kit/site"
[ -e "$kit/built" ] || (
    set -e
    for wheel in "$kit"/wheels/*.whl; do python3 -m zipfile -e "$wheel" "$kit/site"; done
    cd "$kit/pufferlib"
    python3 setup.py build_ext --inplace >../build.log 2>&1 || { tail ../build.log; exit 1; }
    touch "$kit/built"
)
[ -e "$kit/built" ] && cd "$kit/project"
"""


def pack(target: Path, python: str, cuda: bool) -> None:
    with TemporaryDirectory() as folder:
        kit, steps = Path(folder, "gpu-kit"), Steps(Path(folder, "log"))
        listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
        for name in filter(None, listed.split("\0")):
            (kit / "project" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, kit / "project" / name)
        shutil.copytree(ROOT / "configs", kit / "project/puffer_ext/configs")  # as a wheel has it

        source = wheel.prepared_source(steps, Path(folder), cuda)
        for path in source.glob("pufferlib/resources/**/*"):
            if path.is_file() and path.stat().st_size > _ART_BYTES:
                path.unlink()
        source.rename(kit / "pufferlib")

        pins = ["--no-deps", "--constraint", ROOT / "constraints.txt"]
        host = [f"--python-version={python}", *(f"--platform={p}_x86_64" for p in _PLATFORMS)]
        steps.run("Fetching wheels", pip("download", *pins, *host, "-d", kit / "wheels", *_WHEELS))
        steps.run("Building gym's wheel", pip("wheel", *pins, "-w", kit / "wheels", "gym"))
        (kit / "activate.sh").write_text(_ACTIVATE)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(target, "w:gz") as archive:
            archive.add(kit, kit.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.pack", description=__doc__)
    parser.add_argument("target", nargs="?", type=Path, default=ROOT / "build/gpu-kit.tar.gz")
    parser.add_argument("--python", default="3.12", help="the host's version [%(default)s]")
    parser.add_argument("--no-cuda", action="store_true", help="for a host without nvcc")
    args = parser.parse_args()
    pack(args.target, args.python, not args.no_cuda)
    print(f"Wrote {args.target}, of {args.target.stat().st_size / 1e6:.0f} MB.")

"""Compile TorchRL's C++ extension from the sources in its wheel, if its own build does not load.

Each TorchRL wheel suits one torch, and the prioritized samplers need the extension.
"""

import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

package = Path(find_spec("torchrl").origin).parent
check = [sys.executable, "-c", "import torch, _torchrl"]
if subprocess.run(check, cwd=package, capture_output=True).returncode:
    print("Compiling TorchRL's extension for this torch (a minute or two)")
    sources = [str(package / "csrc" / name) for name in ("pybind.cpp", "utils.cpp")]
    with tempfile.TemporaryDirectory() as folder:
        setup(
            ext_modules=[
                CppExtension("_torchrl", sources, extra_compile_args=["-O0", "-g0", "-w"])
            ],
            cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)},
            script_args=["--quiet", "build_ext", "--build-lib", folder, "--build-temp", folder],
        )
        (built,) = Path(folder).glob("*.so")
        shutil.move(built, package / built.name)

"""A throwaway environment and a folder of tiny packages that is its only index."""

import os
import subprocess
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import puffer_ext


class Sandbox:
    def __init__(self, root):
        self.root = root
        self.index, self.work, self.temp = root / "index", root / "work", root / "temp"
        for folder in (self.index, self.work, self.temp):
            folder.mkdir(parents=True)
        venv.create(root / "env", symlinks=True)
        self.bin = root / "env" / "bin"
        (self.site,) = root.glob("env/lib/python*/site-packages")
        (self.site / "puffer_ext").symlink_to(Path(puffer_ext.__file__).parent)
        for name in ("packaging", "pip"):  # Importing pip here would break setuptools for others.
            (self.site / name).symlink_to(distribution(name).locate_file(name))
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(root),
            "TMPDIR": str(self.temp),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": self.index.as_uri(),
        }

    def install(self, name, version, requires=(), files=None):
        for path, text in package_files(name, version, requires, files).items():
            (self.site / path).parent.mkdir(parents=True, exist_ok=True)
            (self.site / path).write_text(text)

    def publish(self, name, version, requires=(), files=None, folder=None):
        path = (folder or self.index) / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as archive:
            for member, text in package_files(name, version, requires, files).items():
                archive.writestr(member, text)
        return path

    def installed(self):
        return {path.stem for path in self.site.glob("*.dist-info")}

    def run(self, program, *arguments, **env):
        return subprocess.run(
            [self.bin / program, *arguments],
            cwd=self.work,
            env={**self.env, **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )

    def command(self, *arguments, **env):
        return self.run("python", "-m", "puffer_ext.cli", *arguments, **env)


def package_files(name, version, requires, files):
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"]
    metadata += [f"Requires-Dist: {line}\n" for line in requires]
    contents = {
        **{path.format(info=info): text for path, text in (files or {}).items()},
        f"{info}/METADATA": "".join(metadata),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = "".join(f"{path},,\n" for path in [*contents, f"{info}/RECORD"])
    return {**contents, f"{info}/RECORD": record}

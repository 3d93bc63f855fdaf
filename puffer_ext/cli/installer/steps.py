"""Run long commands quietly: progress on the screen, their output in one log file."""

import os
import shlex
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

LOG_HINT = "The whole log is in"
_SECONDS_A_DOT = 3
_LINES_SHOWN = 20


class Steps:
    """Runs commands that cannot prompt, appending what they print to `log`."""

    def __init__(self, log: Path) -> None:
        self.log = log

    def run(
        self,
        title: str,
        command: Sequence[str | Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Run `command` with `env` added; on failure raise with the end of its output."""
        words = [str(word) for word in command]
        print(f"{title} ", end="", flush=True)
        started = time.monotonic()
        with self.log.open("ab", buffering=0) as log:
            log.write(os.fsencode(f"\n$ {shlex.join(words)}\n"))
            output_start = log.tell()
            with subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=cwd,
                env={**os.environ, **(env or {})},
            ) as process:
                status = _wait_showing_dots(process)
        if status != 0:
            print(" failed", flush=True)
            raise ChildProcessError(
                f"{title} failed with status {status}. Its last lines:\n\n"
                f"{self._tail(output_start)}\n\n{LOG_HINT} {self.log}"
            )
        print(f" {time.monotonic() - started:.0f} s", flush=True)

    def _tail(self, start: int) -> str:
        lines = self.log.read_bytes()[start:].decode(errors="replace").strip().splitlines()
        return "\n".join(f"    {line[:300]}" for line in lines[-_LINES_SHOWN:])


def _wait_showing_dots(process: subprocess.Popen[bytes]) -> int:
    try:
        while True:
            print(".", end="", flush=True)
            try:
                return process.wait(_SECONDS_A_DOT)
            except subprocess.TimeoutExpired:
                continue
    except BaseException:
        process.terminate()
        raise

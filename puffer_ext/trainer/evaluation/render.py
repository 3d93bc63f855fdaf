"""Showing an evaluation on screen or in the terminal, and saving its first frames as a GIF."""

import ctypes
import faulthandler
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from puffer_ext.atomic import atomic_write
from puffer_ext.errors import UsageError
from puffer_ext.tables import say
from puffer_ext.trainer.upstream.library import import_quietly, ocean_resources

_NO_WINDOW = "no window can be opened here. With no screen, run the command under `xvfb-run`"
_RAYLIB_LOG_ERRORS_ONLY = 5


class _RaylibImage(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.POINTER(ctypes.c_uint8)),
        *((name, ctypes.c_int) for name in ("width", "height", "mipmaps", "format")),
    )


def _raylib_of(env: Any) -> ctypes.CDLL | None:
    """Return the copy of raylib that is linked into an Ocean env's C module."""
    binding = getattr(sys.modules.get(type(env).__module__), "binding", None)
    library = ctypes.CDLL(binding.__file__) if binding is not None else None
    return library if hasattr(library, "LoadImageFromScreen") else None


def _screenshot(raylib: ctypes.CDLL) -> np.ndarray:
    raylib.LoadImageFromScreen.restype = _RaylibImage
    image = raylib.LoadImageFromScreen()
    frame = np.ctypeslib.as_array(image.data, (image.height, image.width, 4))[..., :3].copy()
    raylib.UnloadImage(image)
    return frame


class Viewer:
    """Call `step` before each action and `save` at the end. What cannot work is refused at once."""

    def __init__(self, env: Any, args: dict[str, Any]) -> None:
        self._env, self._raylib = env, _raylib_of(env)
        self._mode = "raylib" if self._raylib else getattr(env, "render_mode", None)
        self._wanted, self._fps = args["save_frames"], args["fps"]
        self._path = Path(args["gif_path"]).expanduser().absolute()
        self._frames: list[np.ndarray] = []
        if self._fps <= 0:
            raise UsageError(f"--fps must be above 0, not {self._fps}.")
        if self._raylib:
            self._raylib.SetTraceLogLevel(_RAYLIB_LOG_ERRORS_ONLY)

        asked = str(args["render_mode"])
        self._showing = asked != "None" and (asked != "auto" or sys.stdout.isatty())
        if self._showing and (obstacle := self._obstacle_to_showing()):
            if asked != "auto":
                raise UsageError(f"Cannot use --render-mode {asked}: {obstacle}.")
            self._showing = False
        if self._wanted and (obstacle := self._obstacle_to_saving()):
            raise UsageError(f"Cannot use --save-frames: {obstacle}.")

    def step(self) -> None:
        saving = len(self._frames) < self._wanted
        if not (saving or self._showing):
            return
        picture = self._draw(self._showing)
        if saving:
            if self._raylib is None and np.ndim(picture) not in (2, 3):
                raise UsageError("Cannot use --save-frames: the env's render() gave no image.")
            self._frames.append(_screenshot(self._raylib) if self._raylib else np.array(picture))
        if self._showing and self._mode in ("ansi", "rgb_array"):  # the others pace themselves
            time.sleep(1 / self._fps)

    def save(self) -> None:
        if self._frames:
            with atomic_write(self._path) as file:
                import_quietly("imageio.v3").imwrite(
                    file, self._frames, extension=".gif", duration=1000 / self._fps, loop=0
                )
            say(f"Saved {len(self._frames)} frames to {self._path}")

    def _draw(self, show: bool) -> Any:
        if self._raylib:
            with ocean_resources():
                return self._env.render()
        picture = self._env.render()
        if show and self._mode == "ansi":
            print(f"\033[0;0H{picture}\n")
        elif show and self._mode == "rgb_array":
            cv2 = import_quietly("cv2")
            cv2.imshow("puffer-ext", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
            cv2.waitKey(1)
        return picture

    def _obstacle_to_showing(self) -> str | None:
        if self._mode is None:
            return "the env was made with no render_mode. Set one in its factory, or under [env]"
        if self._mode == "ansi" or self._window_opens():
            return None
        return _NO_WINDOW + (". It also needs opencv-python" if self._mode == "rgb_array" else "")

    def _obstacle_to_saving(self) -> str | None:
        known_extensions = import_quietly("imageio.config").known_extensions
        if self._path.is_dir():
            return f"--gif-path {self._path} is a folder. Name a file"
        if (suffix := self._path.suffix.lower()) != ".gif" and suffix in known_extensions:
            return f"eval writes only GIFs, and --gif-path ends in {suffix}. Name a .gif file"
        if self._raylib:
            return None if self._showing or self._window_opens() else _NO_WINDOW
        if self._mode != "rgb_array":
            return (
                f"the env's render_mode is {self._mode!r}. "
                "Make it 'rgb_array', in its factory or under [env]"
            )
        return None

    def _window_opens(self) -> bool:
        """Try drawing in a child process, since raylib and Qt crash where they cannot."""
        if sys.platform != "linux":
            return True
        if not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            return False
        ours, theirs = socket.socketpair()
        child = os.fork()
        if child == 0:
            try:
                ours.close()
                faulthandler.disable()
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                self._draw(show=True)
                theirs.send(b"y")
                theirs.recv(1)  # Xvfb restarts when its last window closes, so wait for ours
            finally:
                os._exit(0)
        theirs.close()
        with ours:
            if opens := bool(ours.recv(1)):
                self._draw(show=True)
        os.waitpid(child, 0)
        return opens

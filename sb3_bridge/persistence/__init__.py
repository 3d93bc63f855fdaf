"""Replay buffers as files, and to and from their stock classes. See docs/files.md."""

from sb3_bridge.persistence.mixin import Persistent
from sb3_bridge.persistence.pickles import reading_pickle
from sb3_bridge.persistence.variants import register

__all__ = ["Persistent", "reading_pickle", "register"]

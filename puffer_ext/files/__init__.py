"""Experience as files: saved replay buffers and recordings. See docs/files.md."""

from puffer_ext.files.recording import Recording, Transitions

__all__ = ["Recording", "Transitions"]

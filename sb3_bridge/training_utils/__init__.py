"""Helpers under the import paths that sb3-extra-buffers uses."""

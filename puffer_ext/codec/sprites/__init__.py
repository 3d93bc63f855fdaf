"""Frames as runs of pixels that are copied from an atlas of earlier frames."""

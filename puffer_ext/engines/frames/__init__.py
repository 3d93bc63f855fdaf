"""Images, and frames that come again: each frame once, as it is or as a pixel record."""

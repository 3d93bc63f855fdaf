"""Experience as files: saved replay buffers and recordings. See docs/files.md."""

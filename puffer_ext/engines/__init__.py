"""The engines: numbered slots of bytes, each held in its own way."""

"""The parts of `puffer-ext setup`. Nothing here imports pufferlib into this process."""

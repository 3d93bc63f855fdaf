"""The `puffer-ext` command line: one module a command, each with `main(argv) -> int`."""

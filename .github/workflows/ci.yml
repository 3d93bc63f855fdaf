name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 50
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Keep the PufferLib wheel
        uses: actions/cache@v4
        with:
          path: ~/.cache/puffer-ext
          key: pufferlib-${{ hashFiles('constraints.txt', 'puffer_ext/cli/installer/wheel.py') }}
      - name: Install the CPU build of torch
        run: |
          python -m venv .venv
          .venv/bin/pip install --no-deps --no-compile --constraint constraints.txt \
            --index-url https://download.pytorch.org/whl/cpu torch
      - run: bash .ci/run
        env:
          WHEEL_SETUP: "1"

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        system: [windows-2025, macos-15, ubuntu-24.04-arm]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: python -m pip install ".[atari,contrib,isal]" hypothesis pytest pytest-xdist safetensors
      - run: >-
          python -m pytest -n 2 -m "not slow and not linux"
          tests/core tests/sb3 tests/files tests/loops/test_zeros.py

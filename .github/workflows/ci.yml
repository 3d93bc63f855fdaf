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
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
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

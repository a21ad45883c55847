name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
        dependencies: [pinned, latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu  # on Linux, this spares several GB of CUDA
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - if: matrix.dependencies == 'latest'
        run: ./run pip install --upgrade --upgrade-strategy eager --editable ".[dev]"
      - run: ./run pytest
      - run: .venv/bin/clipmini doctor

name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      # PyPI's torch brings gigabytes of CUDA libraries, which a runner has no use for.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  elsewhere:
    name: ${{ matrix.os }}, ${{ matrix.resolution }} versions
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", resolution: lowest-direct }
          - { os: macos-latest, python: "3.13", resolution: highest }
          - { os: windows-latest, python: "3.13", resolution: highest }
    env:
      UV_SYSTEM_PYTHON: "1"
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install uv
      - run: uv pip install --resolution ${{ matrix.resolution }} -e ".[test]"
      # The test oracles, whose own pins would change the versions under test.
      - run: uv pip install --no-deps torchattacks pyautoattack
      - run: python -m pytest -q -n 2

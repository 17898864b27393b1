name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      # The CPU build of torch does not depend on Triton. Its interpreter runs the kernel tests without a GPU.
      - name: Install
        run: |
          make install
          .venv/bin/python -m pip install triton
      - name: Fail unless the kernel tests can run
        run: TRITON_INTERPRET=1 .venv/bin/python -c "import triton, dpbench.fused"
      - run: .ci/run

  # The base and the head run on one machine, since times from two machines cannot be compared.
  regressions:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: benchmarks/against ${{ github.event.pull_request.base.sha }} | tee -a "$GITHUB_STEP_SUMMARY"

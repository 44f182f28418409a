# Runs the suite on the oldest and the newest torch, and loads what each one writes on the other.
# This file is checked with actionlint, and has not yet run on GitHub.
name: torch versions

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    env:
      # Two CUDA builds would not fit on a runner's disk.
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Install uv, Graphviz and the test servers
        run: |
          python -m pip install uv
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends graphviz
          scripts/install_test_servers.sh >> "$GITHUB_PATH"
      - name: Test each version
        run: |
          oldest="$(sed -n 's/^ *"torch>=\([0-9.]*\)",$/\1/p' pyproject.toml)"
          scripts/check_torch_versions.sh "$oldest" newest

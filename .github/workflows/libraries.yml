# The compiler depends on how torch, torchvision, Pillow and NumPy behave. Every push is tested
# against their newest releases, and every week against their pre-releases.
name: Newest libraries

on:
  workflow_call:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq fuse3
      - run: python -m pip install torch torchvision timm --editable ".[dev]"
      - name: Install the pre-releases
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: |
          python -m pip install --pre --upgrade torch torchvision \
            --index-url https://download.pytorch.org/whl/nightly/cpu
          python -m pip install --pre --upgrade --no-deps --only-binary :all: numpy pillow \
            --index-url https://pypi.anaconda.org/scientific-python-nightly-wheels/simple
      - run: python -m pip list
      - run: python -m pytest --numprocesses auto --dist loadfile
      - name: Test the rules for torchvision and timm
        if: ${{ !cancelled() }}
        run: python -m pytest tests/frameworks/test_{torchvision,vision_rules,deferred_vision,timm}.py

# Build on a machine with no GPU, then test that very file on one that has a GPU.
name: wheel

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/cache@v4
        with:
          path: build/cache
          key: kernels-${{ hashFiles('longattn/**', 'docker/toolchain.lock') }}
          restore-keys: kernels-
      - run: scripts/dev test --engine docker --group toolchain --group wheel --group emulated
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error

  gpu:
    needs: build
    # It needs an sm_80 or newer card, Docker and the NVIDIA Container Toolkit. Pull requests do
    # not trigger this workflow, because they would run a stranger's code on this runner.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: wheel
          path: dist
      - run: scripts/dev test --gpu --engine docker --wheel dist/*.whl

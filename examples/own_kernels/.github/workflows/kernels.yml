# Build the kernels in longattn's toolchain, then test that very package where there is no compiler.
#
# Copy this file, and change the paths. Set the repository variable LONGATTN to longattn's git URL
# with its `.git`, then `#` and a full commit hash: the same commit always gives the same package.
name: kernels

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make the toolchain image
        env:
          LONGATTN: ${{ vars.LONGATTN }}
        run: docker build --tag longattn-toolchain "${LONGATTN:?Set this repository variable}"
      - name: Build the kernels
        run: >-
          docker run --rm --network none --user "$(id -u):$(id -g)" --volume "$PWD:/work"
          longattn-toolchain build --kernel banded.py --kernel graph.py --package myops/_kernels
      - uses: actions/upload-artifact@v4
        with:
          name: kernels
          path: myops/_kernels
          if-no-files-found: error

  test:
    needs: build
    runs-on: ubuntu-24.04 # Add a job like this on a runner with a GPU, to run the CUDA kernels.
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: kernels
          path: myops/_kernels
      - run: pip install torch apache-tvm-ffi pytest
      - name: Test the kernels
        run: python -m pytest

#!/bin/sh
# Usage: install.sh PIP_ARGUMENT...    Makes the test image's /opt/venv.
set -eu
python3 -m venv /opt/venv
pip install --quiet --no-compile --no-cache-dir --only-binary=:all: "$@"
chmod a+w /opt/venv/lib/python3*/site-packages

# A smoke test, which also leaves the bytecode that other users could not write.
python -c "import hypothesis, pytest, torch._dynamo, transformers.modeling_utils, tvm_ffi"
if python -c "import tvm" 2>/dev/null || command -v cc; then
  echo "The test image must have neither TVM nor a C compiler." >&2
  exit 1
fi

# The test stage, which stands for a user's machine: torch and pytest. No TVM and no compiler.
# `scripts/dev image` builds it, and each test run installs the wheel in a container of its own.
ARG BASE
FROM ${BASE}

RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
 && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin

COPY wheels /wheels
RUN pip install --no-index --no-compile --no-cache-dir --find-links /wheels \
        --requirement /wheels/requirements.txt \
 && chmod a+w /opt/venv/lib/python3*/site-packages

# A smoke test, which also leaves the bytecode that other users could not write.
RUN python -c "import hypothesis, pytest, torch._dynamo, transformers.modeling_utils, tvm_ffi" \
 && ! python -c "import tvm" 2>/dev/null \
 && ! command -v cc

ARG BASE
LABEL org.opencontainers.image.base.name=${BASE}

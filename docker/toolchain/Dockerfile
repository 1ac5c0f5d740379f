# The build stage: the pinned TVM, nvcc and zig. No torch, no GPU, and no compiler of Debian's.
# `scripts/dev image` builds it: devtasks/images.py pins BASE by digest and fills wheels/.
ARG BASE
FROM ${BASE}

RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
 && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin

COPY wheels /wheels
RUN pip install --no-index --no-compile --no-cache-dir --find-links /wheels \
        --require-hashes --requirement /wheels/requirements.txt

# A smoke test, which also leaves the bytecode that other users could not write.
RUN python -c "import auditwheel.main, elftools.elf.elffile, invoke, pytest, tvm.tirx.script" \
 && python -m ziglang version

ARG BASE
LABEL org.opencontainers.image.base.name=${BASE}
ENV LONGATTN_TOOLCHAIN=image

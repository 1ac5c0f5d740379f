# The build stage: the pinned TVM, nvcc and zig, and a stub libcuda. No torch, and no gcc.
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

COPY stub-libcuda.sh /opt/
RUN sh /opt/stub-libcuda.sh /opt/cuda-stub
ENV LD_LIBRARY_PATH=/opt/cuda-stub

# A smoke test, which also leaves the bytecode that other users could not write.
RUN python -c "import auditwheel.main, elftools.elf.elffile, invoke, pytest, tvm.tirx.script"

ARG BASE
LABEL org.opencontainers.image.base.name=${BASE}
ENV LONGATTN_TOOLCHAIN=image

# The toolchain: the pinned TVM, nvcc and zig, a stub libcuda, and longattn's sources.
# No torch, and no gcc.
#
#   docker build -t longattn-toolchain .
#   docker run --rm --user "$(id -u):$(id -g)" --volume "$PWD:/work" longattn-toolchain \
#       build --kernel band.py --package mykernels
#
# The digest is that of debian:bookworm-20250520-slim.
ARG BASE=debian@sha256:90522eeb7e5923ee2b871c639059537b30521272f10ca86fdbbbb2b75a8c40cd

FROM ${BASE} AS python
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
ENV PATH=/opt/venv/bin:/opt/cuda-bin:/usr/sbin:/usr/bin:/sbin:/bin

# Only /opt leaves this stage, so no image holds a wheel or the address of your index.
# `scripts/dev` sets PIP_NO_INDEX, and adds the wheels to the context as docker/toolchain.wheels/.
FROM python AS install
ARG PIP_INDEX_URL
ARG PIP_NO_INDEX
COPY docker/stub-libcuda.sh docker/toolchain.* /setup/
RUN python3 -m venv /opt/venv \
 && pip install --no-compile --no-cache-dir --only-binary=:all: --find-links /setup \
        --require-hashes --requirement /setup/toolchain.lock \
 && sh /setup/stub-libcuda.sh /opt/cuda-stub \
 && ln -s /opt/venv/lib/python3*/site-packages/nvidia/cu13/bin /opt/cuda-bin \
 # A smoke test, which also leaves the bytecode that other users could not write.
 && python -c "import auditwheel.main, elftools.elf.elffile, invoke, pytest, tvm.tirx.script"

FROM python AS tools
COPY --from=install /opt /opt
ARG BASE
LABEL org.opencontainers.image.base.name=${BASE}
# Any user may run this image, one with no name or home too.
ENV LD_LIBRARY_PATH=/opt/cuda-stub HOME=/tmp USER=longattn LONGATTN_TOOLCHAIN=image \
    PYTHONUNBUFFERED=1
CMD ["bash"]

# An edit of the sources rebuilds this stage alone.
FROM tools
COPY . /opt/longattn/
RUN python -m compileall -q /opt/longattn \
 && chmod -R a+rX /opt/longattn \
 && chmod a+x /opt/longattn/docker/bin/* \
 && echo /opt/longattn >"$(python -c 'import site; print(site.getsitepackages()[0])')/longattn.pth"
ENV PATH=/opt/longattn/docker/bin:$PATH LONGATTN_WORKSPACE=.
WORKDIR /work

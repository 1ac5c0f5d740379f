# The test stage, which stands for a user's machine: torch and pytest. No TVM and no compiler.
# Each test run installs the wheel in a container of its own.
#
#   docker build -t longattn-test -f docker/test/Dockerfile .
ARG BASE=debian@sha256:90522eeb7e5923ee2b871c639059537b30521272f10ca86fdbbbb2b75a8c40cd

FROM ${BASE} AS python
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
ENV PATH=/opt/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin
ARG BASE
LABEL org.opencontainers.image.base.name=${BASE}

# In place of this stage, `scripts/dev` runs the script with the host's downloads mounted.
FROM python
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
COPY docker/test.txt docker/test/install.sh /opt/setup/
RUN sh /opt/setup/install.sh --requirement /opt/setup/test.txt

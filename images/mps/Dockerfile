# The MPS sidecar. It holds neither torch nor NVIDIA's programs: those come from the node.
# Build from the repository root: `make images`. BASE is any Debian image with Python 3.11.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS python
# An index's address may hold a password, and an argument would stay in the image. So addresses come as a secret, and
# SOURCES changes with them, which keeps a layer from other sources from being used again.
ARG SOURCES
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/venv

FROM python AS source
ARG PIP_CERT
RUN --mount=type=secret,id=pip,target=/opt/venv/pip.conf pip install hatchling==1.33.0
COPY pyproject.toml README.md /src/
COPY operator /src/operator
COPY trainer /src/trainer
RUN pip install --no-deps --no-build-isolation --prefix /install /src

FROM python
ARG PIP_CERT
COPY images/mps/requirements.txt /opt/requirements.txt
RUN --mount=type=secret,id=pip,target=/opt/venv/pip.conf pip install --requirement /opt/requirements.txt
# GKE mounts the driver under /usr/local/nvidia; the container toolkit needs the capabilities.
ENV HOME=/tmp USER=mpstrain PYTHONUNBUFFERED=1 \
    PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
ENTRYPOINT ["mpstrain"]
COPY --from=source /install /opt/venv

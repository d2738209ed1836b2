# The MPS sidecar. It holds neither torch nor NVIDIA's programs: those come from the node.
# Build from the repository root: `make images`. BASE is any Debian image with Python 3.11.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS python
ARG PIP_CERT PIP_INDEX_URL
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/venv

FROM python AS source
ARG PIP_CERT PIP_INDEX_URL
RUN pip install hatchling==1.33.0
COPY pyproject.toml README.md /src/
COPY operator /src/operator
COPY trainer /src/trainer
RUN pip install --no-deps --no-build-isolation --prefix /install /src

FROM python
ARG PIP_CERT PIP_INDEX_URL
COPY images/mps/requirements.txt /opt/requirements.txt
RUN pip install --requirement /opt/requirements.txt
# GKE mounts the driver under /usr/local/nvidia; the container toolkit needs the capabilities.
ENV HOME=/tmp USER=mpstrain PYTHONUNBUFFERED=1 \
    PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
ENTRYPOINT ["mpstrain"]
COPY --from=source /install /opt/venv

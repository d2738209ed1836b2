# The trainer, with all that the built-in tasks need to run with no network.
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
# torch.compile builds C++ and C at run time, and hashes its headers with openssl.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssl \
    && rm -rf /var/lib/apt/lists/*
# pip prefers a build such as 2.14.1+cu126 or +cpu to the plain release, which needs driver 580.
# For build.sh, TORCH_INDEX_URL names an index that has one, and PIP_FIND_LINKS names wheels, Warp's among them.
ARG PIP_CERT
COPY images/trainer/requirements.txt /opt/requirements.txt
# mjlab is here for its G1 model alone, and is never imported.
RUN --mount=type=secret,id=pip,target=/opt/venv/pip.conf pip install --requirement /opt/requirements.txt \
    && pip install --no-deps --no-compile mjlab==1.6.1
# GKE mounts the driver under /usr/local/nvidia; the container toolkit needs the capabilities.
# The operator moves the kernel caches to the run's volume.
# USER spares torch a look-up in /etc/passwd, which has no entry for the pod's UID.
ENV HOME=/tmp USER=mpstrain PYTHONUNBUFFERED=1 \
    PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TORCHINDUCTOR_CACHE_DIR=/tmp/cache/inductor TRITON_CACHE_DIR=/tmp/cache/triton \
    WARP_CACHE_PATH=/tmp/cache/warp CUDA_CACHE_PATH=/tmp/cache/cuda
USER 65532:65532
WORKDIR /tmp
ENTRYPOINT ["mpstrain"]
COPY --from=source /install /opt/venv

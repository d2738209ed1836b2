# The operator. It holds no torch.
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
COPY images/operator/requirements.txt /opt/requirements.txt
RUN pip install --requirement /opt/requirements.txt
ENV HOME=/tmp USER=mpstrain PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["mpstrain-operator"]
COPY --from=source /install /opt/venv

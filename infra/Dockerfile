# From the repository's root: docker build -f infra/Dockerfile --target cpu -t quantship:cpu .
# The targets are `service` (Prefect, MLflow and the coordinator), `cpu` and `cuda`.
ARG BASE=ubuntu:24.04

FROM ${BASE} AS service
# The folders are made here, since Docker's classic builder would create a WORKDIR for root.
# The compiler is kept in the image, since a recipe may name a fork of llama.cpp.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential ca-certificates git python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 quantship \
    && install --directory --owner quantship --group quantship /opt/quantship /opt/quantship/source /data /locks
USER 10001
ENV PATH=/opt/quantship/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    DO_NOT_TRACK=true \
    QUANTSHIP_HOME=/data \
    QUANTSHIP_LOCKS=/locks \
    QUANTSHIP_PORTABLE=1 \
    QUANTSHIP_TOOLCHAINS=/opt/quantship/toolchains
WORKDIR /opt/quantship/source
COPY --chown=10001 requirements.lock ./
RUN python3 -m venv /opt/quantship/venv && pip install --no-deps --requirement requirements.lock
COPY --chown=10001 . ./
RUN pip install --no-deps .
WORKDIR /data
VOLUME /data
# tini reaps the processes that a killed flow leaves behind.
ENTRYPOINT ["tini", "--"]
CMD ["prefect", "worker", "start", "--pool", "quantship"]

# One stage for both kinds of worker, since the classic builder builds every stage above its target.
FROM service AS worker
RUN if command -v nvcc; then backend=cuda; else backend=cpu; fi \
    && python /opt/quantship/source/infra/toolchains.py "$backend"

FROM worker AS cpu
CMD ["prefect", "worker", "start", "--pool", "quantship-cpu"]

# Add --build-arg BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04. The build takes nvcc from this devel image.
FROM worker AS cuda
RUN nvcc --version
CMD ["quantship", "doctor"]

# Three images: `service` (gateway, ingest, kv-index and the command line), `worker` (CPU) and `worker-cuda`.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS base
ENV PIP_CONSTRAINT=/etc/draftmesh/constraints.txt PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
COPY constraints.txt /etc/draftmesh/

FROM base AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends build-essential
RUN pip install cython setuptools
WORKDIR /source
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE ./
COPY src/draftmesh src/draftmesh
# The folders take the place of their links, which a Windows checkout lacks.
COPY services src/draftmesh/services
COPY shared src/draftmesh/shared
COPY cython_ext src/draftmesh/cython_ext
RUN pip wheel --no-build-isolation --no-deps --wheel-dir /wheel .

FROM base AS runtime
# A new named volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --user-group --home-dir /data --no-create-home draftmesh \
    && install -d -o draftmesh -g draftmesh /data /models
ENV DRAFTMESH_DATA_DIR=/data DRAFTMESH_LOG_FORMAT=json HF_HOME=/models
WORKDIR /data
ENTRYPOINT ["draftmesh"]

# torch comes before the wheel, so a change to the source does not download it again.
FROM runtime AS worker
# PyPI's torch brings several gigabytes of CUDA libraries.
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[worker]"
USER 10001:10001

FROM runtime AS worker-cuda
# Triton compiles its launchers at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
RUN pip install torch
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[worker]"
# GKE mounts the driver under /usr/local/nvidia, and does not tell the linker.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:$PATH
USER 10001:10001

FROM runtime AS service
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install /wheel/*.whl
USER 10001:10001

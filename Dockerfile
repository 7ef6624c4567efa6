# `service`, the default, runs every command, and so also workers on the CPU kernels.
# `worker` adds torch, for the generic path, and `worker-cuda` adds its CUDA build.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS base
ENV PIP_CONSTRAINT=/etc/draftmesh/constraints.txt PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
COPY constraints.txt /etc/draftmesh/

# The build cache goes by the content of what a stage copies. This stage extracts the inputs of the slow steps, so that
# they run again only when those change.
FROM base AS inputs
WORKDIR /inputs
COPY pyproject.toml ./
RUN python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*project["dependencies"], sep="\n", file=open("service.txt", "w")); \
print(*project["optional-dependencies"]["worker"], sep="\n", file=open("worker.txt", "w"))'
COPY cython_ext src/draftmesh/cython_ext
# Of the Python files, Cython needs only the markers of the packages.
RUN find src -regex '.*\.pyi?' -delete && find src/draftmesh -type d -exec touch {}/__init__.py \;

FROM base AS tools
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
RUN pip install cython setuptools
WORKDIR /source

FROM tools AS kernels
COPY setup.py ./
COPY --from=inputs /inputs/src src
RUN python setup.py build_ext --build-lib /compiled

# This stage has no setup.py, so it compiles nothing.
FROM tools AS wheel
COPY --from=kernels /compiled src
COPY pyproject.toml README.md LICENSE ./
COPY src/draftmesh src/draftmesh
# The folders take the place of their links, which a Windows checkout lacks.
COPY services src/draftmesh/services
COPY shared src/draftmesh/shared
COPY cython_ext src/draftmesh/cython_ext
RUN echo 'global-include *.so' > MANIFEST.in && pip wheel --no-build-isolation --no-deps --wheel-dir /wheel .

FROM base AS runtime
# Compose's health checks run curl.
RUN apt-get update && apt-get install -y --no-install-recommends curl && rm -r /var/lib/apt/lists/*
# A new named volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --user-group --home-dir /data --no-create-home draftmesh \
    && install -d -o draftmesh -g draftmesh /data /models
# The base image has no bytecode, and a container cannot write any, so every process would compile the standard library.
RUN python -m compileall -q -x '/(site-packages|lib2to3|test)/' "$(python -c 'import os; print(os.path.dirname(os.__file__))')"
COPY --from=inputs /inputs/service.txt /etc/draftmesh/
RUN pip install --requirement /etc/draftmesh/service.txt
ENV DRAFTMESH_DATA_DIR=/data DRAFTMESH_LOG_FORMAT=json HF_HOME=/models
WORKDIR /data
ENTRYPOINT ["draftmesh"]

FROM runtime AS worker
# PyPI's torch brings several gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY --from=inputs /inputs/worker.txt /etc/draftmesh/
RUN pip install --no-deps --index-url "$TORCH_INDEX" torch && pip install --requirement /etc/draftmesh/worker.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001:10001

FROM runtime AS worker-cuda
# Triton compiles its launchers at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*
COPY --from=inputs /inputs/worker.txt /etc/draftmesh/
RUN pip install --requirement /etc/draftmesh/worker.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
# GKE mounts the driver under /usr/local/nvidia, and does not tell the linker.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:$PATH
USER 10001:10001

FROM runtime AS service
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001:10001

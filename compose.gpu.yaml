# Gives the worker an NVIDIA GPU: `docker compose -f compose.yaml -f compose.gpu.yaml -f compose.override.yaml up`.
services:
  gateway:
    environment:
      # With -f, Compose reads compose.override.yaml only if it is named. A gateway that so lacks its keys must not start.
      DRAFTMESH_ALLOW_UNAUTHENTICATED: ${DRAFTMESH_ALLOW_UNAUTHENTICATED:-false}
  worker:
    # A name of its own, or Compose would reuse the CPU image.
    image: ${COMPOSE_PROJECT_NAME}-worker-cuda
    pull_policy: build
    build: {context: ., target: worker-cuda}
    environment:
      DRAFTMESH_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

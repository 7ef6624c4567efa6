# Gives the worker an NVIDIA GPU: `docker compose -f compose.yaml -f compose.gpu.yaml up`.
services:
  worker:
    # A name of its own, or Compose would reuse the CPU image.
    image: draftmesh-worker-cuda
    pull_policy: build
    build: {target: worker-cuda}
    environment:
      DRAFTMESH_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

# The target on an NVIDIA GPU, and the drafter still on the CPU. This has not run on a GPU.
#   docker compose -f compose.yaml -f deploy/compose.nvidia.yaml up --build
services:
  draft:
    image: ${COMPOSE_PROJECT_NAME}-service:cuda

  target:
    image: ${COMPOSE_PROJECT_NAME}-service:cuda
    build:
      args:
        TORCH_BUILD: cuda
        TORCH_INDEX_URL: ${CUDA_TORCH_INDEX_URL:-${TORCH_INDEX_URL:-}}
    environment:
      DRAFTWIRE_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

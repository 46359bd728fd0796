# The target on an NVIDIA GPU, and the drafter still on the CPU. This has not run on a GPU.
#   docker compose -f compose.yaml -f deploy/compose.nvidia.yaml up --build
services:
  target:
    build:
      args:
        TORCH_INDEX_URL: ${CUDA_TORCH_INDEX_URL:-} # not the drafter's, which may name a CPU build
    environment:
      DRAFTWIRE_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

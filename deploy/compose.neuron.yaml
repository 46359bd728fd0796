# The target on an AWS Neuron device, and the drafter still on the CPU.
# This has not run on Neuron: see docs/hardware.md.
#   NEURON_IMAGE=... docker compose -f compose.yaml -f deploy/compose.neuron.yaml up --build
services:
  target:
    image: ${COMPOSE_PROJECT_NAME}-service:neuron
    build:
      args:
        BASE_IMAGE: ${NEURON_IMAGE:?set it to AWS's pytorch-inference-neuronx image with torch 2.9}
        TORCH: torch==2.9.* # the image's own, which torch-neuronx is built against
        TORCH_INDEX_URL: ""
    environment:
      DRAFTWIRE_DEVICE: neuron
      DRAFTWIRE_TENSOR_PARALLEL_SIZE: ${NEURON_CORES:-2} # both cores of one chip
      DRAFTWIRE_TARGET_OVERRIDE_NEURON_CONFIG:
      DRAFTWIRE_TARGET_NEURON_AUX_LAYERS:
      DRAFTWIRE_MAX_SPECULATIVE_TOKENS:
      DRAFTWIRE_FUSED_DRAFT_MODEL:
      # In the volume, so that a new container compiles nothing. The work folder goes into the first.
      DRAFTWIRE_NEURON_CACHE_DIR: /models/neuron
      NEURON_COMPILE_CACHE_URL: /models/neuron-compiler
    devices:
      - ${NEURON_DEVICE:-/dev/neuron0}

  draft:
    build: # the CPU's image, since here the target builds Neuron's
      context: .
      target: service
      args: [BASE_IMAGE, TORCH_INDEX_URL]
    environment: &fusion
      DRAFTWIRE_FUSED_DRAFT_MODEL:

  orchestrator:
    environment: *fusion

# The target on an AWS Neuron device, and the drafter still on the CPU.
# This has not run on Neuron: see docs/hardware.md.
#   NEURON_IMAGE=... docker compose -f compose.yaml -f deploy/compose.neuron.yaml up --build
services:
  target:
    build:
      args:
        BASE_IMAGE: ${NEURON_IMAGE:?set it to AWS's pytorch-inference-neuronx image with torch 2.9}
        TORCH: torch==2.9.* # the image's own, which torch-neuronx is built against
        TORCH_INDEX_URL: ""
    environment:
      DRAFTWIRE_DEVICE: neuron
    devices:
      - ${NEURON_DEVICE:-/dev/neuron0}

# The three services on one host's CPU: docker compose up. docs/deployment.md has the settings and the overrides.
name: draftwire

x-program: &program
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s # longer than --drain-seconds
  healthcheck:
    test: [CMD, python, -m, draftwire.probe, "127.0.0.1:50059"]
    interval: 10s
    timeout: 10s
    start_period: 60m # the first start downloads the models

x-model-service: &model-service
  <<: *program
  build:
    context: .
    target: service
    args: [BASE_IMAGE, TORCH_INDEX_URL]
  volumes: ["models:/models"]
  secrets:
    # Compose refuses to start if a secret's variable is unset, so that secret is named only when there is a token.
    - source: hf_token${HF_TOKEN:+_from_environment}
      target: hf_token

x-model-environment: &model-environment
  DRAFTWIRE_HEALTH_LISTEN: 127.0.0.1:50059
  DRAFTWIRE_MAX_MODEL_LEN: ${DRAFTWIRE_MAX_MODEL_LEN:-}
  HF_TOKEN_PATH: /run/secrets/hf_token

services:
  orchestrator:
    <<: *program
    build:
      context: .
      target: orchestrator
      args: [BASE_IMAGE]
    command: [draftwire, serve]
    environment:
      # A service's name resolves to all its containers, so --scale needs no change here.
      DRAFTWIRE_TARGET: target:50051
      DRAFTWIRE_DRAFT: draft:50052
      DRAFTWIRE_LISTEN: 0.0.0.0:50050
      DRAFTWIRE_HTTP: 0.0.0.0:8000
      DRAFTWIRE_HEALTH_LISTEN: 127.0.0.1:50059
      DRAFTWIRE_API_KEY: ${DRAFTWIRE_API_KEY:-}
      # While the port is published on loopback alone, a request under a foreign name comes from a web page.
      DRAFTWIRE_ALLOWED_HOSTS: ${DRAFTWIRE_ALLOWED_HOSTS:-orchestrator ${PUBLISH_HOST:+*}}
      DRAFTWIRE_ALLOWED_ORIGINS: ${DRAFTWIRE_ALLOWED_ORIGINS:-}
      DRAFTWIRE_CACHE_SCOPE: ${DRAFTWIRE_CACHE_SCOPE:-}
    ports:
      - ${PUBLISH_HOST:-127.0.0.1}:${GRPC_PORT:-50050}:50050
      - ${PUBLISH_HOST:-127.0.0.1}:${HTTP_PORT:-8000}:8000

  target:
    <<: *model-service
    command: [draftwire-target, serve]
    stop_grace_period: 610s # a target waits longer for its streams
    environment:
      <<: *model-environment
      DRAFTWIRE_LISTEN: 0.0.0.0:50051
      DRAFTWIRE_MODEL: ${DRAFTWIRE_TARGET_MODEL:-}
      DRAFTWIRE_LORA: ${DRAFTWIRE_TARGET_LORA:-}
      DRAFTWIRE_QUANTIZATION: ${DRAFTWIRE_TARGET_QUANTIZATION:-}
      DRAFTWIRE_THREADS: ${DRAFTWIRE_TARGET_THREADS:-}
      DRAFTWIRE_KV_CACHE_MEMORY_BYTES: ${DRAFTWIRE_TARGET_KV_CACHE_MEMORY_BYTES:-}

  draft:
    <<: *model-service
    command: [draftwire-draft, serve]
    environment:
      <<: *model-environment
      DRAFTWIRE_LISTEN: 0.0.0.0:50052
      # The default draft model suits only the default target. auto is another's own MTP layer, or else suffix.
      DRAFTWIRE_MODEL: ${DRAFTWIRE_DRAFT_MODEL:-${DRAFTWIRE_TARGET_MODEL:+auto}}
      DRAFTWIRE_TARGET_MODEL: ${DRAFTWIRE_TARGET_MODEL:-}
      DRAFTWIRE_QUANTIZATION: ${DRAFTWIRE_DRAFT_QUANTIZATION:-}
      DRAFTWIRE_THREADS: ${DRAFTWIRE_DRAFT_THREADS:-}
      DRAFTWIRE_KV_CACHE_MEMORY_BYTES: ${DRAFTWIRE_DRAFT_KV_CACHE_MEMORY_BYTES:-}

volumes:
  models:

secrets:
  hf_token:
    file: ${HF_TOKEN_FILE:-./deploy/no-token}
  hf_token_from_environment:
    environment: HF_TOKEN

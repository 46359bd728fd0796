# The three programs on one host's CPU: docker compose up. docs/deployment.md has the settings and the overrides.
# Each container gets all of .env, and takes its own share of it as under `draftwire up`.
name: draftwire

x-program: &program
  pull_policy: never # the images are built here
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s # longer than --drain-seconds
  working_dir: /home/draftwire
  env_file:
    - path: ${COMPOSE_ENV_FILES:-.env}
      required: false
  healthcheck:
    test: [CMD, python, -m, draftwire.probe, "127.0.0.1:50059"]
    interval: 10s
    timeout: 10s
    start_period: 60m # the first start downloads the models

# In the working folder, so that models/x.gguf means here what it means in the checkout.
x-models-folder: &models-folder
  type: bind
  source: ${MODELS_DIR:-./models}
  target: /home/draftwire/models
  read_only: true
  bind: {create_host_path: false}

x-environment: &environment
  DRAFTWIRE_HEALTH_LISTEN: 127.0.0.1:50059
  # These reach those who need them as secret files, which `docker inspect` does not show.
  HF_TOKEN: ""
  HUGGING_FACE_HUB_TOKEN: ""
  PROMETHEUS_API_KEY: ""
  # The commonest settings are taken from the shell too. No flag has to be listed here to work from .env.
  DRAFTWIRE_TARGET_MODEL:
  DRAFTWIRE_DRAFT_MODEL:
  DRAFTWIRE_TARGET_LORA:
  DRAFTWIRE_MAX_MODEL_LEN:
  DRAFTWIRE_TARGET_QUANTIZATION:
  DRAFTWIRE_DRAFT_QUANTIZATION:
  DRAFTWIRE_TARGET_THREADS:
  DRAFTWIRE_DRAFT_THREADS:

x-model-service: &model-service
  <<: *program
  image: ${COMPOSE_PROJECT_NAME}-service:cpu
  volumes: ["models:/models", *models-folder]
  secrets:
    # Compose refuses to start if a secret's variable is unset, so that secret is named only when there is a token.
    - source: hf_token${HF_TOKEN:+_from_environment}
      target: hf_token

x-model-environment: &model-environment
  <<: *environment
  DRAFTWIRE_LINGER_SECONDS: ${DRAFTWIRE_LINGER_SECONDS:-30}
  HF_HOME: /models
  HF_TOKEN_PATH: /run/secrets/hf_token
  # In .env, these are the orchestrator's alone.
  DRAFTWIRE_API_KEY: ""
  DRAFTWIRE_SSL_CERTFILE: ""
  DRAFTWIRE_SSL_KEYFILE: ""
  DRAFTWIRE_SSL_CA_CERTS: ""

services:
  orchestrator:
    <<: *program
    image: ${COMPOSE_PROJECT_NAME}-orchestrator:cpu
    build:
      context: .
      target: orchestrator
      args: [BASE_IMAGE]
    command: [draftwire, up, --only, orchestrator]
    volumes: [*models-folder]
    environment:
      <<: *environment
      # A service's name resolves to all its containers, so --scale needs no change here.
      DRAFTWIRE_TARGET: target:50051
      DRAFTWIRE_DRAFT: draft:50052
      DRAFTWIRE_LISTEN: 0.0.0.0:50050
      DRAFTWIRE_HTTP: 0.0.0.0:8000
      DRAFTWIRE_API_KEY:
      # While the port is published on loopback alone, a request under a foreign name comes from a web page.
      DRAFTWIRE_ALLOWED_HOSTS: ${DRAFTWIRE_ALLOWED_HOSTS:-orchestrator ${PUBLISH_HOST:+*}}
    ports:
      - ${DRAFTWIRE_LISTEN:-${PUBLISH_HOST:-127.0.0.1}:${GRPC_PORT:-50050}}:50050
      - ${DRAFTWIRE_HTTP:-${PUBLISH_HOST:-127.0.0.1}:${HTTP_PORT:-8000}}:8000

  target:
    <<: *model-service
    build: # the drafter's image too
      context: .
      target: service
      args: [BASE_IMAGE, TORCH_INDEX_URL]
    command: [draftwire, up, --only, target]
    stop_grace_period: 610s # a target waits longer for its streams
    environment:
      <<: *model-environment
      DRAFTWIRE_LISTEN: 0.0.0.0:50051

  draft:
    <<: *model-service
    command: [draftwire, up, --only, draft]
    environment:
      <<: *model-environment
      DRAFTWIRE_LISTEN: 0.0.0.0:50052
      DRAFTWIRE_MODEL: "" # in .env, that is the target's

volumes:
  models:

secrets:
  hf_token:
    file: ${HF_TOKEN_FILE:-./deploy/no-token}
  hf_token_from_environment:
    environment: HF_TOKEN

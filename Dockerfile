# Two images:
#   --target orchestrator   the orchestrator, with no torch
#   --target service        the target and draft services, and every other command

# Debian or Ubuntu. Its own Python is used if it has one, which must be 3.11 or later.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS base
RUN if ! command -v python3; then \
      apt-get update && apt-get install -y --no-install-recommends ca-certificates python3 \
      && rm -rf /var/lib/apt/lists/*; \
    fi \
    && useradd --uid 10001 --user-group --create-home draftwire \
    && install -d -o draftwire -g draftwire /models
ENV PATH=/opt/draftwire/bin:$PATH PYTHONUNBUFFERED=1

FROM base AS tools
ENV PIP_NO_CACHE_DIR=1
# An accelerator's base image brings packages of its own, which the environment must see.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev python3-venv \
    && python3 -m venv --system-site-packages /opt/draftwire \
    && pip install 'pip>=25.1'
WORKDIR /src

FROM tools AS wheel
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM tools AS orchestrator-packages
COPY pyproject.toml .
RUN pip install --group orchestrator
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl

FROM tools AS service-packages
# A requirement such as torch==2.9.*, in place of the release in constraints.txt.
ARG TORCH=
# An index to take torch from. pip's default has the CUDA build, which also runs on a CPU but is several GB larger.
ARG TORCH_INDEX_URL=
COPY constraints.txt .
RUN pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} ${TORCH:---constraint constraints.txt torch}
COPY --from=wheel /wheel /wheel
# The kernels are optional in a pip install, but an image without them would be slow for no visible reason.
RUN pip install /wheel/*.whl && python -I -c 'import draftwire.engine.backends.cpu.kernels._native'

FROM base AS orchestrator
COPY --from=orchestrator-packages /opt/draftwire /opt/draftwire
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENTRYPOINT []
CMD ["draftwire", "serve"]

FROM base AS service
COPY --from=service-packages /opt/draftwire /opt/draftwire
# Triton comes with torch's GPU builds, and compiles a small C module when it first runs.
RUN if python -c 'import triton' 2>/dev/null; then \
      apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
      && rm -rf /var/lib/apt/lists/*; \
    fi
ENV HF_HOME=/models TRITON_CACHE_DIR=/models/triton
USER 10001:10001
ENTRYPOINT []
CMD ["draftwire-target", "serve"]

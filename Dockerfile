# Two images:
#   --target orchestrator   the orchestrator, with no torch
#   --target service        the target and draft services, and every other command
# Torch, the other dependencies and our code each have a layer, so that a new release ships only the last.

# Debian or Ubuntu. Its own Python is used if it has one, which must be 3.11 or later.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS base
RUN if ! command -v python3; then \
      apt-get update && apt-get install -y --no-install-recommends ca-certificates python3 \
      && rm -rf /var/lib/apt/lists/*; \
    fi \
    && useradd --uid 10001 --user-group --create-home draftwire \
    && install -d -o draftwire -g draftwire /models
ENV PATH=/opt/draftwire/bin:$PATH PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1

FROM base AS tools
# An accelerator's base image brings packages of its own, which the environment must see.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev python3-venv \
    && python3 -m venv --system-site-packages /opt/draftwire \
    && pip install 'pip>=25.1' 'setuptools>=77'
WORKDIR /src

# The lists alone, so that another change to pyproject.toml, such as the version, installs nothing again.
FROM tools AS requirements
COPY pyproject.toml .
RUN python -c 'import pathlib, tomllib; \
project = tomllib.loads(pathlib.Path("pyproject.toml").read_text()); \
pathlib.Path("service.txt").write_text("\n".join(project["project"]["dependencies"])); \
pathlib.Path("orchestrator.txt").write_text("\n".join(project["dependency-groups"]["orchestrator"]))'

# Apart from the Python code, so that a change to that compiles nothing.
FROM tools AS kernels
COPY setup.py .
COPY draftwire/engine/backends/cpu/kernels draftwire/engine/backends/cpu/kernels
RUN python setup.py build_ext --build-lib "/staged$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')"

FROM tools AS code
COPY . .
RUN rm setup.py && pip install --no-deps --no-build-isolation --root /staged .

FROM base AS environment
COPY --from=tools /opt/draftwire /opt/draftwire

FROM environment AS orchestrator
COPY --from=requirements /src/orchestrator.txt /opt/draftwire/
RUN pip install --requirement /opt/draftwire/orchestrator.txt
COPY --from=code /staged/opt/draftwire /opt/draftwire
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENTRYPOINT []
CMD ["draftwire", "serve"]

FROM environment AS service
# cpu, or cuda, which also runs on a CPU but is several GB larger.
ARG TORCH_BUILD=cpu
# An index to take torch from, in place of PyTorch's own for cpu and pip's default for cuda.
ARG TORCH_INDEX_URL=
# A requirement such as torch==2.9.*, in place of the release in constraints.txt.
ARG TORCH=
COPY constraints.txt /opt/draftwire/
# uv knows where torch's CPU builds are. A CPU index has no CUDA build. Torch's own test programs take 86 MB.
RUN torch=${TORCH:---constraint /opt/draftwire/constraints.txt torch} \
    && case "$TORCH_BUILD $TORCH_INDEX_URL" in \
      "cpu ") pip install --no-index $torch 2>/dev/null || { pip install uv \
        && uv pip install --python /opt/draftwire --no-cache --compile-bytecode --torch-backend cpu $torch \
        && pip uninstall --yes uv; } ;; \
      "cuda " | "cuda "*/cpu | "cuda "*/cpu/) pip install $torch ;; \
      "cpu "* | "cuda "*) pip install --index-url "$TORCH_INDEX_URL" $torch ;; \
      *) echo "TORCH_BUILD must be cpu or cuda, not $TORCH_BUILD" >&2; exit 1 ;; \
    esac \
    && rm -rf /opt/draftwire/lib/*/site-packages/torch/test
# Triton comes with torch's GPU builds, and compiles a small C module when it first runs.
RUN if python -c 'import triton' 2>/dev/null; then \
      apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
      && rm -rf /var/lib/apt/lists/*; \
    fi
COPY --from=requirements /src/service.txt /opt/draftwire/
RUN pip install --requirement /opt/draftwire/service.txt
COPY --from=kernels /staged/opt/draftwire /opt/draftwire
COPY --from=code /staged/opt/draftwire /opt/draftwire
# The kernels are optional in a pip install, but an image without them would be slow for no visible reason.
RUN python -I -c 'import draftwire.engine.backends.cpu.kernels._native'
ENV HF_HOME=/models TRITON_CACHE_DIR=/models/triton
USER 10001:10001
ENTRYPOINT []
CMD ["draftwire-target", "serve"]

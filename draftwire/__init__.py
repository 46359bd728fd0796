"""Draftwire: speculative decoding as gRPC services."""

import os

# gRPC's C core reads this as it loads. Its own log lines would repeat, less clearly, the errors that we report.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

"""These run on a GPU if there is one, and in Triton's interpreter under TRITON_INTERPRET=1: see `make test-triton`."""

from tests.support.triton_device import CAN_RUN

collect_ignore_glob = [] if CAN_RUN else ["*"]

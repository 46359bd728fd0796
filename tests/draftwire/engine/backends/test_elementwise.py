"""The native elementwise operations, whose tasks begin and end in the middle of rows."""

import pytest
import torch

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend


@pytest.mark.parametrize(("rows", "width"), [(2, 9001), (300, 37)])
def test_wide_rows_and_many_narrow_ones(rows, width):
    def function(ops, x, y):
        return [ops.concat(x, y), ops.columns(x, 3, width - 1), ops.add(x, y, 0.5), ops.scale(x, 3.0)]

    x, y = torch.randn(2, rows, width)
    actual = CpuBackend(torch.float32, threads=5).compile(function)(x, y)
    torch.testing.assert_close(actual, [torch.cat([x, y], 1), x[:, 3:-1], x + 0.5 * y, 3 * x], atol=0, rtol=0)

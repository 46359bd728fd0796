"""Every kernel compiles for a real GPU, uses its tensor cores, spills nothing and fits its shared memory."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[5] / "scripts" / "compile_kernels.py"


def test_hopper():
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, SCRIPT, "sm_90"], env=variables, capture_output=True, text=True)
    assert result.returncode == 0 and "wgmma" in result.stdout, result.stdout + result.stderr

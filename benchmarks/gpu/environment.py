"""Installs the project and the carried wheels over the machine's own packages, with no network."""

import importlib
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".venv-gpu"
PYTHON = str(FOLDER / "bin/python")

_WHEELS = ROOT / ".gpu-wheels"
_NEEDED = "orchestrator.server", "llguidance", "gguf", "proclimits", "xdist", "hypothesis"


def install() -> None:
    venv.create(FOLDER, symlinks=True, clear=True)
    # --system-site-packages would miss the machine's packages whenever they are in a virtual environment themselves.
    theirs = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    own = Path(sysconfig.get_path("purelib", "venv", {"base": str(FOLDER)}))
    (own / "machine.pth").write_text("".join(f"import site; site.addsitedir({folder!r})\n" for folder in theirs))
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile", "--quiet"
    wheels = sorted(_WHEELS.glob("*.whl"))
    subprocess.run([PYTHON, "-m", "pip", "install", *offline, *wheels, "--editable", ROOT], check=True)
    sys.exit(subprocess.run([PYTHON, "-m", __spec__.name, "describe"]).returncode)


def describe() -> None:
    """In the new environment."""
    try:
        torch, triton, transformers, *_ = map(importlib.import_module, ("torch", "triton", "transformers", *_NEEDED))
    except ImportError as error:
        remedy = "Run `make dev` here, or add it to benchmarks/gpu/wheels.txt and carry what `make gpu-wheels` fetches."
        sys.exit(f"{error}. {remedy}")
    versions = [f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers)]
    print(f"Python {sys.version.split()[0]}, {', '.join(versions)}.")
    if triton.knobs.runtime.interpret:
        print("**A rehearsal in Triton's interpreter, on tiny models. No time below says anything about a GPU.**")
    elif torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties()
        print(f"{torch.cuda.device_count()} of {gpu.name}, with {gpu.total_memory / 2**30:.0f} GiB.")
    else:
        sys.exit("There is no GPU that torch can use. TRITON_INTERPRET=1 rehearses without one.")


if __name__ == "__main__":
    {"install": install, "describe": describe}[sys.argv[1]]()

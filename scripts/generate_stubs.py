"""Write the typed gRPC stubs in draftwire/v1 from protos/. With --check, fail if that would change them."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STUBS = Path("draftwire/v1")


def generate(output: Path) -> None:
    protos = sorted(str(path) for path in (ROOT / "protos" / STUBS).glob("*.proto"))
    outputs = [f"--{plugin}_out={output}" for plugin in ("python", "grpc_python", "mypy", "mypy_grpc")]
    # protoc looks for mypy-protobuf's plugins on the path.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *outputs, *protos]
    subprocess.run(command, check=True, env={**os.environ, "PATH": path})
    for serviceless in (output / STUBS).glob("common_pb2_grpc.*"):
        serviceless.unlink()


def contents(root: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (root / STUBS).glob("*_pb2*")}


def main() -> None:
    if "--check" not in sys.argv:
        generate(ROOT)
        return
    with tempfile.TemporaryDirectory() as fresh:
        generate(Path(fresh))
        if contents(Path(fresh)) != contents(ROOT):
            sys.exit(f"{STUBS} does not match protos/: run `make stubs`")


if __name__ == "__main__":
    main()

import shutil
import subprocess

import pytest

from tests.deploy.compose import ROOT


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """Two authorities, made as docs/deployment.md says. Nobody trusts the one in `strangers`."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    folder = tmp_path_factory.mktemp("certificates")
    for authority, names in {
        "ours": ["orchestrator,127.0.0.1", "target,127.0.0.1", "draft,127.0.0.1", "client"],
        "strangers": ["client"],
    }.items():
        script = ROOT / "deploy/make-certificates.sh"
        subprocess.run([script, folder / authority, *names], check=True, capture_output=True)
    return folder

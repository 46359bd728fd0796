import pytest

from tests.support.brake import Brake


@pytest.fixture
def brake(tmp_path, monkeypatch):
    """Holds every sequence on its target at 24 tokens, until it is released."""
    brake = Brake(tmp_path / "brake")
    brake.fit(monkeypatch.setattr)
    brake.stop_at(24)
    yield brake
    brake.release()

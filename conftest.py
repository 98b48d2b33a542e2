import os
from unittest import mock

import hypothesis
import pytest

from chat_server import ChatServer
from lab import Lab
from stand_in_installation import StandInInstallation

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # Torch's threads slow each other down badly when cores are shared.
    os.environ["OMP_NUM_THREADS"] = "1"
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither is left to run alone at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_packaging.py", "test_real_server.py"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test works in its own folder, and sees no settings or keys of whoever runs it."""
    path = tmp_path / "my café"
    path.mkdir()
    monkeypatch.chdir(path)
    own = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(("TRAINWRIGHT_", "OPENAI_", "OPENROUTER_", "RUNPOD_", "RAY_", "TINKER_", "WANDB_"))
    }
    own |= {"TINKER_TELEMETRY": "0", "TINKER_BASE_URL": "http://127.0.0.1:9"}
    with mock.patch.dict(os.environ, own, clear=True):
        yield path


@pytest.fixture
def lab(folder, monkeypatch, capsys):
    lab = Lab(folder, monkeypatch, capsys)
    yield lab
    lab.close()


@pytest.fixture
def prime_rl(tmp_path, monkeypatch):
    """Make this machine appear to have two GPUs, with prime-rl and vLLM installed."""
    return StandInInstallation(tmp_path / "prime-rl", monkeypatch)


@pytest.fixture
def server():
    """Run a fake chat completions endpoint on loopback."""
    with ChatServer() as server:
        yield server


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    from toy_models import make_toy

    return make_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def toy_agent(tmp_path_factory):
    from toy_agent import make_agent

    return make_agent(tmp_path_factory.mktemp("agent"))

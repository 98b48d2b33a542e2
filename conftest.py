"""The fixtures and settings that the tests of every package share."""

import os
import socket
from unittest import mock

import hypothesis
import pytest

from chat_server import ChatServer
from gpu_report import write_gpu_report
from lab import Lab
from stand_in_installation import StandInInstallation

PRIVATE_VARIABLE_PREFIXES = ("TRAINWRIGHT_", "OPENAI_", "OPENROUTER_", "RUNPOD_", "RAY_", "TINKER_", "WANDB_")
SLOWEST_FILES = ("test_packaging.py", "test_real_server.py")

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
    """Run the slowest files first, so that a parallel run does not end with one of them running alone."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


def pytest_terminal_summary(terminalreporter, config):
    if config.option.markexpr == "gpu":
        outcomes = ("passed", "failed", "error", "skipped")
        reports = [report for outcome in outcomes for report in terminalreporter.stats.get(outcome, ())]
        terminalreporter.write_line(f"The report is in {write_gpu_report(reports, config.rootpath)}")


@pytest.fixture(scope="session")
def unreachable_url():
    """Reserve a loopback port without listening on it, and return a URL that therefore reaches no server."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, unreachable_url):
    """Run each test in a folder of its own, without the settings and API keys of the person who runs it."""
    path = tmp_path / "my café"  # The space and the accent reveal mistakes in quoting and encoding.
    path.mkdir()
    monkeypatch.chdir(path)
    variables = {name: value for name, value in os.environ.items() if not name.startswith(PRIVATE_VARIABLE_PREFIXES)}
    variables |= {"TINKER_TELEMETRY": "0", "TINKER_BASE_URL": unreachable_url}  # No test may reach hosted Tinker.
    with mock.patch.dict(os.environ, variables, clear=True):
        yield path


@pytest.fixture
def lab(folder, monkeypatch, capsys):
    """Set up the test's folder as a project that uses the stand-in trainer and evaluator."""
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
    """Build a tiny model for the real inner trainer and evaluator."""
    from toy_models import make_toy  # This imports torch, which most tests do not need.

    return make_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def toy_agent(tmp_path_factory):
    """Build a tiny model that can act as the agent."""
    from toy_agent import make_agent

    return make_agent(tmp_path_factory.mktemp("agent"))

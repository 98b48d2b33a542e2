"""Provider `mock`: the real pool and ladder on a simulated cloud. Nothing is trained."""

from trainwright import Register, hookimpl
from trainwright_fleet import Fleet, PodBackend
from trainwright_mock.cloud import MockCloud
from trainwright_mock.config import MockConfig
from trainwright_mock.simulation import simulate


class MockProvider(Fleet):
    name = "mock"
    simulated = True
    Config = MockConfig

    def backend(self) -> PodBackend:
        return MockCloud(self.config, self.folder)


@hookimpl
def register_providers(register: Register) -> None:
    register(MockProvider)


@hookimpl
def register_commands(register: Register) -> None:
    register(simulate)

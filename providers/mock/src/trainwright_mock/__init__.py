"""Provider `mock`: the real pool and ladder on a simulated cloud. Nothing is trained."""

from trainwright import Register, hookimpl
from trainwright_fleet import Fleet, PodBackend
from trainwright_mock.cloud import MockCloud
from trainwright_mock.config import MockConfig


class MockProvider(Fleet):
    name = "mock"
    simulated = True
    Config = MockConfig

    def backend(self) -> PodBackend:
        return MockCloud(self.config, self.folder)


@hookimpl
def register_providers(register: Register) -> None:
    register(MockProvider)

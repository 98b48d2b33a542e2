"""Provider `runpod`: a warm pool of pods that are rented from Runpod."""

from trainwright import Register, hookimpl
from trainwright_fleet import Fleet, PodBackend
from trainwright_runpod.config import RunpodConfig


class RunpodProvider(Fleet):
    name = "runpod"
    Config = RunpodConfig

    def backend(self) -> PodBackend:
        if self.config.api == "sdk":
            from trainwright_runpod.sdk import SdkBackend

            return SdkBackend(self.config, self.folder)
        from trainwright_runpod.rest import RestBackend

        return RestBackend(self.config, self.folder)


@hookimpl
def register_providers(register: Register) -> None:
    register(RunpodProvider)

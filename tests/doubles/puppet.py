"""A provider whose jobs end when a test lets them. A job scores by its learning rate, on the mock's law."""

import trainwright as tw
from trainwright_mock.learning import scores


class Puppet:
    """Pass it to `tw.Registry`. `holds` and `breaks` are given the nth job's number and its bundle."""

    def __init__(self):
        self.started, self.cancelled, self.collected = {}, [], []
        self.holds = self.breaks = lambda number, bundle: False

    @tw.hookimpl
    def register_providers(self, register):
        puppet = self

        class Provider(tw.Provider):
            name = "puppet"
            simulated = True

            def capacity(self):
                return 200

            async def start(self, bundle, key):
                if bundle.job:
                    puppet.started.setdefault(key[:32], bundle)
                return {"key": key[:32], "scores": scores(bundle)}

            async def poll(self, handle):
                return tw.Progress(stage="training") if puppet._says(puppet.holds, handle) else None

            async def collect(self, handle, folder):
                if puppet._says(puppet.breaks, handle):
                    raise tw.InfrastructureFault("the pod was lost")
                puppet.collected.append(handle["key"])
                return tw.Result(scores=handle["scores"])

            async def cancel(self, handle):
                if puppet._says(puppet.holds, handle):
                    puppet.cancelled.append(handle["key"])

            async def recover(self):
                return {}

        register(Provider)

    def _says(self, rule, handle):
        key = handle["key"]
        return key in self.started and rule(list(self.started).index(key), self.started[key])

"""A provider whose jobs finish when a test lets them.

Scores come from the mock provider's model of learning, so a job's score depends on its learning rate.
"""

import trainwright as tw
from trainwright_mock.learning import scores

REQUEST_KEY_LENGTH = 32
"""A job is identified by this many characters of its key. The key ends in an attempt number, which a retry changes."""


def never(number, bundle):
    return False


class ControlledJobs:
    """A plugin that registers the provider and records what happens to its jobs. Pass it to `tw.Registry`.

    A test may replace two predicates. Each is given a job's number in starting order, from 0, and the job's bundle.
    A job keeps running while `holds` is true, and ends in an infrastructure fault if `breaks` is true.

    `started` maps each job's key to its bundle. `cancelled` and `collected` list keys.
    """

    provider_name = "controlled"

    def __init__(self):
        self.started = {}
        self.cancelled = []
        self.collected = []
        self.holds = never
        self.breaks = never

    def matches(self, predicate, key):
        """Apply a predicate to the job with this key. Baselines are not jobs, so they never match."""
        if key not in self.started:
            return False
        number = list(self.started).index(key)
        return predicate(number, self.started[key])

    @tw.hookimpl
    def register_providers(self, register):
        jobs = self

        class ControlledProvider(tw.Provider):
            name = jobs.provider_name
            simulated = True

            def capacity(self):
                return 200

            async def start(self, bundle, key):
                request_key = key[:REQUEST_KEY_LENGTH]
                if bundle.job:
                    jobs.started.setdefault(request_key, bundle)
                return {"key": request_key, "scores": scores(bundle)}

            async def poll(self, handle):
                if jobs.matches(jobs.holds, handle["key"]):
                    return tw.Progress(stage="training")
                return None

            async def collect(self, handle, folder):
                if jobs.matches(jobs.breaks, handle["key"]):
                    raise tw.InfrastructureFault("the pod was lost")
                jobs.collected.append(handle["key"])
                return tw.Result(scores=handle["scores"])

            async def cancel(self, handle):
                if jobs.matches(jobs.holds, handle["key"]):
                    jobs.cancelled.append(handle["key"])

            async def recover(self):
                return {}

        register(ControlledProvider)

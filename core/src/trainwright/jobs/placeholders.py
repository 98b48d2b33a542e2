"""Stand-ins for the default trainer and evaluator, for a simulated provider on a machine that does not have them.

A simulated provider never trains or evaluates, so validation and the keys of requests are all that need these classes.
"""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

from trainwright import defaults
from trainwright.errors import InfrastructureFault
from trainwright.jobs.evaluation import Evaluator, Serving
from trainwright.jobs.released_options import released_options
from trainwright.jobs.settings import GrpoStage, SftStage
from trainwright.jobs.trainer import InnerTrainer
from trainwright.jobs.training import Training
from trainwright.tasks.task import GRPO, SFT, Limits, Model


class PlaceholderTrainer(InnerTrainer):
    """Accepts several stages, both standard methods and all standard options."""

    name = defaults.INNER_TRAINER
    methods = {SFT: SftStage, GRPO: GrpoStage}
    max_stages = 8
    honours = dict.fromkeys(released_options(Limits()))

    def set_up(self) -> str:
        return "is not installed, and a simulation does not need it"

    def prepare(self, model: Model) -> None:
        raise InfrastructureFault(f"the {self.name} trainer is not installed, so jobs can only be simulated")

    async def train(self, training: Training, adapter: Path) -> None:
        self.prepare(training.model)


class PlaceholderEvaluator(Evaluator):
    """Has only a name."""

    name = defaults.EVALUATOR

    def set_up(self) -> str:
        return "is not installed, and a simulation does not need it"

    def serve(self, model: Model, adapter: Path | None, limits: Limits) -> AbstractAsyncContextManager[Serving]:
        raise InfrastructureFault(f"the {self.name} evaluator is not installed, so scores can only be simulated")

"""Scores the untrained models once, and freezes those scores as the baselines that every uplift is measured from."""

import asyncio
from dataclasses import dataclass, field

from trainwright.config.schema import BudgetSettings
from trainwright.errors import InfrastructureFault, OverBudget
from trainwright.jobs.requests import EvalRequest
from trainwright.jobs.result import Progress
from trainwright.log import get_logger
from trainwright.records.episode import Baseline
from trainwright.scheduler.baseline_warnings import warn_about
from trainwright.scheduler.client import JobClient, OnProgress
from trainwright.scheduler.revisions import check_once, pin_revision
from trainwright.store.ledger import Payer
from trainwright.tasks.family import Split
from trainwright.tasks.loading import family_of
from trainwright.tasks.task import Model, Task

log = get_logger("baselines")


@dataclass
class BaselineClient:
    """Gives the baselines of tasks on one split."""

    jobs: JobClient
    split: Split
    budget: BudgetSettings
    _requests: dict[str, EvalRequest] = field(default_factory=dict)
    _checking: asyncio.Lock = field(default_factory=asyncio.Lock)
    _warned_about: set[str] = field(default_factory=set)

    async def get(self, task: Task, on_progress: OnProgress) -> tuple[Baseline, ...]:
        """Return the baseline of every model that a task allows, and first freeze those that are missing.

        Raises InfrastructureFault or OverBudget if a model cannot be scored.
        """
        baselines = []
        for model in task.models:
            request = await self._request(task, model)
            frozen = self.jobs.home.baselines.get(request.baseline_key)
            baselines.append(frozen or await self._freeze(request, on_progress))
        for baseline in baselines:
            if baseline.warning and baseline.key not in self._warned_about:
                self._warned_about.add(baseline.key)
                log.warning(f"the baseline of {baseline.model.name} looks broken", cause=baseline.warning)
        return tuple(baselines)

    async def are_frozen(self, task: Task) -> bool:
        requests = [await self._request(task, model) for model in task.models]
        return all(self.jobs.home.baselines.get(request.baseline_key) for request in requests)

    async def pinned(self, model: Model) -> Model:
        """Return the model as this home scores it. Raises ConfigError if the model cannot be scored correctly."""
        if self.jobs.provider.simulated:
            return model.model_copy(update={"revision": "simulated"})
        async with self._checking:  # Episodes that start together must not each load the model.
            model = await pin_revision(self.jobs.home, model)
            return await check_once(self.jobs.home, model, self.jobs.evaluator, self.jobs.registry)

    async def _request(self, task: Task, model: Model) -> EvalRequest:
        model = await self.pinned(model)
        name = task.model_dump_json() + model.model_dump_json()
        if name not in self._requests:
            self._requests[name] = await self.jobs.eval_request(task, model, self.split)
        return self._requests[name]

    async def _freeze(self, request: EvalRequest, on_progress: OnProgress) -> Baseline:
        short_name = request.model.name.rpartition("/")[2]

        def report(progress: Progress) -> None:
            on_progress(progress.model_copy(update={"stage": f"baseline of {short_name}: {progress.stage}"}))

        with self.jobs.requester(Payer(budget=self.budget), report) as requester:
            outcome = await self.jobs.evaluate(requester, request)
        result = outcome.result
        if result.fault:
            error = OverBudget if result.fault.kind == "over_budget" else InfrastructureFault
            raise error(f"no baseline for {request.model.name}: {result.fault.message}")
        baseline = Baseline(
            key=request.baseline_key,
            model=request.model,
            task=request.task.name,
            evaluator=self.jobs.evaluator.identity(),
            scores=result.scores or (),
            hardware=result.hardware,
            simulated=result.simulated,
            warning=warn_about(outcome.folder, request.task, family_of(request.task, self.jobs.registry)),
        )
        self.jobs.home.baselines.freeze(baseline)
        return baseline

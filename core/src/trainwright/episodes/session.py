"""One episode, from top to bottom.

1. `start` freezes the baselines, which are the scores of the untrained models, and sets up a workspace.
2. The agent reads `instructions` and uses `call` to edit the workspace, to run experiments if the task allows them,
   and to submit a job. A submission is validated in the sandbox, and a refused one costs one of a few attempts.
3. `finish` has the job trained. The weights are stored in the home, and then scored on items that the agent never saw.
4. The reward is computed from the record, and plugins are told that the episode has ended.

The record is saved after every change, and every request is stored under a key, so an interrupted episode can be
resumed without paying for anything twice. The session does not care who the agent is: the chat loop, an external
program, `submit` and any code that calls `Engine.open_episode` are all its clients.
"""

import asyncio
import functools
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from trainwright.config.schema import Settings
from trainwright.disk import link_tree, write_atomically
from trainwright.episodes.agent_tools import FILE_TOOLS, AgentTools, tools_for
from trainwright.episodes.experiments import ExperimentResult
from trainwright.episodes.services import Services
from trainwright.episodes.workspace import INSTRUCTIONS, Workspace
from trainwright.errors import InfrastructureFault, OverBudget, TrainwrightError
from trainwright.jobs.folder import LOG, METRICS
from trainwright.jobs.job import Job
from trainwright.jobs.problem import Verdict
from trainwright.jobs.recipe import Recipe
from trainwright.jobs.result import Progress, Result
from trainwright.log import get_logger, redact
from trainwright.records.episode import Baseline, Episode, Experiment, Status
from trainwright.rollout.tools import Tool
from trainwright.scheduler.outcome import Outcome
from trainwright.store.ledger import Payer
from trainwright.tasks.family import Split
from trainwright.tasks.loading import family_of

_STATUS_BY_FAULT: dict[str, Status] = {
    "job": "job_failed",
    "episode_budget": "job_failed",
    "over_budget": "over_budget",
    "infrastructure": "infra_failed",
}

TIME_LIMIT = "time_limit"
"""The stop reason of an agent that has used up `episode.max_seconds`."""

log = get_logger("episode")


class EpisodeSession:
    """An episode that is under way. Get one from `Engine.open_episode`.

    Leaving its `async with` block finishes the episode. If the block raises, the record says why the episode stopped.
    """

    def __init__(self, record: Episode, _services: Services) -> None:
        self.record = record
        """The episode's record so far."""
        self.instructions = ""
        """What the agent is told about its task."""
        self.progress: Progress | None = None
        """The latest progress of the episode's baselines and jobs."""
        self._services = _services
        self._family = family_of(record.task, _services.registry)
        self._folder = Path(record.path)
        self._agent_tools: AgentTools | None = None
        self._freezing: asyncio.Task[None] | None = None
        """Freezes the baselines of a detached agent, which does not wait for them."""
        self._ended = False

    async def __aenter__(self) -> Self:
        self.update(status="unfinished", error=None)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            await self.finish()
        elif not self._ended:
            await self._stop_after(error)

    # Step 1: baselines and workspace.

    async def start(self) -> None:
        """Prepare the agent's work. `Engine.open_episode` has called this already."""
        services, task, agent = self._services, self.record.task, self.record.agent
        files = services.first_files(task, starter=services.starts_from_starter(agent))
        workspace = Workspace(files, self._folder / "workspace", self._family.data())
        job_files = {name: text for name, text in files.items() if name != INSTRUCTIONS}
        write_atomically(self._folder / "first_files.json", json.dumps(job_files))  # The viewer shows the changes.

        # The baselines come before the agent, so that a model that cannot be scored is found before money is spent.
        if agent.detached:  # This agent is running already, and its calls may time out.
            self._freezing = asyncio.create_task(self._freeze_baselines())
        else:
            await self._freeze_baselines()
        self.instructions = await services.first_prompt(task, agent, files, self.report_progress)
        validate = functools.partial(services.validator.validate, task)
        max_attempts = services.settings.episode.max_attempts
        self._agent_tools = tools_for(
            self._family, task, agent, workspace, validate, max_attempts, self._run_experiment
        )

    async def start_with_verdict(self, files: Mapping[str, str], verdict: Verdict) -> None:
        """Start an episode without an agent, whose only attempt is these files with this result of validation."""
        Workspace(files, self._folder / "workspace")
        self.update(submissions=(verdict.problems,), stop_reason="submitted")
        if verdict.job:
            await self._freeze_baselines()
            await self._save_job(verdict.job)

    async def _freeze_baselines(self) -> None:
        self.update(baselines=await self._services.baselines.get(self.record.task, self.report_progress))

    # Step 2: the agent's work.

    @property
    def tools(self) -> tuple[Tool, ...]:
        """The tools that the agent can call."""
        return self._agent_tools.tools if self._agent_tools else ()

    @property
    def stop_reason(self) -> str | None:
        """None while the agent may go on. Then "submitted", or "max_attempts" if every submission was refused."""
        return self._agent_tools.stop_reason if self._agent_tools else self.record.stop_reason

    async def call(self, name: str, arguments: Mapping[str, Any] | None = None) -> str:
        """Run one of the `tools` and return its reply. After a mistake, the reply starts with "error:".

        Raises TrainwrightError if the episode has finished.
        """
        tools = self._agent_tools
        if tools is None or self._ended:
            raise TrainwrightError(f"{self.record.id} takes no more tool calls")
        if self._freezing and name not in FILE_TOOLS:
            await asyncio.shield(self._freezing)
        tools.baselines = self.record.baselines
        reply = await tools.call(name, arguments or {})
        if tools.job and not self.record.passed:  # The job is on disk before the agent hears that it was accepted.
            self.update(stop_reason=tools.stop_reason)
            await self._save_submissions(tools)
        return reply

    async def _run_experiment(self, number: int, job: Job) -> ExperimentResult:
        """Train a job that the agent wants to try, and score it on the dev split, which the agent may see."""
        folder = self._experiment_folder(number)
        experiment = Experiment(number=number, job_hash=job.hash, settings=job.settings)
        # A resumed episode repeats its experiments, and keeps their files.
        if not any((earlier.number, earlier.job_hash) == (number, job.hash) for earlier in self.record.experiments):
            shutil.rmtree(folder, ignore_errors=True)
            for name in job.files.keys() - self._family.data().keys():
                write_atomically(folder / "workspace" / name, job.files[name])
            self._save_experiment(experiment)

        def report_progress(progress: Progress) -> None:
            self.report_progress(progress.model_copy(update={"stage": f"experiment {number}: {progress.stage}"}))

        training, result = await self._train_and_evaluate(await self._recipe(job), "dev", folder, report_progress)
        outcome = {"key": training.key, "result": result, "cached": training.cached}
        self._save_experiment(experiment.model_copy(update=outcome))
        return ExperimentResult.read(result, folder)

    def _experiment_folder(self, number: int) -> Path:
        return self._folder / "experiments" / str(number)

    def _save_experiment(self, experiment: Experiment) -> None:
        by_number = {other.number: other for other in (*self.record.experiments, experiment)}
        self.update(experiments=tuple(by_number[number] for number in sorted(by_number)))

    # Step 3: training and evaluation.

    async def finish(self) -> Episode:
        """End the agent's work, train and score its job, and return the final record. Further calls only return it.

        A failed machine or a reached cap raises nothing here. The record then has no reward, and says why.
        """
        if self._ended:
            return self.record
        try:
            await self._end_agent_work(submit_best=self._services.settings.episode.submit_best)
            status = await self._score_submission()
        except BaseException as error:
            await self._stop_after(error)
            if not isinstance(error, InfrastructureFault | OverBudget):
                raise
        else:
            self._end(status)
        return self.record

    async def _end_agent_work(self, *, submit_best: bool) -> None:
        """Cancel the experiments that are still running, and record what the agent submitted."""
        tools, self._agent_tools = self._agent_tools, None
        if tools is None:
            return
        self.update(stop_reason=self.record.stop_reason or tools.stop_reason)
        try:
            if self._freezing:
                self._freezing.cancel()
                await asyncio.gather(self._freezing, return_exceptions=True)
            await tools.finish(submit_best=submit_best, wait=self.record.stop_reason != TIME_LIMIT)
        finally:
            await self._save_submissions(tools)

    async def _save_submissions(self, tools: AgentTools) -> None:
        self.update(submissions=tuple(tools.submissions), chosen=tools.chosen)
        if tools.job and not self.record.passed:
            await self._save_job(tools.job)

    async def _save_job(self, job: Job) -> None:
        """Store the submitted job. From here on, the episode can be finished without its agent."""
        self._services.home.episodes.save_recipe(self.record, await self._recipe(job))
        self.update(settings=job.settings, job_hash=job.hash)

    async def _score_submission(self) -> Status:
        if not self.record.passed:
            self._raise_if_infrastructure_failed()
            return "invalid" if self.record.attempts else "no_submission"

        chosen = self.record.experiments[self.record.chosen - 1] if self.record.chosen else None
        if chosen and chosen.result and chosen.result.fault:  # The agent submitted an experiment that had failed.
            result, cached = chosen.result, chosen.cached
            link_tree(self._experiment_folder(chosen.number), self._folder, LOG)
            link_tree(self._experiment_folder(chosen.number), self._folder, METRICS)
        else:  # A submitted experiment makes the same train request again, so only its evaluation is new.
            recipe, split = self._services.home.episodes.recipe(self.record), self.record.split
            training, result = await self._train_and_evaluate(recipe, split, self._folder, self.report_progress)
            cached = training.cached
        self.update(result=result, cached=cached, error=result.fault.message if result.fault else None)
        return _STATUS_BY_FAULT[result.fault.kind] if result.fault else "completed"

    async def _recipe(self, job: Job) -> Recipe:
        model = self._baseline_of(job).model  # This has the baseline's revision, so both start from the same weights.
        return await self._services.jobs.recipe(self.record.task, job, model, self.record.seed)

    async def _train_and_evaluate(
        self, recipe: Recipe, split: Split, folder: Path, on_progress: Callable[[Progress], None]
    ) -> tuple[Outcome, Result]:
        """Make a train request and an eval request, put their files in `folder`, and return the combined result."""
        jobs, task = self._services.jobs, self.record.task
        eval_request = await jobs.eval_request(task, recipe.model, split)
        if split != "dev" and eval_request.baseline_key != self._baseline_of(recipe.job).key:
            raise InfrastructureFault(f"{task.family} does not give the same items and example each time")

        stays_queued = self.record.agent.detached and split != "dev"
        with jobs.requester(self.payer, on_progress, stays_queued=stays_queued) as requester:
            return await jobs.train_and_evaluate(requester, recipe, eval_request, folder)

    def _baseline_of(self, job: Job) -> Baseline:
        return next(baseline for baseline in self.record.baselines if baseline.model.name == job.settings.base_model)

    def _raise_if_infrastructure_failed(self) -> None:
        """Keep an agent from being blamed for submitting nothing after a machine or a cap cost it an experiment."""
        for experiment in self.record.experiments:
            fault = experiment.result.fault if experiment.result else None
            if fault and not fault.is_the_agents:
                raise OverBudget(fault.message) if fault.kind == "over_budget" else InfrastructureFault(fault.message)

    # Step 4: the reward.

    def _end(self, status: Status) -> None:
        self._ended = True
        self.update(status=status)  # The status is saved first, so that a reward term that raises loses nothing.
        self.record = self._services.reward.apply(self.record)
        self.update()
        log.info("episode_ended", episode=self.record.id, status=status, reward=self.record.reward)
        self._services.registry.notify("on_episode_end", episode=self.record)

    async def _stop_after(self, error: BaseException) -> None:
        """Record why the episode cannot go on. It gets no reward, and can be resumed later."""
        self._ended = True
        await self._end_agent_work(submit_best=False)
        if isinstance(error, InfrastructureFault | OverBudget):
            self.update(error=redact(str(error)))
            self._end("over_budget" if isinstance(error, OverBudget) else "infra_failed")
        else:
            self.update(error="interrupted" if isinstance(error, asyncio.CancelledError) else redact(repr(error)))

    # What every step uses.

    @property
    def settings(self) -> Settings:
        """The settings under which the episode is played."""
        return self._services.settings

    @property
    def payer(self) -> Payer:
        """Who the episode's costs are booked to."""
        record = self.record
        return Payer(episode=record.id, run=record.run, step=record.step, budget=self._services.settings.budget)

    def report_progress(self, progress: Progress) -> None:
        """Pass the episode's progress to the engine's `on_progress`."""
        if progress.stage != "agent":
            self.progress = progress
        self._services.on_progress(self.record.id, progress)

    def update(self, **fields: Any) -> None:
        """Change fields of the record and save it. A client may set `turns`, `stop_reason` and the token counts."""
        home = self._services.home
        costs = {"cost_usd": home.ledger.episode_usd(self.record.id)}
        if self.record.simulated:
            costs["simulated_usd"] = home.ledger.episode_simulated_usd(self.record.id)
        self.record = self.record.model_copy(update=fields | costs)
        home.episodes.save(self.record)

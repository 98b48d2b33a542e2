"""One episode, from top to bottom."""

import asyncio
import functools
import json
import shutil
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwright.disk import link_tree, read_lines, write_atomically
from trainwright.episodes.conversation import converse
from trainwright.episodes.desk import Desk, Probe, desk_for
from trainwright.episodes.experiments import Finding
from trainwright.episodes.recall import Recalled, Trajectory
from trainwright.episodes.record import Episode, Experiment, Status
from trainwright.episodes.reward import Reward
from trainwright.episodes.workspace import INSTRUCTIONS, Workspace
from trainwright.errors import InfrastructureFault, OverBudget
from trainwright.jobs.bundle import Progress, Result
from trainwright.jobs.folder import DEV_TRANSCRIPTS, METRICS
from trainwright.jobs.job import Job
from trainwright.jobs.recipe import Recipe
from trainwright.log import get_logger, redact
from trainwright.portable.turns import Message, Policy
from trainwright.probe.problem import Verdict
from trainwright.running.budget import EpisodeBudgetSpent, Meter
from trainwright.running.scoring import Scorer
from trainwright.settings.schema import Settings
from trainwright.store.home import Home

_STATUSES: dict[str, Status] = {"job": "job_failed", "episode_budget": "job_failed", "over_budget": "over_budget"}

log = get_logger("episode")


@dataclass
class Proceedings:
    """An episode under way. Its record is saved after every change."""

    record: Episode
    home: Home
    settings: Settings
    scorer: Scorer
    reward: Reward
    on_progress: Callable[[Progress], None]

    async def by_agent(
        self, policy: Policy, files: Mapping[str, str], data: Mapping[str, str], probe: Probe
    ) -> Episode:
        workspace = Workspace(files, self._folder / "workspace", data)
        first = {name: text for name, text in files.items() if name != INSTRUCTIONS}
        write_atomically(self._folder / "first_files.json", json.dumps(first))
        conduct = functools.partial(self._experiment, data.keys())
        desk = desk_for(self.record.task, self.record.agent, workspace, probe, self.settings.episode, conduct)

        async def work() -> Job | None:
            # Baselines come first, so that a model that cannot be scored is found before money is spent.
            await self._freeze_baselines()
            desk.baselines = self.record.baselines
            try:
                await self._let_agent_work(policy, desk)
                await desk.close(submit_best=self.settings.episode.submit_best)
            finally:
                await desk.close()
                self._update(submissions=tuple(desk.submissions), chosen=desk.chosen)
            if not desk.job:
                self._excuse()
            return desk.job

        return await self._see_through(work)

    async def by_hand(self, files: Mapping[str, str], verdict: Verdict) -> Episode:
        Workspace(files, self._folder / "workspace")

        async def work() -> Job | None:
            self._update(submissions=(verdict.problems,), stop_reason="submitted")
            if verdict.ok:
                await self._freeze_baselines()
            return verdict.job

        return await self._see_through(work)

    async def go_on(self) -> Episode:
        """For a record that has a job and no reward. The job is not trained again if it has finished."""

        async def work() -> Job:
            return self.home.episodes.recipe(self.record).job

        return await self._see_through(work)

    async def _see_through(self, work: Callable[[], Awaitable[Job | None]]) -> Episode:
        self._update(status="unfinished", error=None)
        status: Status
        try:
            if job := await work():
                status = await self._train(job)
            else:
                status = "invalid" if self.record.attempts else "no_submission"
        except (InfrastructureFault, OverBudget) as error:
            status = "over_budget" if isinstance(error, OverBudget) else "infra_failed"
            self._update(error=redact(str(error)))
        except BaseException as error:
            self._update(error="interrupted" if isinstance(error, asyncio.CancelledError) else redact(repr(error)))
            raise
        self._update(status=status)  # Saved first, so that a reward term that raises loses nothing.
        self.record = self.reward.apply(self.record)
        self._update()
        log.info("episode_ended", episode=self.record.id, status=status, reward=self.record.reward)
        return self.record

    async def _freeze_baselines(self) -> None:
        self._update(baselines=await self.scorer.baselines(self.record.task, self.on_progress))

    async def _let_agent_work(self, policy: Policy, desk: Desk) -> None:
        meter = Meter(self.home.ledger, self.scorer.payer(self.record))
        trajectory, turns = Trajectory(self._folder / "trajectory.jsonl"), 0
        policy = Recalled(trajectory.earlier, policy) if trajectory.earlier else policy

        def on_message(message: Message) -> None:
            nonlocal turns
            turns += message["role"] == "assistant"
            trajectory.add(message)

        def before_turn() -> None:
            if turns >= sum(message["role"] == "assistant" for message in trajectory.earlier):
                meter.check()
            self.on_progress(Progress(stage="agent", step=turns + 1))

        try:
            with meter.running():
                reason = await converse(policy, desk, self.record.task, self.settings.episode, on_message, before_turn)
            self._update(stop_reason=reason)
        except EpisodeBudgetSpent as spent:
            self._update(stop_reason="budget", error=str(spent))
        finally:
            tokens = {"input_tokens": meter.input_tokens, "output_tokens": meter.output_tokens}
            self._update(turns=turns, **tokens)

    async def _train(self, job: Job) -> Status:
        recipe = self.scorer.recipe(self.record, job)
        self.home.episodes.keep_recipe(self.record, recipe)
        self._update(settings=job.settings, job_hash=job.hash)
        if self.record.chosen:
            result, cached = await self._score_chosen(recipe, self.record.experiments[self.record.chosen - 1])
        else:
            outcome = await self.scorer.score(self.record, recipe, self.on_progress)
            link_tree(outcome.folder, self._folder)
            result, cached = outcome.result, outcome.cached
        self._update(result=result, cached=cached, error=result.fault.message if result.fault else None)
        return _STATUSES.get(result.fault.kind, "infra_failed") if result.fault else "completed"

    async def _score_chosen(self, recipe: Recipe, chosen: Experiment) -> tuple[Result, bool]:
        assert chosen.key and chosen.result
        folder = self.home.job_folder(chosen.key)
        for part in ("job.log", METRICS):
            link_tree(folder, self._folder, part)
        link_tree(folder / "adapter", self._folder / "adapter")
        if chosen.result.fault:
            return chosen.result, chosen.cached
        result = await self.scorer.score_trained(
            self.record, recipe, chosen.key, chosen.result.trained, self.on_progress
        )
        write_atomically(self._folder / "result.json", result.model_dump_json())
        return result, chosen.cached

    async def _experiment(self, data: Collection[str], number: int, job: Job) -> Finding:
        def on_progress(progress: Progress) -> None:
            self.on_progress(progress.model_copy(update={"stage": f"experiment {number}: {progress.stage}"}))

        def note(experiment: Experiment) -> None:
            others = self.record.experiments
            self._update(experiments=(*others[: number - 1], experiment, *others[number:]))

        folder, recipe = self._folder / "experiments" / str(number), self.scorer.recipe(self.record, job)
        begun = Experiment(number=number, job_hash=job.hash, settings=job.settings)
        if [earlier.job_hash for earlier in self.record.experiments[number - 1 : number]] != [job.hash]:
            shutil.rmtree(folder, ignore_errors=True)
            for name in job.files.keys() - set(data):
                write_atomically(folder / "workspace" / name, job.files[name])
            note(begun)
        outcome = await self.scorer.score(self.record, recipe, on_progress, "dev")
        link_tree(outcome.folder, folder)
        note(begun.model_copy(update={"key": outcome.folder.name, "result": outcome.result, "cached": outcome.cached}))
        curve = [step["reward"] for step in read_lines(folder / METRICS)]
        return Finding(outcome.result, curve, read_lines(folder / DEV_TRANSCRIPTS))

    def _excuse(self) -> None:
        """An agent that lost an experiment to a machine or to a cap is not blamed for having no answer."""
        for experiment in self.record.experiments:
            if experiment.result and (fault := experiment.result.fault) and not fault.is_the_agents:
                raise (OverBudget if fault.kind == "over_budget" else InfrastructureFault)(fault.message)

    @property
    def _folder(self) -> Path:
        return Path(self.record.path)

    def _update(self, **changes: Any) -> None:
        changes["cost_usd"] = self.home.ledger.episode_usd(self.record.id)
        self.record = self.record.model_copy(update=changes)
        self.home.episodes.save(self.record)

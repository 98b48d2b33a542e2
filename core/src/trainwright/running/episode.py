"""One episode, from top to bottom."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwright.disk import append_line, link_tree
from trainwright.episodes.conversation import Desk, Probe, converse
from trainwright.episodes.record import Episode, Status
from trainwright.episodes.reward import Reward
from trainwright.episodes.workspace import Workspace
from trainwright.errors import InfrastructureFault, OverBudget
from trainwright.jobs.bundle import Progress
from trainwright.jobs.job import Job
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

    async def by_agent(self, policy: Policy, files: Mapping[str, str], probe: Probe) -> Episode:
        desk = Desk(Workspace(files, self._folder / "workspace"), probe, self.settings.episode.max_attempts)

        async def work() -> Job | None:
            # Baselines come first, so that a model that cannot be scored is found before money is spent.
            await self._freeze_baselines()
            desk.baselines = self.record.baselines
            await self._let_agent_work(policy, desk)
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
            self._update(status="unfinished", error=None)
            return self.home.episodes.recipe(self.record).job

        return await self._see_through(work)

    async def _see_through(self, work: Callable[[], Awaitable[Job | None]]) -> Episode:
        self._update()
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
        turns = 0

        def on_message(message: Message) -> None:
            nonlocal turns
            turns += message["role"] == "assistant"
            append_line(self._folder / "trajectory.jsonl", message)

        def before_turn() -> None:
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
            self._update(turns=turns, submissions=tuple(desk.submissions), **tokens)

    async def _train(self, job: Job) -> Status:
        recipe = self.scorer.recipe(self.record, job)
        self.home.episodes.keep_recipe(self.record, recipe)
        self._update(settings=job.settings, job_hash=job.hash)
        outcome = await self.scorer.score(self.record, recipe, self.on_progress)
        link_tree(outcome.folder, self._folder)
        fault = outcome.result.fault
        self._update(result=outcome.result, cached=outcome.cached, error=fault.message if fault else None)
        return _STATUSES.get(fault.kind, "infra_failed") if fault else "completed"

    @property
    def _folder(self) -> Path:
        return Path(self.record.path)

    def _update(self, **changes: Any) -> None:
        changes["cost_usd"] = self.home.ledger.episode_usd(self.record.id)
        self.record = self.record.model_copy(update=changes)
        self.home.episodes.save(self.record)

"""The outer loop: GRPO with LoRA on a Hugging Face model as the agent."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from trainwright import Engine, Episode, Group, Progress, Task, TrainwrightError, Turn, together
from trainwright_torch.agent import AgentPolicy, Demonstration, load_agent
from trainwright_torch.config import OuterConfig
from trainwright_torch.grpo import group_samples, grpo_step, imitation_step, samples_of
from trainwright_torch.model_thread import in_model_thread
from trainwright_torch.sampler import Diverged, Sampler

_OPTIMIZER_FILE = "optimizer.pt"

Played = tuple[Sequence[Turn], Episode]


class OuterLoop:
    """Model work runs in threads, so that the engine keeps its leases and its jobs going meanwhile."""

    def __init__(self, engine: Engine, config: OuterConfig) -> None:
        self._engine, self._run, self._config = engine, engine.run, config

    async def train(self) -> None:
        done = len(self._run.steps)
        if done >= self._run.total_steps:
            return
        self._report(stage="loading the agent")
        self._learner = await load_agent(self._engine, self._config)
        try:
            await self._restore(done)
            began, total = time.monotonic(), self._run.total_steps
            for step in range(done + 1, total + 1):
                reward = await self._step(step)
                left = _time_left(began, step - done, total - step)
                self._report(stage="finished outer step", step=step, steps=total, reward=reward, seconds_left=left)
        except Diverged as error:
            raise TrainwrightError(f"the agent's training diverged: {error}. Lower outer.learning_rate") from error

    async def _restore(self, step: int) -> None:
        folder = self._run.checkpoint(step).path
        if step or folder.exists():
            self._learner.load_adapter(folder, trainable=True)
        elif self._run.start:
            self._learner.load_adapter(self._run.start.path, trainable=True)
        else:
            self._learner.add_adapter(self._config.lora_rank, 4 * self._config.lora_rank, self._run.seed("adapter"))
            await self._warm_start()
        self._optimizer = torch.optim.AdamW(self._learner.parameters(), lr=self._config.learning_rate, weight_decay=0)
        if folder.exists():
            self._optimizer.load_state_dict(torch.load(folder / _OPTIMIZER_FILE, "cpu", weights_only=True))
        else:
            self._save(step)

    async def _warm_start(self) -> None:
        """Imitate the search agent, whatever its jobs would score: this teaches the form, not what is good."""
        config = self._config
        optimizer = torch.optim.AdamW(self._learner.parameters(), lr=config.warm_start_learning_rate, weight_decay=0)
        began, total = time.monotonic(), config.warm_start_steps
        for step in range(total):
            if step % 5 == 0:
                self._report(
                    stage="warm start", step=step, steps=total, seconds_left=_time_left(began, step, total - step)
                )
            samples = []
            for number in range(step * config.warm_start_batch, (step + 1) * config.warm_start_batch):
                task = self._run.group(number)[0]
                teacher = self._engine.policy(task, self._run.seed("demonstration", number), agent="search")
                demonstration = Demonstration(teacher, self._learner, config.profile(self._learner.source))
                await self._engine.rehearse(task, demonstration)
                samples += samples_of(demonstration.transcript.turns, 1.0)
            optimizer.param_groups[0]["lr"] = config.warm_start_learning_rate * (1 - step / total)
            await in_model_thread(imitation_step, self._learner, optimizer, samples)

    async def _step(self, step: int) -> float | None:
        config, run = self._config, self._run
        self._report(stage="outer step", step=step, steps=run.total_steps)
        numbers = range((step - 1) * config.groups, step * config.groups)
        groups = await self._play([run.group(number) for number in numbers], step)
        episodes = [episode for group in groups for _, episode in group]
        # An episode without a reward leaves its group: as a zero it would teach that its job was bad.
        rewarded = [[(turns, e.reward) for turns, e in group if e.reward is not None] for group in groups]
        if not any(rewarded):
            if any(episode.status == "over_budget" for episode in episodes):
                run.record_step(episodes)  # It keeps no such step, and ends the run.
            raise TrainwrightError(
                f"no episode of step {step} has a reward: {episodes[0].error}. Go on with: train --resume {run.id}"
            )
        samples = [sample for group in rewarded for sample in group_samples(group)]
        began = time.monotonic()
        metrics = await in_model_thread(grpo_step, self._learner, self._optimizer, samples, config.temperature, 1.0)
        run.charge(0.0, seconds=time.monotonic() - began)
        held_out = [episode for group in await self._play(run.held_out_at(step), "held out") for _, episode in group]
        compared = [
            Group(number=number, episode_ids=tuple(episode.id for _, episode in group))
            for number, group in zip(numbers, groups, strict=True)
        ]
        return run.record_step(
            episodes, groups=compared, held_out=held_out, metrics=metrics, checkpoint=self._save(step)
        ).mean_reward

    async def _play(self, groups: Sequence[tuple[Task, int]], place: object) -> list[list[Played]]:
        sampler, members = Sampler(self._learner, threaded=True), range(self._config.group_size)

        async def one(group: int, index: int) -> Played:
            policy = AgentPolicy(sampler, self._config, self._run.seed("agent", place, group, index))
            task, seed = groups[group]
            return policy.transcript.turns, await self._engine.run_episode(task, policy, seed)

        played = iter(await together(one(group, index) for group in range(len(groups)) for index in members))
        return [[next(played) for _ in members] for _ in groups]

    def _save(self, step: int) -> Path:
        """It counts once its step is recorded."""
        with self._run.saving(step) as folder:
            self._learner.save_adapter(folder)
            torch.save(self._optimizer.state_dict(), folder / _OPTIMIZER_FILE)
        return self._run.checkpoint(step).path

    def _report(self, **progress: Any) -> None:
        self._engine.on_progress("", Progress(**progress))


def _time_left(began: float, done: int, to_do: int) -> float | None:
    return (time.monotonic() - began) * to_do / done if done else None

"""The outer loop: trains a Hugging Face model as the agent, with LoRA."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from trainwright import Engine, Episode, Group, Progress, Task, TrainwrightError, Turn, together
from trainwright_torch.agent import AgentPolicy, allowed_replies, load_agent
from trainwright_torch.completion import DivergenceError
from trainwright_torch.config import OuterConfig
from trainwright_torch.imitation import imitate_random_jobs
from trainwright_torch.learner import Learner
from trainwright_torch.model_thread import in_model_thread
from trainwright_torch.outer_update import RewardedEpisode, update_agent
from trainwright_torch.sampler import Sampler

_OPTIMIZER_FILE = "optimizer.pt"
_LORA_ALPHA_PER_RANK = 4


@dataclass(frozen=True)
class _PlayedEpisode:
    """An episode's record, with the agent's turns as tokens."""

    episode: Episode
    turns: Sequence[Turn]


class OuterLoop:
    """Runs the remaining steps of the engine's training run.

    Sampling and training happen in the model thread. The event loop therefore stays free to renew the engine's leases
    and to keep its jobs going.
    """

    _learner: Learner
    _optimizer: torch.optim.Optimizer
    _replies: Sequence[str]

    def __init__(self, engine: Engine, config: OuterConfig) -> None:
        self._engine = engine
        self._run = engine.run
        self._config = config

    async def train(self) -> None:
        """Train from the last recorded step to the end of the run.

        Raises TrainwrightError if training diverges or if no episode of a step gets a reward.
        """
        finished_steps = len(self._run.steps)
        total_steps = self._run.total_steps
        if finished_steps >= total_steps:
            return
        self._report(Progress(stage="loading the agent"))
        self._learner = await load_agent(self._engine, self._config)
        self._replies = allowed_replies(self._engine, self._learner, self._config)
        try:
            await self._load_or_initialize(finished_steps)
            started = time.monotonic()
            for step in range(finished_steps + 1, total_steps + 1):
                reward = await self._train_step(step)
                seconds_left = (time.monotonic() - started) * (total_steps - step) / (step - finished_steps)
                progress = Progress(
                    stage="finished outer step", step=step, steps=total_steps, reward=reward, seconds_left=seconds_left
                )
                self._report(progress)
        except DivergenceError as error:
            raise TrainwrightError(f"the agent's training diverged: {error}. Lower outer.learning_rate") from error

    async def _load_or_initialize(self, step: int) -> None:
        """Restore the adapter and the optimizer from the checkpoint of `step`.

        A new run has no checkpoint. Its adapter comes from `outer.start_from` or from imitation, and becomes step 0.
        """
        config = self._config
        folder = self._run.checkpoint(step).path
        imitation_file = folder.with_name("imitation.pt")
        if step > 0 or folder.exists():
            self._learner.load_adapter(folder, trainable=True)
        elif self._run.start:
            self._learner.load_adapter(self._run.start.path, trainable=True)
        else:
            alpha = _LORA_ALPHA_PER_RANK * config.lora_rank
            self._learner.add_adapter(config.lora_rank, alpha, self._run.seed("adapter"))
            await imitate_random_jobs(self._engine, self._learner, config, imitation_file)

        self._optimizer = torch.optim.AdamW(self._learner.trainable_parameters(), config.learning_rate, weight_decay=0)
        if folder.exists():
            state = torch.load(folder / _OPTIMIZER_FILE, map_location="cpu", weights_only=True)
            self._optimizer.load_state_dict(state)
        else:
            self._save_checkpoint(step)
        imitation_file.unlink(missing_ok=True)

    async def _train_step(self, step: int) -> float | None:
        """Play, train on and record one step (counted from 1), and return its mean reward."""
        config = self._config
        run = self._run
        self._report(Progress(stage="outer step", step=step, steps=run.total_steps))
        group_numbers = range((step - 1) * config.groups, step * config.groups)
        groups = await self._play_groups([run.group(number) for number in group_numbers], seed_label=step)
        episodes = _episodes_in(groups)
        self._raise_if_nothing_was_rewarded(episodes, step)

        rewarded = list(map(_rewarded_episodes, groups))
        choices = Sampler(self._learner).token_choices(self._replies) if self._replies else None
        started = time.monotonic()
        metrics = await in_model_thread(update_agent, self._learner, self._optimizer, rewarded, config, choices)
        run.charge(0.0, seconds=time.monotonic() - started)

        held_out_groups = await self._play_groups(run.held_out_at(step), seed_label="held out")
        group_records = [
            Group(number=number, episode_ids=tuple(played.episode.id for played in group))
            for number, group in zip(group_numbers, groups, strict=True)
        ]
        checkpoint = self._save_checkpoint(step)
        record = run.record_step(
            episodes,
            groups=group_records,
            held_out=_episodes_in(held_out_groups),
            metrics=metrics,
            checkpoint=checkpoint,
        )
        return record.mean_reward

    def _raise_if_nothing_was_rewarded(self, episodes: Sequence[Episode], step: int) -> None:
        if any(episode.reward is not None for episode in episodes):
            return
        if any(episode.status == "over_budget" for episode in episodes):
            # For such a step, `record_step` stores nothing and ends the run by raising OverBudget.
            self._run.record_step(episodes)
        raise TrainwrightError(
            f"no episode of step {step} has a reward. The first episode failed with: {episodes[0].error}. "
            f"Fix that, then continue with: trainwright train --resume {self._run.id}"
        )

    async def _play_groups(
        self, tasks_and_seeds: Sequence[tuple[Task, int]], seed_label: int | str
    ) -> list[list[_PlayedEpisode]]:
        """Play a group of episodes for each task and training seed, all at once.

        The agent's sampling seeds are derived from `seed_label`, so a step that is repeated plays the same episodes.
        """
        sampler = Sampler(self._learner, threaded=True)
        group_size = self._config.group_size

        async def play(group_index: int, episode_index: int) -> _PlayedEpisode:
            task, training_seed = tasks_and_seeds[group_index]
            seed = self._run.seed("agent", seed_label, group_index, episode_index)
            policy = AgentPolicy(sampler, self._config, seed, self._replies)
            episode = await self._engine.run_episode(task, policy, training_seed)
            return _PlayedEpisode(episode, policy.transcript.turns)

        played = await together(
            play(group_index, episode_index)
            for group_index in range(len(tasks_and_seeds))
            for episode_index in range(group_size)
        )
        return [played[start : start + group_size] for start in range(0, len(played), group_size)]

    def _save_checkpoint(self, step: int) -> Path:
        """Save the adapter and the optimizer. A resumed run uses the checkpoint only if its step was also recorded."""
        with self._run.saving(step) as folder:
            self._learner.save_adapter(folder)
            torch.save(self._optimizer.state_dict(), folder / _OPTIMIZER_FILE)
        return self._run.checkpoint(step).path

    def _report(self, progress: Progress) -> None:
        self._engine.on_progress("", progress)  # The episode id is empty because this is the whole run's progress.


def _episodes_in(groups: Sequence[Sequence[_PlayedEpisode]]) -> list[Episode]:
    return [played.episode for group in groups for played in group]


def _rewarded_episodes(group: Sequence[_PlayedEpisode]) -> list[RewardedEpisode]:
    """Return those episodes of a group that have a reward.

    An episode without a reward is left out of its group. Counting it as zero would teach that its job was bad.
    """
    return [
        RewardedEpisode(played.turns, played.episode.reward, played.episode.passed)
        for played in group
        if played.episode.reward is not None
    ]

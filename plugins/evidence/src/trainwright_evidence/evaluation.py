"""Scores an agent on one or more tasks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from trainwright import Checkpoint, ConfigError, Engine, Episode, InfrastructureFault, Reward, Task
from trainwright_evidence.agents import LoadedAgent, raise_if_over_budget
from trainwright_evidence.estimates import (
    METRICS,
    Estimate,
    Means,
    Sample,
    TaskSample,
    estimate_means,
    estimate_rate,
    pseudo_values,
)
from trainwright_evidence.players import Player, load_player
from trainwright_evidence.progress import with_progress
from trainwright_evidence.ranges import possible_range


@dataclass(frozen=True)
class AgentEpisodes:
    """The episodes that an agent is scored on."""

    player: Player
    training_seed: int | None
    by_task: list[list[Episode]]
    """Each task's episodes in the order of their indices, so that two agents' episodes pair up by position."""


@dataclass(frozen=True)
class Scores(Means):
    """An agent's means, with counts of how its episodes ended."""

    validation_rate: Estimate
    completion_rate: Estimate
    distinct_jobs: int
    left_out: int
    """The number of episodes without a reward. They count in no other field."""


@dataclass(frozen=True)
class TaskScores(Scores):
    """An agent's scores on one task."""

    task: str
    best_pre: float | None
    max_job_steps: int


@dataclass(frozen=True)
class Evaluation(Scores):
    """An agent's scores over all tasks. The fields are those of `evaluate --json`."""

    agent: str
    split: str
    training_seed: int | None
    simulated: bool
    scripted: bool
    hardware_mismatch: bool
    hidden_items_exposed: bool
    tasks: list[TaskScores]
    episode_ids: list[str]


async def evaluate(
    engine: Engine,
    agent: str | Checkpoint,
    tasks: Sequence[Task],
    *,
    episodes: int = 16,
    training_seed: int | None = None,
) -> dict[str, Any]:
    """Run `episodes` episodes of each task, and return the agent's mean scores with 95% intervals.

    `agent` is a checkpoint, a checkpoint's name, a registered agent such as `search` or `openai:MODEL`, or one of the
    baselines `best-fixed` and `best-of:N`. Without a `training_seed`, every episode trains with a different seed.

    Raises ConfigError if there is no task, a repeated task or fewer than 2 episodes. Raises OverBudget if a cap stops
    an episode, and InfrastructureFault if no episode gets a reward.
    """
    return asdict(await evaluate_agent(engine, agent, tasks, episodes, training_seed))


async def evaluate_agent(
    engine: Engine, agent: str | Checkpoint, tasks: Sequence[Task], episodes: int, training_seed: int | None
) -> Evaluation:
    """Do the work of `evaluate`, and return the typed result."""
    return summarise(engine, await run_episodes(engine, agent, tasks, episodes, training_seed))


async def run_episodes(
    engine: Engine,
    agent: str | Checkpoint,
    tasks: Sequence[Task],
    count: int,
    training_seed: int | None,
    *,
    shuffle_facts: bool = False,
) -> AgentEpisodes:
    """Run `count` episodes of each task concurrently. This raises the errors that `evaluate` lists."""
    if count < 2 or not tasks:
        raise ConfigError("an interval needs at least one task and at least 2 episodes of each task")
    if len({task.name for task in tasks}) < len(tasks):
        raise ConfigError("two of the tasks have the same family and level: score them one at a time")
    async with load_player(engine, agent) as loaded:
        if shuffle_facts:
            if not isinstance(loaded, LoadedAgent):
                raise ConfigError(f"{loaded.name} reads no facts, so there are none to shuffle")
            loaded.shuffle_facts_among(tasks)
        playing = [loaded.run_episode(task, index, training_seed) for task in tasks for index in range(count)]
        episodes = await with_progress(engine, "episodes", playing)
    raise_if_over_budget(episodes)
    if all(episode.reward is None for episode in episodes):
        raise InfrastructureFault(f"no episode of {loaded.name} has a reward: {episodes[0].error}")
    by_task = [episodes[start : start + count] for start in range(0, len(episodes), count)]
    return AgentEpisodes(loaded, training_seed, by_task)


def summarise(engine: Engine, episodes: AgentEpisodes) -> Evaluation:
    """Compute an agent's scores on each task and over all tasks."""
    samples = [_task_sample(task_episodes, engine.reward) for task_episodes in episodes.by_task]
    task_scores = []
    for task_episodes, sample in zip(episodes.by_task, samples, strict=True):
        first = task_episodes[0]
        task_scores.append(
            TaskScores(
                **vars(_scores(task_episodes, [sample])),
                task=first.task.name,
                best_pre=first.best_pre,
                max_job_steps=first.task.limits.max_steps,
            )
        )
    all_episodes = [episode for task_episodes in episodes.by_task for episode in task_episodes]
    return Evaluation(
        **vars(_scores(all_episodes, samples)),
        agent=episodes.player.name,
        split=engine.settings.eval.split,
        training_seed=episodes.training_seed,
        simulated=any(episode.simulated for episode in all_episodes),
        scripted=all_episodes[0].agent.scripted,
        hardware_mismatch=any(episode.hardware_mismatch for episode in all_episodes),
        hidden_items_exposed=any(episode.hidden_items_exposed for episode in all_episodes),
        tasks=task_scores,
        episode_ids=[episode.id for episode in all_episodes],
    )


def _task_sample(episodes: Sequence[Episode], reward: Reward) -> TaskSample:
    sample: TaskSample = {}
    for metric in METRICS:
        all_values = [pseudo_values(episode, reward, metric) for episode in episodes]
        sample[metric] = Sample([values for values in all_values if values], *possible_range(episodes, reward, metric))
    return sample


def _scores(episodes: Sequence[Episode], samples: Sequence[TaskSample]) -> Scores:
    rewarded = [episode for episode in episodes if episode.reward is not None]
    return Scores(
        **vars(estimate_means(samples)),
        validation_rate=estimate_rate([episode.passed for episode in rewarded]),
        completion_rate=estimate_rate([episode.status == "completed" for episode in rewarded]),
        distinct_jobs=len({episode.job_hash for episode in rewarded if episode.passed}),
        left_out=len(episodes) - len(rewarded),
    )

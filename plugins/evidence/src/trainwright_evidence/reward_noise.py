"""Trains several jobs with several seeds each, to measure how much of the reward is noise."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from trainwright import (
    Checkpoint,
    ConfigError,
    Engine,
    Episode,
    InfrastructureFault,
    Task,
    TrainwrightError,
    derive_seed,
    together,
)
from trainwright_evidence.agents import LoadedAgent, load_agent, raise_if_over_budget
from trainwright_evidence.estimates import pseudo_values
from trainwright_evidence.players import resolve_player
from trainwright_evidence.progress import with_progress
from trainwright_evidence.variance import VarianceAnalysis, analyse_variance

_MAX_EPISODES_PER_JOB = 4
"""An agent can repeat itself, so it may play this many episodes for each distinct job that is wanted."""


@dataclass(frozen=True)
class JobRewards:
    """One job's episode and reward under each training seed."""

    job_hash: str | None
    ids: list[str]
    rewards: list[float | None]


@dataclass(frozen=True)
class NoiseAnalysis(VarianceAnalysis):
    """The rewards and their analysis. The fields are those of `noise --json`."""

    task: str
    agent: str
    split: str
    simulated: bool
    jobs: list[JobRewards]


async def noise(
    engine: Engine, task: Task, agent: str | Checkpoint = "search", *, jobs: int = 4, seeds: int = 3
) -> dict[str, Any]:
    """Train up to `jobs` distinct jobs of an agent with `seeds` training seeds each, and analyse the reward's variance.

    Raises ConfigError if `jobs` or `seeds` is below 2, and TrainwrightError if the agent writes fewer than 2 distinct
    jobs. Raises OverBudget or InfrastructureFault if an episode ends without a reward.
    """
    return asdict(await measure_noise(engine, task, agent, jobs, seeds))


async def measure_noise(engine: Engine, task: Task, agent: str | Checkpoint, jobs: int, seeds: int) -> NoiseAnalysis:
    """Do the work of `noise`, and return the typed result."""
    if jobs < 2 or seeds < 2:
        raise ConfigError("an analysis of variance needs at least 2 jobs and 2 seeds")
    first_seed, *other_seeds = (derive_seed("noise", engine.settings.seed, number) for number in range(seeds))
    async with load_agent(engine, resolve_player(engine, agent)) as loaded:
        originals = await _collect_distinct_jobs(loaded, task, jobs, first_seed)
    repeats = [_repeat_with_seeds(engine, task, episode, other_seeds) for episode in originals]
    by_job = await with_progress(engine, "jobs repeated with other seeds", repeats)
    _require_rewards([episode for episodes in by_job for episode in episodes])

    values = [[pseudo_values(episode, engine.reward, "reward") or () for episode in episodes] for episodes in by_job]
    return NoiseAnalysis(
        **vars(analyse_variance(values)),
        task=task.name,
        agent=loaded.name,
        split=engine.settings.eval.split,
        simulated=originals[0].simulated,
        jobs=[_job_rewards(episodes) for episodes in by_job],
    )


async def _collect_distinct_jobs(agent: LoadedAgent, task: Task, count: int, training_seed: int) -> list[Episode]:
    """Run episodes until `count` of them have distinct valid jobs or the limit is reached, and return one per job."""
    by_hash: dict[str | None, Episode] = {}
    played, limit = 0, _MAX_EPISODES_PER_JOB * count
    while len(by_hash) < count and played < limit:
        indices = range(played, min(played + count - len(by_hash), limit))
        episodes = await together(agent.run_episode(task, index, training_seed) for index in indices)
        _require_rewards(episodes)
        by_hash = {episode.job_hash: episode for episode in episodes if episode.passed} | by_hash
        played += len(indices)
    if len(by_hash) < 2:
        raise TrainwrightError(
            f"{agent.name} wrote {len(by_hash)} different jobs in {limit} episodes, but at least 2 are needed. "
            "Choose an agent whose jobs vary, such as search"
        )
    return list(by_hash.values())


async def _repeat_with_seeds(engine: Engine, task: Task, original: Episode, seeds: Sequence[int]) -> list[Episode]:
    """Train an episode's job again with each seed, and return the original episode followed by the repeats."""
    job = engine.recipe(original).job
    episodes = [original]
    for repeat in await together(engine.run_job(task, job, seed, author="noise") for seed in seeds):
        # Only the job's outcome is replaced. The agent's part of the reward, such as its attempts, must not vary.
        outcome = {"id": repeat.id, "status": repeat.status, "error": repeat.error, "result": repeat.result}
        episodes.append(original.model_copy(update=outcome))
    return [engine.reward.apply(episode) for episode in episodes]


def _job_rewards(episodes: Sequence[Episode]) -> JobRewards:
    ids = [episode.id for episode in episodes]
    return JobRewards(episodes[0].job_hash, ids, [episode.reward for episode in episodes])


def _require_rewards(episodes: Sequence[Episode]) -> None:
    raise_if_over_budget(episodes)
    for episode in episodes:
        if episode.reward is None:
            raise InfrastructureFault(
                f"{episode.id} has no reward: {episode.error}. Run the command again. Finished jobs will be reused"
            )

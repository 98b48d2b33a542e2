"""Where a reward's variance comes from, and whether the order within a group says anything about its jobs."""

import itertools
import operator
import random
import statistics
from collections.abc import Sequence
from typing import Any

from trainwright.engine import Engine
from trainwright.episodes.reward import configured_reward
from trainwright.errors import ConfigError, InfrastructureFault, TrainwrightError
from trainwright.outer.checkpoints import Checkpoint
from trainwright.records.episode import Episode
from trainwright.rollout.concurrency import together
from trainwright.rollout.digest import derive_seed
from trainwright.tasks.task import Task
from trainwright_evidence.anova import components
from trainwright_evidence.estimates import Values, pseudo_values
from trainwright_evidence.players import player, refuse_if_capped

_JOB, _SEED, _ITEMS = range(3)
_TRIES_A_JOB = 4
_SHUFFLES = 9999
_NOTHING = 1e-12


async def noise(
    engine: Engine, task: Task, agent: str | Checkpoint = "search", *, jobs: int = 4, seeds: int = 3
) -> dict[str, Any]:
    """Train `jobs` different jobs of an agent's with each of `seeds` training seeds."""
    if jobs < 2 or seeds < 2:
        raise ConfigError("a variance needs at least 2 jobs and 2 seeds")
    first, *others = (derive_seed("noise", engine.settings.seed, number) for number in range(seeds))
    name, written = await _different_jobs(engine, task, agent, jobs, first)

    async def again(episode: Episode, seed: int) -> Episode:
        repeated = await engine.run_job(task, engine.recipe(episode).job, seed, author="noise")
        # The agent's own part, such as its attempts, stays as it was.
        return episode.model_copy(update={key: getattr(repeated, key) for key in ("id", "status", "error", "result")})

    repeats = iter(await together(again(episode, seed) for episode in written for seed in others))
    reward = configured_reward(engine.settings, engine.registry)
    table = [[reward.apply(e) for e in (episode, *(next(repeats) for _ in others))] for episode in written]
    _require_rewards([episode for row in table for episode in row])
    values = [[pseudo_values(e, reward, operator.attrgetter("reward")) or () for e in row] for row in table]
    return {
        "task": task.name,
        "agent": name,
        "split": engine.settings.eval.split,
        "simulated": written[0].simulated,
        "jobs": [
            {"job_hash": row[0].job_hash, "ids": [e.id for e in row], "rewards": [e.reward for e in row]}
            for row in table
        ],
        **decompose(values),
    }


def decompose(values: Sequence[Sequence[Values]]) -> dict[str, Any]:
    """From a reward's pseudo-values, by job and then by seed."""
    cells: dict[tuple[int, ...], float] = {
        (j, s, b): value for j, row in enumerate(values) for s, cell in enumerate(row) for b, value in enumerate(cell)
    }
    # A reward is a mean over all the blocks of items.
    parts = {e: part / (len(values[0][0]) if _ITEMS in e else 1) for e, part in components(cells).items()}

    def total(effects: Sequence[frozenset[int]]) -> float:
        found = sum(parts[effect] for effect in effects)
        return found if found > _NOTHING else 0.0

    variance = {
        "job": total([frozenset([_JOB])]),
        "training_seed": total([e for e in parts if _SEED in e and _ITEMS not in e]),
        "eval_sampling": total([e for e in parts if _ITEMS in e]),
    }
    # A group shares its seed and its items, so only their interplay with the job can change its order.
    within = variance["job"] + total([e for e in parts if _JOB in e and len(e) > 1])
    reliability, whole = variance["job"] / within if within else 0.0, sum(variance.values())
    by_seed = [[statistics.fmean(row[seed]) for row in values] for seed in range(len(values[0]))]
    chance = _chance(by_seed)
    return {
        "variance": variance,
        "share": {name: part / whole if whole else None for name, part in variance.items()},
        "reliability": reliability,
        "same_order": _same_order(by_seed),
        "p_value": chance,
        "verdict": "noise" if reliability < 0.5 else "signal" if chance < 0.05 else "unclear",
    }


def _same_order(by_seed: Sequence[Sequence[float]]) -> float:
    """How often two jobs stand in the same order under two seeds. A tie counts as a half."""
    products = [
        (one[a] - one[b]) * (other[a] - other[b])
        for one, other in itertools.combinations(by_seed, 2)
        for a, b in itertools.combinations(range(len(one)), 2)
    ]
    return statistics.fmean(0.5 if abs(product) < _NOTHING else product > 0 for product in products)


def _chance(by_seed: Sequence[Sequence[float]]) -> float:
    """How often the jobs' totals lie this far apart when each seed's rewards are dealt to them at random."""

    def spread(rows: Sequence[Sequence[float]]) -> float:
        return sum(sum(column) ** 2 for column in zip(*rows, strict=True))

    rng, seen = random.Random(0), spread(by_seed) - _NOTHING
    wider = sum(spread([rng.sample(row, len(row)) for row in by_seed]) >= seen for _ in range(_SHUFFLES))
    return (wider + 1) / (_SHUFFLES + 1)


async def _different_jobs(
    engine: Engine, task: Task, agent: str | Checkpoint, count: int, seed: int
) -> tuple[str, list[Episode]]:
    found: dict[str | None, Episode] = {}
    tries = iter(range(_TRIES_A_JOB * count))
    async with player(engine, agent) as playing:
        while indices := list(itertools.islice(tries, count - len(found))):
            _require_rewards(episodes := await together(playing.play(task, index, seed) for index in indices))
            found = {episode.job_hash: episode for episode in episodes if episode.passed} | found
    if len(found) < 2:
        raise TrainwrightError(
            f"{playing.name} wrote {len(found)} different jobs in {_TRIES_A_JOB * count} episodes, and 2 are needed"
        )
    return playing.name, list(found.values())


def _require_rewards(episodes: list[Episode]) -> None:
    refuse_if_capped(episodes)
    for episode in episodes:
        if episode.reward is None:
            raise InfrastructureFault(
                f"{episode.id} has no reward: {episode.error}. Finished jobs are kept for another try"
            )

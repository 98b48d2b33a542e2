"""Tells the user what an interrupted command has kept, and what it has lost."""

from collections.abc import Collection, Iterator

from trainwright.jobs.checkpoints import checkpointed_steps
from trainwright.records.episode import Episode
from trainwright.store.home import Home

_MOST_EPISODES_DESCRIBED = 3


def describe_what_was_kept(home: Home, episode_ids: Collection[str]) -> str:
    """Describe the episodes that the command had begun, once their jobs have been stopped."""
    episodes = [episode for id in episode_ids if (episode := home.episodes.get(id))]
    unfinished = [episode for episode in episodes if episode.reward is None]
    sentences = []
    if finished := len(episodes) - len(unfinished):
        sentences.append(f"Finished episodes, which are kept: {finished}.")
    if len(unfinished) > _MOST_EPISODES_DESCRIBED:
        sentences.append(
            f"{len(unfinished)} episodes were under way. Their agents' turns and their finished jobs are kept, and a "
            "job that was training goes back to its latest checkpoint, or to its start."
        )
    else:
        sentences += [f"{episode.id}: {'; '.join(_parts(home, episode))}." for episode in unfinished]

    if runs := {episode.run for episode in episodes if episode.run}:
        run = runs.pop()
        sentences.append(f"{run} has {home.runs.count_steps(run)} finished steps: `trainwright train --resume {run}`")
    elif len(episodes) == len(unfinished) == 1 and not home.episodes.has_key(unfinished[0].id):
        sentences.append(_how_to_continue(unfinished[0]))
    elif episodes:
        sentences.append("To continue, run the same command")
    else:
        sentences.append("No episode had begun. Any baseline or job that had finished is kept")
    return " ".join(sentences)


def _how_to_continue(episode: Episode) -> str:
    if episode.agent.external and not episode.passed:
        return "The agent's program had not submitted a job, so the episode cannot be continued"
    if episode.agent.detached:
        return "To finish it, run `trainwright worker --once` with the same home and provider"
    return f"To continue, use the same settings with `trainwright run --resume {episode.id}`"


def _parts(home: Home, episode: Episode) -> Iterator[str]:
    yield "its baseline is kept" if episode.baselines else "its baseline was not finished"
    if episode.turns:
        yield f"the agent's {episode.turns} turns and its workspace are kept"
    if scored := sum(experiment.result is not None for experiment in episode.experiments):
        yield f"its {scored} finished experiments are kept"
    recorded = {experiment.key for experiment in episode.experiments if experiment.result}
    for key, state in home.queue.trainings_of(episode.id).items():
        if key in recorded:
            continue
        if state == "done":
            yield "its training has finished, and is kept"
        elif state in ("queued", "running"):
            yield (
                "its job goes on" if episode.agent.detached else "its job goes on, because another process waits for it"
            )
        elif steps := checkpointed_steps(home.checkpoint_folder(key)):
            yield f"its training is kept up to step {steps}"
        else:
            yield "its training had no checkpoint yet, and will start again"

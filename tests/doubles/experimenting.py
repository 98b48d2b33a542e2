"""Checks of experiments that must pass with every provider and every outer trainer."""

from pathlib import Path

import trainwright as tw


def check_episode(summary):
    """Check the JSON summary of an episode with two experiments.

    Each experiment must have returned its adapter and its dev transcripts, and only the best experiment may have been
    scored on the hidden items.
    """
    folder = Path(summary["path"])
    dev_scores = [experiment["dev_score"] for experiment in summary["experiments"]]
    assert (summary["status"], summary["simulated"], len(dev_scores)) == ("completed", False, 2), summary["error"]
    assert dev_scores[summary["chosen"] - 1] == max(dev_scores)
    assert len(list(folder.glob("experiments/*/adapter"))) == 2
    assert len(list(folder.glob("experiments/*/dev_eval.jsonl"))) == 2
    assert list(folder.rglob("hidden_eval.jsonl")) == [folder / "hidden_eval.jsonl"]


def check_step(home, step):
    """Check that some episodes of a step chose an experiment over several turns, and were paid for its hidden score."""
    with tw.Archive(home) as archive:
        episodes = [archive.episode(episode_id) for episode_id in step["episode_ids"]]
    with_a_choice = [episode for episode in episodes if episode.chosen]
    assert len({episode.reward for episode in with_a_choice}) > 1
    for episode in with_a_choice:
        assert episode.status == "completed" and episode.turns > 1
        assert episode.result.scores != episode.experiments[0].result.scores

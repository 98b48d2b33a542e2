"""What must hold of experiments, whichever provider ran them and whichever trainer asked for them."""

from pathlib import Path

import trainwright as tw


def check_episode(summary):
    """Each experiment came back with its adapter and its dev items, and only the best met the hidden ones."""
    folder, dev = Path(summary["path"]), [experiment["dev_score"] for experiment in summary["experiments"]]
    assert (summary["status"], summary["simulated"], len(dev)) == ("completed", False, 2), summary["error"]
    assert dev[summary["chosen"] - 1] == max(dev)
    assert [len(list(folder.glob(f"experiments/*/{name}"))) for name in ("adapter", "dev_eval.jsonl")] == [2, 2]
    assert list(folder.rglob("hidden_eval.jsonl")) == [folder / "hidden_eval.jsonl"]


def check_step(home, step):
    """Some of the step's episodes took several turns to choose an experiment, and were paid by its hidden score."""
    with tw.Archive(home) as archive:
        answered = [episode for episode in map(archive.episode, step["episode_ids"]) if episode.chosen]
    assert len({episode.reward for episode in answered}) > 1
    for episode in answered:
        assert episode.status == "completed" and episode.turns > 1
        assert episode.result.scores != episode.experiments[0].result.scores

"""Notices a baseline whose score says more about a limit or a format than about the model."""

from pathlib import Path
from typing import Any

from trainwright.jobs.folder import DEV_TRANSCRIPTS, TRANSCRIPTS
from trainwright.json_lines import read_json_lines
from trainwright.rollout.tools import clip_text
from trainwright.tasks.family import Family
from trainwright.tasks.task import Task

_NEARLY_ALL = 0.9
_CHARACTERS_A_MESSAGE = 300


def warn_about(folder: Path, task: Task, family: Family) -> str | None:
    """Return what went wrong in nearly all the rollouts of an evaluation, with one transcript, or else None."""
    rollouts = read_json_lines(folder / TRANSCRIPTS) or read_json_lines(folder / DEV_TRANSCRIPTS)
    limits = task.limits

    def ended_by(reason: str) -> list[dict[str, Any]]:
        return [rollout for rollout in rollouts if rollout.get("stop_reason") == reason]

    symptoms = {
        f"hit the token limit of {limits.max_tokens}. Raise limits.max_tokens": ended_by("max_tokens"),
        f"filled the context of {limits.context_tokens} tokens. Raise limits.context_tokens": ended_by("context"),
        "made no tool call. Check the model's dialect": [
            rollout for rollout in rollouts if family.tools and not rollout.get("calls")
        ],
        "gave no answer. Check the model's dialect and limits.max_turns": [
            rollout for rollout in rollouts if not rollout.get("answer") and not rollout.get("score")
        ],
    }
    for symptom, affected in symptoms.items():
        if affected and len(affected) >= _NEARLY_ALL * len(rollouts):
            lines = [f"{len(affected)} of {len(rollouts)} rollouts {symptom}. One transcript:"]
            for message in affected[0].get("messages", ()):
                content = message.get("content") or message.get("tool_calls") or ""
                lines.append(f"  {message['role']}: {clip_text(repr(content), _CHARACTERS_A_MESSAGE)}")
            return "\n".join(lines)
    return None

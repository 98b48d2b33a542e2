"""Tells the user how a task's files were read and split, and how precise a score on them can be."""

import collections
import json
import math

from trainwright_dataset.config import DatasetConfig, DatasetInfo
from trainwright_dataset.graders import plain
from trainwright_dataset.rows import short_name
from trainwright_dataset.splits import MAX_HELD_OUT_PERCENT, Splits


def summarize(config: DatasetConfig, info: DatasetInfo, splits: Splits, job_rows: int, eval_items: int) -> str:
    """Return one paragraph about the splits' sizes, the rows left out, the grader and a score's interval."""
    sizes = ", ".join(f"{size} {name}" for name, size in splits.sizes.items())
    sentences = [f"{short_name(config.file)}: {sizes} rows."]
    if left_out := _describe_left_out(splits):
        sentences.append(f"Left out: {'; '.join(left_out)}.")
    # A task with tools keeps one train row as its worked example.
    if job_rows < splits.sizes["train"] - 1:
        sentences.append(f"Jobs get {job_rows} of the train rows.")
    if config.test_file and config.group_by:
        sentences += _describe_large_groups(config, splits)
    if splits.encoding == "cp1252":
        sentences.append("It was read as Windows-1252.")
    for name, location in (("test", config.test_file), ("dev", config.dev_file)):
        if location:
            sentences.append(f"The {name} split is {short_name(location)}.")
            sentences += _describe_unknown_labels(name, splits, info.choices)
    sentences += [*splits.notes, *info.notes]

    sentences.append(f"On {eval_items} items, a score's 95% interval is up to ±{_max_half_width(eval_items):.2f}.")
    if splits.max_eval_items > eval_items:
        narrowest = _max_half_width(splits.max_eval_items)
        sentences.append(f"eval_items = {splits.max_eval_items} would make that ±{narrowest:.2f}.")

    train = splits.lines["train"]
    answer_counts = collections.Counter(plain(json.loads(line)["answer"]) for line in train)
    sentences.append(f"The commonest answer alone scores about {max(answer_counts.values()) / len(train):.2f}.")
    return " ".join(sentences)


def _describe_left_out(splits: Splits) -> list[str]:
    reasons = []
    if splits.repeated:
        reasons.append(f"{splits.repeated} repeats")
    if splits.conflicting:
        reasons.append(f"{splits.conflicting} rows that give one question different answers")
    if splits.incomplete:
        reasons.append(f"{splits.incomplete} without a prompt or an answer, from line {splits.first_incomplete}")
    reasons += [f"{count} rows that also occur in the {name} file" for name, count in splits.shared.items() if count]
    return reasons


def _describe_large_groups(config: DatasetConfig, splits: Splits) -> list[str]:
    held_out = splits.sizes["hidden"] + (0 if config.dev_file else splits.sizes["dev"])
    share = held_out / (held_out + splits.sizes["train"])
    if share <= MAX_HELD_OUT_PERCENT / 100:
        return []
    return [f"The groups of {config.group_by} are so large that {share:.0%} of the rows are held out of training."]


def _describe_unknown_labels(split: str, splits: Splits, choices: tuple[str, ...]) -> list[str]:
    if not choices:
        return []
    known = set(choices)
    items = map(json.loads, splits.lines[split])
    unknown = [item["answer"] for item in items if known.isdisjoint([item["answer"], *item.get("other_answers", ())])]
    if not unknown:
        return []
    examples = ", ".join(repr(label[:40]) for label in list(dict.fromkeys(unknown))[:3])
    return [
        f"{len(unknown)} of its rows have a label that is none of the choices, such as {examples}, and will score 0."
    ]


def _max_half_width(count: int) -> float:
    """Return the widest possible half-width of a 95% Wilson interval on `count` items, which is at a score of 0.5."""
    return 0.98 / math.sqrt(count + 3.84)

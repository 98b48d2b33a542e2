"""Tells the user how a file was split, and how precise a score on it can be."""

import collections
import json
import math

from trainwright_dataset.graders import plain
from trainwright_dataset.splits import Splits


def summarize(file_name: str, splits: Splits, eval_items: int) -> str:
    """Return one paragraph about the splits' sizes, the rows left out and the width of a score's interval."""
    sizes = ", ".join(f"{size} {name}" for name, size in splits.sizes.items())
    sentences = [f"{file_name}: {sizes} rows."]
    if left_out := _describe_left_out(splits):
        sentences.append(f"Left out: {'; '.join(left_out)}.")

    train = splits.lines["train"]
    if len(train) < splits.sizes["train"]:
        # The first train row is the worked example, which jobs do not get.
        sentences.append(f"Jobs get {len(train) - 1} of the train rows.")
    if splits.encoding == "cp1252":
        sentences.append("It was read as Windows-1252.")

    sentences.append(f"On {eval_items} items, a score's 95% interval is up to ±{_max_half_width(eval_items):.2f}.")
    if splits.max_eval_items > eval_items:
        narrowest = _max_half_width(splits.max_eval_items)
        sentences.append(f"eval_items = {splits.max_eval_items} would make that ±{narrowest:.2f}.")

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
    return reasons


def _max_half_width(count: int) -> float:
    """Return the widest possible half-width of a 95% Wilson interval on `count` items, which is at a score of 0.5."""
    return 0.98 / math.sqrt(count + 3.84)

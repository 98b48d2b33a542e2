"""The dev, hidden and test items of a task."""

import random
from collections.abc import Collection, Sequence

from trainwright.errors import ConfigError
from trainwright.portable.digest import digest
from trainwright.tasks.family import Family, Item, Split

SPLITS: tuple[Split, ...] = ("dev", "hidden", "test")
_DRAWS_AN_ITEM = 1000


def draw(family: Family, level: str, split: Split, count: int, eval_seed: str) -> list[Item]:
    """The first items of a split, all different.

    A keyed hash of an item's content decides which split may hold it, so the splits are disjoint
    whatever their sizes.
    """
    if (fixed := family.split(split, count)) is not None:
        return fixed
    seen = {digest(family.content(family.example(level)), key=eval_seed)}
    items = []
    for index in range(count):
        for attempt in range(_DRAWS_AN_ITEM):
            seed = digest(family.name, family.version, level, split, index, attempt, key=eval_seed)
            item = family.item(level, random.Random(int(seed, 16)))
            content = digest(family.content(item), key=eval_seed)
            if SPLITS[int(content, 16) % len(SPLITS)] == split and content not in seen:
                seen.add(content)
                items.append(item)
                break
        else:
            raise ConfigError(f"{family.name}:{level} has only about {index} different {split} items: lower eval_items")
    return items


def fingerprint(task: Item) -> str:
    """What makes a training task and an evaluation item the same: their prompt and answer."""
    return digest([" ".join(str(task.get(key, "")).casefold().split()) for key in ("prompt", "answer")])


def overlap(items: Sequence[Item], trained_on: Collection[str]) -> float:
    """The share of the items whose fingerprint is among these."""
    return sum(fingerprint(item) in trained_on for item in items) / len(items)

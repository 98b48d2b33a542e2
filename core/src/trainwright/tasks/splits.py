"""Draws the dev, hidden and test items of a task, and measures their overlap with what a job trained on."""

import asyncio
import random
from collections.abc import Collection, Iterator, Sequence

from trainwright.errors import ConfigError
from trainwright.rollout.digest import digest
from trainwright.tasks.family import Family, Item, Split

SPLITS: tuple[Split, ...] = ("dev", "hidden", "test")
_MOST_DRAWS_AN_ITEM = 1000


def draw(family: Family, level: str, split: Split, count: int, eval_seed: str) -> list[Item]:
    """Return the first `count` items of a split, all different. Raises ConfigError if the family has too few."""
    return [item for item in _candidates(family, level, split, count, eval_seed) if item is not None]


async def draw_in_background(family: Family, level: str, split: Split, count: int, eval_seed: str) -> list[Item]:
    """Return the same items as `draw`, but let other coroutines run between candidates.

    Some generators take a minute in all, in which the queue's leases must be renewed. A thread would not be safe,
    because a family's code may use libraries that are not thread-safe, such as `ast` before Python 3.11.8.
    """
    items = []
    for item in _candidates(family, level, split, count, eval_seed):
        if item is not None:
            items.append(item)
        await asyncio.sleep(0)
    return items


def _candidates(family: Family, level: str, split: Split, count: int, eval_seed: str) -> Iterator[Item | None]:
    """Yield each item that joins the split, and None for each candidate that does not.

    A keyed hash of an item's content decides which split may hold it, so the splits are disjoint at any size.
    """
    fixed_items = family.split(split, count)
    if fixed_items is not None:
        yield from fixed_items
        return
    seen = {digest(family.content(family.example(level)), key=eval_seed)}
    for index in range(count):
        for attempt in range(_MOST_DRAWS_AN_ITEM):
            seed = digest(family.name, family.version, level, split, index, attempt, key=eval_seed)
            item = family.item(level, random.Random(int(seed, 16)))
            content = digest(family.content(item), key=eval_seed)
            if SPLITS[int(content, 16) % len(SPLITS)] == split and content not in seen:
                seen.add(content)
                yield item
                break
            yield None
        else:
            raise ConfigError(f"{family.name}:{level} has only about {index} different {split} items: lower eval_items")


def fingerprint(item: Item) -> str:
    """Return a hash of an item's prompt and answer, ignoring case and spacing."""
    return digest([" ".join(str(item.get(key, "")).casefold().split()) for key in ("prompt", "answer")])


def overlap(items: Sequence[Item], trained_on: Collection[str]) -> float:
    """Return the share of the items whose fingerprint is in `trained_on`."""
    if not items:
        return 0.0
    return sum(fingerprint(item) in trained_on for item in items) / len(items)

"""Adds tasks from CLINC150 to the suite of mixed.toml.

Usage: python docs/examples/mixed/add_clinc150.py FOLDER

FOLDER holds `data_full.json` and `domains.json`, from the `data` folder of https://github.com/clinc/oos-eval (Larson et
al., 2019, CC BY 3.0). Each task asks for some of the intents of one domain. Three whole domains are held out.
"""

import csv
import json
import random
import sys
from pathlib import Path
from typing import NamedTuple

import tomlkit

SUITE = Path(__file__).parent
HELD_OUT_DOMAINS = ("travel", "home", "work")
SFT, GRPO, BOTH = ["sft"], ["grpo"], ["sft", "grpo"]


class Variant(NamedTuple):
    domain: str
    intents: int
    model: str
    methods: list[str]
    max_steps: int
    demonstration_noise: float = 0.0
    train_rows: int | None = None


VARIANTS = [
    Variant("banking", 4, "14m", BOTH, 32, 0.9),
    Variant("banking", 3, "31m", BOTH, 16, 0.7),
    Variant("banking", 15, "14m", BOTH, 24),
    Variant("banking", 8, "31m", GRPO, 16),
    Variant("credit_cards", 3, "31m", BOTH, 16, 0.8),
    Variant("credit_cards", 5, "14m", BOTH, 24, 0.9),
    Variant("credit_cards", 10, "14m", BOTH, 16, train_rows=100),
    Variant("credit_cards", 6, "14m", SFT, 32, 0.5),
    Variant("kitchen_and_dining", 6, "14m", BOTH, 32, 0.8),
    Variant("kitchen_and_dining", 4, "31m", BOTH, 24, 0.8),
    Variant("kitchen_and_dining", 15, "31m", BOTH, 16),
    Variant("kitchen_and_dining", 2, "14m", GRPO, 8),
    Variant("auto_and_commute", 2, "14m", BOTH, 16, 0.9),
    Variant("auto_and_commute", 12, "14m", BOTH, 24, 0.2),
    Variant("auto_and_commute", 4, "31m", SFT, 8, train_rows=40),
    Variant("utility", 5, "31m", BOTH, 16, 0.9),
    Variant("utility", 15, "14m", BOTH, 24, train_rows=100),
    Variant("utility", 4, "14m", GRPO, 32),
    Variant("small_talk", 10, "14m", BOTH, 24, 0.8),
    Variant("small_talk", 3, "14m", BOTH, 16, 0.9),
    Variant("small_talk", 8, "31m", BOTH, 8),
    Variant("meta", 15, "14m", BOTH, 32),
    Variant("meta", 4, "14m", BOTH, 16),
    Variant("meta", 3, "14m", BOTH, 24, 0.7),
    Variant("travel", 4, "31m", BOTH, 16, 0.9),
    Variant("travel", 3, "14m", BOTH, 16, 0.8),
    Variant("travel", 15, "14m", BOTH, 24),
    Variant("travel", 6, "14m", GRPO, 24),
    Variant("home", 3, "14m", BOTH, 24, 0.8),
    Variant("home", 5, "31m", BOTH, 24, 0.9),
    Variant("home", 12, "31m", BOTH, 16, train_rows=100),
    Variant("home", 15, "14m", BOTH, 32),
    Variant("home", 8, "14m", SFT, 24, 0.5),
    Variant("work", 6, "14m", BOTH, 32, 0.9),
    Variant("work", 3, "31m", BOTH, 16, 0.7),
    Variant("work", 10, "14m", BOTH, 16, 0.2),
    Variant("work", 5, "14m", BOTH, 24, 0.7),
    Variant("work", 15, "31m", BOTH, 8),
]


def write_rows(path: Path, rows: list[list[str]], intents: list[str]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("prompt", "answer"), *(row for row in rows if row[1] in intents)])


def add_task(variant: Variant, rows: dict[str, list[list[str]]], intents_of_domain: list[str]) -> None:
    label = f"{variant.domain}_{variant.intents}"
    folder = SUITE / ("held_out" if variant.domain in HELD_OUT_DOMAINS else "train")
    intents = random.Random(label).sample(intents_of_domain, variant.intents)
    options = {}
    for option, split in {"file": "train", "dev_file": "val", "test_file": "test"}.items():
        options[option] = f"clinc150_{label}_{split}.csv"
        write_rows(folder / options[option], rows[split], intents)
    row_limit = {"train_rows": variant.train_rows} if variant.train_rows else {}
    task = {
        "family": "dataset",
        "label": label,
        "models": [f"EleutherAI/pythia-{variant.model}"],
        "methods": variant.methods,
        "demonstration_noise": variant.demonstration_noise,
        "eval_items": min(96, 14 * variant.intents),
        "limits": {"max_steps": variant.max_steps, "max_batch_size": 64},
        "options": {**options, "list_choices": False, **row_limit},
    }
    (folder / f"clinc150_{label}.task.toml").write_text(tomlkit.dumps(task), "utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    all_rows, domains = (
        json.loads(Path(sys.argv[1], name).read_bytes()) for name in ("data_full.json", "domains.json")
    )
    for each in VARIANTS:
        add_task(each, all_rows, domains[each.domain])
    print(f"Added {len(VARIANTS)} tasks to {SUITE}.")
